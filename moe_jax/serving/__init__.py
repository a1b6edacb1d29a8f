"""An OpenAI-compatible server over the engine. Needs the `serve` extra."""

"""Run folders, Hugging Face checkpoints in and out, and loading a model from either."""

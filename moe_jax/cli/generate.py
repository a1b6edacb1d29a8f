"""`moe-jax generate`."""

import json

from moe_jax.cli.flags import CACHE_FLAGS, CACHE_HELP, MODEL_FLAGS, MODEL_HELP, read_flags, take
from moe_jax.config import Sampling
from moe_jax.errors import require

_SAMPLING = {
    "max_tokens": int,
    "temperature": float,
    "top_p": float,
    "seed": int,
    "stop": list,
    "k": int,
}
_FLAGS = {"prompt": list, "chat": bool, "system": str, "json": bool}


def usage() -> str:
    return f"""Usage: moe-jax generate --model=M --prompt=TEXT [--max_tokens=N]

Continues a text, and prints the continuation as it comes.

{MODEL_HELP}
{CACHE_HELP}
  --prompt        The text. Repeat the flag to continue several at once.
  --chat          Send the prompt as a user's message, through the model's chat template.
  --system        A system message. Implies --chat.
  --max_tokens    The most tokens to add. Default: 128.
  --temperature   Default: 0, which always takes the likeliest token.
  --top_p         Draw only from the likeliest tokens that together have this probability.
  --seed          The same seed gives the same text.
  --stop          A string that ends the text, and is left out. May be repeated. In Bash, a
                  line break is written $'\\n'.
  --k             Experts for each token, up to the model's own number.
  --json          Print a JSON line for each prompt, with text, tokens and finish_reason."""


def main(argv: list[str]) -> int:
    given = read_flags(argv, MODEL_FLAGS | CACHE_FLAGS | _SAMPLING | _FLAGS, "model", "prompt")
    sampling = take(given, _SAMPLING)
    prompts = given["prompt"]
    Sampling(**sampling)
    if given.get("chat") or "system" in given:
        require(given.get("chat", True), "--system needs --chat")
        system = [{"role": "system", "content": given["system"]}] if "system" in given else []
        prompts = [[*system, {"role": "user", "content": prompt}] for prompt in prompts]

    from moe_jax.inference.generator import Generator  # Slow, so only once the flags are good.

    generator = Generator(given.pop("model"), **take(given, MODEL_FLAGS | CACHE_FLAGS))
    if len(prompts) == 1 and not given.get("json"):
        for text in generator.stream(prompts[0], **sampling):
            print(text, end="", flush=True)
        print()
        return 0
    for number, completion in enumerate(generator.generate(prompts, **sampling), 1):
        plain = f"--- Prompt {number} ---\n{completion.text}"
        print(json.dumps(completion._asdict()) if given.get("json") else plain)
    return 0

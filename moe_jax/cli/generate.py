"""`moe-jax generate`."""

import json

from moe_jax.cli.flags import (
    CACHE_FLAGS,
    CACHE_HELP,
    MESH_FLAGS,
    MESH_HELP,
    MODEL_FLAGS,
    MODEL_HELP,
    read_flags,
    take,
)
from moe_jax.cli.sampling import SAMPLING_FLAGS, SAMPLING_HELP, take_sampling
from moe_jax.errors import require

_FLAGS = {"prompt": list, "chat": bool, "system": str, "json": bool}


def usage() -> str:
    return f"""Usage: moe-jax generate --model=M --prompt=TEXT [--max_tokens=N]

Continues a text, and prints the continuation as it comes.

{MODEL_HELP}
{CACHE_HELP}
{MESH_HELP}
  --prompt        The text. Repeat the flag to continue several at once.
  --chat          Send the prompt as a user's message, through the model's chat template.
  --system        A system message. Implies --chat.
  --max_tokens    The most tokens to add. Default: 128.
{SAMPLING_HELP}
  --json          Print a JSON line for each prompt, with text, tokens and finish_reason."""


def main(argv: list[str]) -> int:
    given = read_flags(
        argv, MODEL_FLAGS | CACHE_FLAGS | MESH_FLAGS | SAMPLING_FLAGS | _FLAGS, "model", "prompt"
    )
    sampling = take_sampling(given)
    prompts = given["prompt"]
    if given.get("chat") or "system" in given:
        require(given.get("chat", True), "--system needs --chat")
        system = [{"role": "system", "content": given["system"]}] if "system" in given else []
        prompts = [[*system, {"role": "user", "content": prompt}] for prompt in prompts]

    from moe_jax.inference.generator import Generator  # Slow, so only once the flags are good.

    generator = Generator(given.pop("model"), **take(given, MODEL_FLAGS | CACHE_FLAGS | MESH_FLAGS))
    if len(prompts) == 1 and not given.get("json"):
        for text in generator.stream(prompts[0], **sampling):
            print(text, end="", flush=True)
        print()
        return 0
    for number, completion in enumerate(generator.generate(prompts, **sampling), 1):
        plain = f"--- Prompt {number} ---\n{completion.text}"
        print(json.dumps(completion._asdict()) if given.get("json") else plain)
    return 0

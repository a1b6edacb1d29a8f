"""`moe-jax export`."""

from moe_jax.cli.flags import ANY_DTYPE_HELP, CHECKPOINT_FLAGS, CHECKPOINT_HELP, read_flags
from moe_jax.files import check_new_file, check_new_folder, is_gguf

_DTYPE_HELP = (
    "  --dtype         Of the weights: float32, bfloat16 or float16. Default: the checkpoint's."
)


def usage() -> str:
    return f"""Usage: moe-jax export --model=M --out=DIR | --out=FILE.gguf

Writes a folder that transformers loads, or a GGUF file that llama.cpp loads, with the same logits.

{CHECKPOINT_HELP.replace(ANY_DTYPE_HELP, _DTYPE_HELP)}
  --out           A new or empty folder, or a new file that ends in .gguf.
  --adapter       Write a LoRA run's adapters alone, for PEFT. Default: they are merged in."""


def main(argv: list[str]) -> int:
    given = read_flags(argv, CHECKPOINT_FLAGS | {"out": str, "adapter": bool}, "model", "out")
    check_new = check_new_file if is_gguf(given["out"]) else check_new_folder
    check_new(given["out"])

    from moe_jax.checkpoints.export import export  # Slow, so only once the flags are good.

    out = given.pop("out")
    kind = "an adapter for" if given.get("adapter") else "with"
    print(f"Wrote {out}, {kind} model_type {export(given.pop('model'), out, **given)}")
    return 0

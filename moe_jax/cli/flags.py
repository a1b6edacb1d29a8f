"""Reads a command's flags, and describes those that several commands share."""

import difflib
from collections.abc import Callable, Iterable

from absl import flags

from moe_jax.errors import InputError
from moe_jax.schema import Fields

CHECKPOINT_FLAGS = {"model": str, "dtype": str, "step": int, "tokenizer": str}
ANY_DTYPE_HELP = """\
  --dtype         Of the weights: float32, bfloat16 or float16; or, only for inference, int8 or
                  int4, which is the smallest and fastest. Default: the checkpoint's."""
CHECKPOINT_HELP = f"""\
  --model         A run or model folder, a GGUF file, or on the hub OWNER/MODEL[/FILE][@REVISION].
{ANY_DTYPE_HELP}
  --step          Which of a run's checkpoints to read. Default: the newest.
  --tokenizer     bytes, a hub name or a folder. Default: the model's own."""
MODEL_FLAGS = CHECKPOINT_FLAGS | {"backend": str}
MODEL_HELP = f"""\
{CHECKPOINT_HELP}
  --backend       What computes: cpu, xla or mosaic. Default: auto, the fastest that works."""

CACHE_FLAGS = {"expert_memory": str, "profile": str}
CACHE_HELP = """\
  --expert_memory A budget for each device, such as 600MB, or auto for what the free memory holds.
                  Other experts are read when they are needed.
  --profile       A folder from `moe-jax profile`, to pin the most used experts in that budget."""
MESH_FLAGS = {"mesh": str}
MESH_HELP = """\
  --mesh          The devices to run on, as in expert=4,model=2. With --profile, and without
                  --expert_memory, the most used experts get replicas."""
DATA_FLAGS = {
    "data": str,
    "text_field": str,
    "exclude": list,
    "splits": bool,
    "special_tokens": str,
    "seq_len": int,
    "max_tokens": int,
}
DATA_HELP = """\
  --data          A file, a folder whose subfolders are domains, or hf:NAME.
  --text_field    The field of a record that holds its text. Default: text.
  --exclude       A pattern of files or folders to leave out. May be repeated.
  --splits=false  Read files that are named like a split, such as test.jsonl, as any others.
  --special_tokens  What a special token in the text is: tokens, text or auto, the default.
  --seq_len       How many tokens a window predicts. Default: the trained length, or else 1024.
  --max_tokens    Use only so many tokens, sampled from all of the text."""

_DEFINE: dict[type, Callable[..., object]] = {
    str: flags.DEFINE_string,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    bool: flags.DEFINE_bool,
    list: flags.DEFINE_multi_string,
}


def read_some(argv: list[str], kinds: dict[str, type]) -> tuple[Fields, list[str]]:
    """The flags of `kinds` that were given, and the command's name with all other arguments."""
    parser = flags.FlagValues()
    for name, kind in kinds.items():
        _DEFINE[kind](name, None, "See --help.", flag_values=parser)
    others = parser(argv, known_only=True)
    return {name: parser[name].value for name in kinds if parser[name].present}, others


def refuse_any(arguments: list[str], known: Iterable[str]) -> None:
    if arguments and arguments[0].startswith("-"):
        name = arguments[0].lstrip("-").partition("=")[0]
        known = [*known, "plugin"]
        same_ending = [flag for flag in known if flag.endswith(f".{name}") or name == f"top_{flag}"]
        if "mesh" in name.split("."):  # Training and inference each have their own spelling.
            same_ending = [flag for flag in known if flag in ("mesh", "config.mesh.expert")]
        near = same_ending or difflib.get_close_matches(name, known, 1)
        hint = f"; did you mean --{near[0]}?" if near else ""
        raise InputError(f"unknown flag --{name}{hint}")
    if arguments:
        raise InputError(f"unexpected argument {arguments[0]!r}; flags are written --name=value")


def read_flags(argv: list[str], kinds: dict[str, type], *required: str) -> Fields:
    """The flags that were given, by name. A `list` is a flag that may be repeated."""
    given, others = read_some(argv, kinds)
    refuse_any(others[1:], kinds)
    for name in required:
        if given.get(name, "") == "":
            raise InputError(f"--{name} is required; see moe-jax {argv[0]} --help")
    return given


def take(given: Fields, names: Iterable[str]) -> Fields:
    """Moves those of `names` that were given out of `given`."""
    return {name: given.pop(name) for name in names if name in given}

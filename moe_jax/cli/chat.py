"""`moe-jax chat`."""

import colorsys
import contextlib
import functools
import json
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import NamedTuple

from rich.console import Console

from moe_jax.cli.client import request_to
from moe_jax.cli.flags import CACHE_FLAGS, CACHE_HELP, MODEL_FLAGS, MODEL_HELP, read_flags, take
from moe_jax.cli.report import report
from moe_jax.cli.sampling import SAMPLING_FLAGS, SAMPLING_HELP, take_sampling
from moe_jax.errors import InputError, RunError, require
from moe_jax.files import Json
from moe_jax.schema import Fields

_FLAGS = {"url": str, "system": str, "color_layer": int}
_KEY_VARIABLE = "MOE_JAX_API_KEY"
_MAX_TOKENS = 4096
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # They could steer a terminal.


class _Piece(NamedTuple):
    text: str
    is_reasoning: bool
    experts: Sequence[Sequence[int]]  # By MoE layer, those that computed it.


_Answerer = Callable[[list[Json]], Generator[_Piece]]


def usage() -> str:
    return f"""Usage: moe-jax chat --model=M | --url=URL

Talks to a chat model. /reset forgets the conversation, Ctrl-C stops an answer, and /exit or Ctrl-D
ends the program. A line that ends in a backslash continues on the next.

{MODEL_HELP}
{CACHE_HELP}
  --url           Of a server, instead of --model. Its API key is read from ${_KEY_VARIABLE}.
  --system        A system message.
  --color_layer   Colour each token by the first expert that this MoE layer chose when it was
                  generated. 0 is the first MoE layer, and -1 the last.
  --max_tokens    The most tokens in an answer. Default: {_MAX_TOKENS}.
{SAMPLING_HELP}"""


def _from_server(url: str, options: Fields, messages: list[Json]) -> Generator[_Piece]:
    body = options | {"messages": messages, "stream": True}
    key = os.environ.get(_KEY_VARIABLE)
    with request_to(url, "POST", "v1/chat/completions", key, body) as answer:
        for line in answer:
            if line.startswith(b"data: [DONE]"):
                return
            chunk = json.loads(line[6:]) if line.startswith(b"data: ") else {}
            if "error" in chunk:
                raise RunError(chunk["error"]["message"])
            for choice in chunk.get("choices", ()):
                # The last token's own row comes with the last chunk, and is empty.
                computed = [row for row in choice.get("experts", ()) if max(map(max, row)) >= 0]
                experts = computed[-1] if computed else ()
                yield _Piece(choice["delta"].get("reasoning_content") or "", True, experts)
                yield _Piece(choice["delta"].get("content") or "", False, experts)
    raise RunError("the server's answer was cut off")


def _from_model(given: Fields, sampling: Fields, with_experts: bool) -> _Answerer:
    from moe_jax.inference import generator  # Slow, so only once the flags are good.

    model = generator.Generator(given.pop("model"), **take(given, MODEL_FLAGS | CACHE_FLAGS))
    require(model.tokenizer.chat_template, "the model has no chat template; use moe-jax generate")

    def answer(messages: list[Json]) -> Generator[_Piece]:
        for piece in model.stream_chat(messages, with_experts, **sampling):
            yield _Piece(*piece)

    return answer


def _style(piece: _Piece, layer: int | None) -> str:
    if layer is None or not piece.experts:
        return "dim" if piece.is_reasoning else ""
    count = len(piece.experts)
    require(-count <= layer < count, f"--color_layer must be from 0 to {count - 1}")
    hue = piece.experts[layer][0] * 0.618034 % 1  # The golden ratio keeps neighbours apart.
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.4, 1))
    return f"black on rgb({red},{green},{blue})"


@contextlib.contextmanager
def _noting_ctrl_c(interrupts: bool) -> Iterator[threading.Event]:
    """A wait for a server can be interrupted. A model's step cannot, so a second press exits."""
    pressed = threading.Event()

    def note(*_: object) -> None:
        pressed.set()
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        if interrupts:
            raise KeyboardInterrupt

    before = signal.signal(signal.SIGINT, note)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield pressed
    finally:
        signal.signal(signal.SIGINT, before)


def _show(pieces: Generator[_Piece], layer: int | None, is_remote: bool) -> str:
    """Prints an answer as it comes, and returns its content."""
    console = Console(highlight=False)
    content = []
    was_reasoning = False
    with _noting_ctrl_c(is_remote) as ctrl_c, contextlib.closing(pieces):
        for piece in filter(lambda piece: piece.text or ctrl_c.is_set(), pieces):
            if ctrl_c.is_set():
                break
            if was_reasoning and not piece.is_reasoning:
                console.out("\n")
            was_reasoning = piece.is_reasoning
            console.out(_CONTROL_CHARACTERS.sub("", piece.text), style=_style(piece, layer), end="")
            if not piece.is_reasoning:
                content.append(piece.text)
    console.out("\n")
    return "".join(content)


def _user_messages() -> Iterator[str]:
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        import readline  # noqa: F401  It gives `input` editing keys and a history.

        print("/reset forgets the conversation, and /exit or Ctrl-D ends it.", file=sys.stderr)
    with contextlib.suppress(EOFError):
        while True:
            with _noting_ctrl_c(interrupts=True) as ctrl_c:
                text = input("> " if is_terminal else "")
                while text.endswith("\\"):
                    text = text[:-1] + "\n" + input("… " if is_terminal else "")
            if ctrl_c.is_set() and is_terminal:  # It clears the line.
                print()
            elif ctrl_c.is_set():
                return
            elif text.strip():
                yield text


def main(argv: list[str]) -> int:
    given = read_flags(argv, MODEL_FLAGS | CACHE_FLAGS | SAMPLING_FLAGS | _FLAGS)
    require(("model" in given) != ("url" in given), "give either --model or --url")
    sampling = {"max_tokens": _MAX_TOKENS} | take_sampling(given)
    layer = given.get("color_layer")
    if "url" in given:
        if misplaced := sorted(given.keys() - _FLAGS.keys()):
            raise InputError(f"--{misplaced[0]} goes with --model, and not with --url")
        options = sampling if layer is None else sampling | {"return_experts": True}
        answer: _Answerer = functools.partial(_from_server, given["url"], options)
    else:
        answer = _from_model(given, sampling, with_experts=layer is not None)

    opening = [{"role": "system", "content": given["system"]}] if "system" in given else []
    messages = opening
    for text in _user_messages():
        if text.strip() == "/exit":
            break
        if text.strip() == "/reset":
            messages = opening
            continue
        asked = [*messages, {"role": "user", "content": text}]
        try:
            if content := _show(answer(asked), layer, is_remote="url" in given):
                messages = [*asked, {"role": "assistant", "content": content}]
        except (InputError, RunError) as error:
            if not sys.stdin.isatty():
                raise
            report(error)  # The conversation is kept.
    return 0

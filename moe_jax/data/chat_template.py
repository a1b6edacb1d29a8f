"""Renders a chat template in a sandbox.

A template comes with a checkpoint. Jinja's own sandbox keeps it from files and from Python, but not
from looping for ever or filling the memory.
"""

import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from moe_jax.errors import require
from moe_jax.sandbox import Sandbox, serve
from moe_jax.schema import Value

if TYPE_CHECKING:
    from moe_jax.data.chat_formats import ChatFormat

MAX_CHARS = 16_000_000

_OWN_VARIABLES = {"chat_template", "conversations", "messages", "tools"}


class ChatTemplate:
    """A template with its special tokens, such as `eos_token`. Any thread may use it.

    Args:
        sources: the template's text under "default", and under "tool_use" if that differs.
        special_tokens: by the names of their variables.
    """

    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, object]) -> None:
        self.sources = sources
        self._special_tokens = special_tokens
        subject = "the chat template"
        self._sandbox = Sandbox(__file__, subject, f"{subject} refused the messages")

    def format(self, has_tools: bool) -> ChatFormat:
        # The sandbox runs this file, and must not wait for all of `moe_jax.data` to load.
        from moe_jax.data.chat_formats import ChatFormat

        return ChatFormat.of(self._source(has_tools))

    def _source(self, has_tools: bool) -> str:
        default = self.sources["default"]
        return self.sources.get("tool_use", default) if has_tools else default

    def render(
        self,
        messages: Sequence[Mapping[str, object]],
        tools: Sequence[Mapping[str, object]] = (),
        variables: Mapping[str, object] | None = None,
    ) -> str:
        """A conversation, by default up to where the assistant's answer begins."""
        for name in variables or ():
            is_taken = name in _OWN_VARIABLES or name in self._special_tokens
            require(not is_taken, f"the chat template's variable {name} cannot be set")
        arguments = {
            "add_generation_prompt": True,
            **(variables or {}),
            **self._special_tokens,
            "chat_template": self._source(bool(tools)),
            "conversations": [messages],
            "tools": tools or None,
        }
        return self._sandbox.call(**arguments)


def _serve() -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # It would take seconds to import.
    from transformers.utils.chat_template_utils import render_jinja_template

    def render(**arguments: Value) -> str:
        text = render_jinja_template(**arguments)[0][0]
        require(len(text) <= MAX_CHARS, f"its text is over the limit of {MAX_CHARS:,} characters")
        return text

    serve(render)


if __name__ == "__main__":
    _serve()

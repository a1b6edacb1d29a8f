"""Writes an answer as the output items of `/v1/responses`, and as the events that build them."""

import dataclasses
import itertools
from collections.abc import Iterator

from moe_jax.files import Json
from moe_jax.serving.writers import Delta, Head, Usage, Writer, event, new_id

# By the kind of a part: the prefix of its item's id, and the name of its text's events.
_KINDS = {
    "reasoning": ("rs_", "reasoning_text"),
    "content": ("msg_", "output_text"),
    "call": ("fc_", "function_call_arguments"),
}


@dataclasses.dataclass
class _Item:
    kind: str
    name: str = ""  # Of a call's function.
    texts: list[str] = dataclasses.field(default_factory=list)
    status: str = "in_progress"

    def __post_init__(self) -> None:
        prefix, self.text_type = _KINDS[self.kind]
        self.id = new_id(prefix)
        self.call_id = new_id("call_")

    @property
    def text(self) -> str:
        return "".join(self.texts)

    def part(self) -> Json:
        notes: Json = {"annotations": [], "logprobs": []} if self.kind == "content" else {}
        return {"type": self.text_type, "text": self.text} | notes

    def body(self) -> Json:
        body = {"id": self.id, "status": self.status}
        if self.kind == "call":
            call = {"call_id": self.call_id, "name": self.name, "arguments": self.text}
            return body | {"type": "function_call"} | call
        content = [self.part()] if self.texts else []
        if self.kind == "reasoning":
            return {**body, "type": "reasoning", "summary": [], "content": content}
        return {**body, "type": "message", "role": "assistant", "content": content}


class ResponseWriter(Writer):
    def __init__(self, head: Head, repeated: Json) -> None:
        self._head = repeated | {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": head.created,
            "model": head.model,
            "store": False,
        }
        self._items: list[_Item] = []
        self._status = "in_progress"
        self._has_begun = False
        self._numbers = itertools.count()

    def _response(self, usage: Usage | None = None) -> Json:
        is_cut = self._status == "incomplete"
        counts = usage and {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.completion,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.completion,
        }
        return self._head | {
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [item.body() for item in self._items],
            "usage": counts,
        }

    def _event(self, kind: str, **fields: object) -> str:
        body = {"type": f"response.{kind}", "sequence_number": next(self._numbers)} | fields
        return f"event: response.{kind}\n{event(body)}"

    def _item_event(self, kind: str, **fields: object) -> str:
        """About the newest item."""
        item = self._items[-1]
        if kind.startswith("output_text"):
            fields["logprobs"] = []
        if not kind.startswith("output_item"):
            fields |= {"item_id": item.id} | ({} if item.kind == "call" else {"content_index": 0})
        return self._event(kind, output_index=len(self._items) - 1, **fields)

    def _close_item(self, status: str = "completed") -> Iterator[str]:
        if not self._items:
            return
        item = self._items[-1]
        item.status = status
        if item.kind == "call":
            yield self._item_event(f"{item.text_type}.done", name=item.name, arguments=item.text)
        else:
            yield self._item_event(f"{item.text_type}.done", text=item.text)
            yield self._item_event("content_part.done", part=item.part())
        yield self._item_event("output_item.done", item=item.body())

    def _open_item(self, item: _Item) -> Iterator[str]:
        yield from self._close_item()
        self._items.append(item)
        yield self._item_event("output_item.added", item=item.body())
        if item.kind != "call":
            yield self._item_event("content_part.added", part=item.part())

    def _first_events(self) -> Iterator[str]:
        if not self._has_begun:
            self._has_begun = True
            yield self._event("created", response=self._response())
            yield self._event("in_progress", response=self._response())

    def events(self, delta: Delta, usage: Usage) -> Iterator[str]:
        yield from self._first_events()
        for kind, text in delta.parts:
            if kind == "call":
                yield from self._open_item(_Item(kind, text))
                continue
            if kind != "arguments" and not (self._items and self._items[-1].kind == kind):
                yield from self._open_item(_Item(kind))
            self._items[-1].texts.append(text)
            yield self._item_event(f"{self._items[-1].text_type}.delta", delta=text)
        if delta.finish_reason:
            self._status = "incomplete" if delta.finish_reason == "length" else "completed"
            yield from self._close_item(self._status)

    def last_events(self, usage: Usage, error: Json | None) -> Iterator[str]:
        yield from self._first_events()
        if error:
            self._status = "failed"
            cause = {"code": "server_error", "message": error["error"]["message"]}
            yield self._event("failed", response=self._response(usage) | {"error": cause})
        else:
            yield self._event(self._status, response=self._response(usage))

    def whole(self, deltas: list[Delta], usage: Usage) -> Json:
        list(self.events(deltas[0], usage))  # They build the items.
        return self._response(usage)

"""Cuts off a client that is slow to send its request, or to take the end of its answer."""

import asyncio
import math

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

RECEIVE_SECONDS = 30  # For a request's headers and body together.
SEND_SECONDS = 60  # A client that reads nothing for so long has gone.


class Connection(H11Protocol):
    """uvicorn alone waits for either without a limit, even while it shuts down."""

    _deadline: asyncio.TimerHandle | None = None

    @property
    def _is_receiving(self) -> bool:
        return self.conn.their_state in (h11.IDLE, h11.SEND_BODY)

    def _cancel_deadline(self) -> None:
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None

    def _watch(self, seconds: float) -> None:
        if not self._deadline:
            self._deadline = self.loop.call_later(seconds, self.transport.abort)

    def _watch_sending(self, unsent_before: float = math.inf) -> None:
        """Gives the client more time for as long as it goes on reading."""
        unsent = self.transport.get_write_buffer_size()
        self._cancel_deadline()
        if not unsent:
            self._watch(RECEIVE_SECONDS)
        elif unsent < unsent_before:
            self._deadline = self.loop.call_later(SEND_SECONDS, self._watch_sending, unsent)
        else:
            self.transport.abort()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watch(RECEIVE_SECONDS)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._is_receiving:
            self._watch(RECEIVE_SECONDS)
        else:
            self._cancel_deadline()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        has_next_request = not self.cycle.response_complete and not self._is_receiving
        if not has_next_request:
            self._watch_sending()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_deadline()
        super().connection_lost(exc)

    def shutdown(self) -> None:
        if self.conn.their_state is h11.SEND_BODY:
            self.transport.abort()
        else:
            super().shutdown()

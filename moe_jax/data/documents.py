"""Documents, which come in pieces so that memory does not follow their size."""

import io
from collections.abc import Iterable, Iterator
from typing import TextIO

from moe_jax.errors import InputError

PIECE_CHARS = 1 << 16

Document = Iterable[str]  # Its text, in pieces that end at line breaks where there are any.


def pieces_of(file: TextIO) -> Iterator[str]:
    while piece := file.read(PIECE_CHARS):
        yield piece + file.readline(PIECE_CHARS)


def as_document(text: object, where: object) -> Document:
    """A record's text as a document. A null is an empty one."""
    if text is None:
        return [""]
    try:
        if isinstance(text, bytes):  # Some writers omit the type.
            text = text.decode()
        elif not isinstance(text, str):
            raise InputError(f"{where}: the text field holds {type(text).__name__}, not a string")
        elif not text.isascii():
            text.encode()
    except UnicodeDecodeError:
        raise InputError(f"{where} is not UTF-8 text") from None
    except UnicodeEncodeError:
        raise InputError(f"{where} holds half of a \\u surrogate pair") from None
    return pieces_of(io.StringIO(text)) if len(text) > PIECE_CHARS else [text]

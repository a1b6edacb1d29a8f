"""The header of a GGUF file: its metadata, and where each tensor lies.

The reader of the `gguf` library takes seconds for a vocabulary, and needs the whole file on disk.
"""

import re
import struct
from typing import BinaryIO, NamedTuple

from moe_jax.errors import InputError, require
from moe_jax.schema import Fields, Value

MAX_HEADER_BYTES = 200_000_000
_MAX_AXES = 4
_USUAL_ALIGNMENT = 32
_READ_BYTES = 1 << 22
_STRING = 8
_ARRAY = 9
# The other types of values by number, as `struct` spells them.
_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]  # As NumPy has it, with the contiguous axis last.
    type: int
    offset: int  # In the file.


class Header(NamedTuple):
    metadata: Fields
    tensors: dict[str, TensorInfo]


class _Reader:
    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file = file
        self._name = name
        self._data = bytearray()
        self.position = 0

    def take(self, size: int) -> bytearray:
        start = self.position
        self.position += size
        if self.position > len(self._data):
            require(
                self.position <= MAX_HEADER_BYTES,
                f"{self._name} is damaged: its header is over {MAX_HEADER_BYTES:,} bytes",
            )
            self._data += self._file.read(size + _READ_BYTES)
            require(self.position <= len(self._data), f"{self._name} is truncated in its header")
        return self._data[start : self.position]

    def numbers(self, code: str, count: int) -> list[Value]:
        data = self.take(count * struct.calcsize(code))
        return list(struct.unpack(f"<{count}{code}", data))

    def size(self, length: int = 8) -> int:
        return int.from_bytes(self.take(length), "little")

    def text(self) -> str:
        return self.take(self.size()).decode(errors="replace")

    def _values(self, kind: int, count: int) -> list[Value]:
        if kind == _STRING:
            return [self.text() for _ in range(count)]
        require(kind in _NUMBERS, f"{self._name} is damaged: its header has a value of type {kind}")
        return self.numbers(_NUMBERS[kind], count)

    def value(self) -> Value:
        kind = self.size(4)
        if kind == _ARRAY:
            return self._values(self.size(4), self.size())
        return self._values(kind, 1)[0]

    def tensor(self) -> TensorInfo:
        axes = self.size(4)
        require(1 <= axes <= _MAX_AXES, f"{self._name} is damaged: a tensor has {axes} axes")
        return TensorInfo(tuple(self.numbers("Q", axes)[::-1]), self.size(4), self.size())


def read_header(file: BinaryIO, name: str) -> Header:
    """`name` is for messages."""
    reader = _Reader(file, name)
    magic = reader.take(4)
    require(magic != b"vers", f"{name} is a Git LFS pointer; fetch it with `git lfs pull`")
    require(magic == b"GGUF", f"{name} is no GGUF file")
    version = reader.size(4)
    require(version in (2, 3), f"{name} is not little-endian GGUF of version 2 or 3")
    tensor_count = reader.size()
    key_count = reader.size()
    metadata = {}
    for _ in range(key_count):
        key = reader.text()
        require(key not in metadata, f"{name} is damaged: it has the key {key[:100]!r} twice")
        metadata[key] = reader.value()
    tensors = {}
    for _ in range(tensor_count):
        key = reader.text()
        require(key not in tensors, f"{name} is damaged: it has the tensor {key[:100]!r} twice")
        tensors[key] = reader.tensor()
    alignment = metadata.get("general.alignment", _USUAL_ALIGNMENT)
    if type(alignment) is not int or alignment < 1:
        raise InputError(f"{name} is damaged: general.alignment is no positive integer")
    start = reader.position + -reader.position % alignment
    placed = {key: info._replace(offset=start + info.offset) for key, info in tensors.items()}
    return Header(metadata, placed)


def all_parts(name: str) -> list[str]:
    """The names of a split file's parts, from that of any one. Otherwise just that name."""
    match = _PART.search(name)
    if not match or not int(match[1]):
        return [name]
    return [_PART.sub(f"-{part + 1:05}-of-{match[1]}", name) for part in range(int(match[1]))]

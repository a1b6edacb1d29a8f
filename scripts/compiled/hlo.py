"""Reads what a compiled GPU program does from its optimised HLO."""

import collections
import math
import re
from typing import NamedTuple

# These only name or view other values, or end an operation that is counted where it starts.
FREE = {
    "parameter",
    "constant",
    "tuple",
    "get-tuple-element",
    "bitcast",
    "after-all",
    "add-dependency",
}
PARTIAL_READS = {"gather", "dynamic-slice", "slice"}
UPDATES = {"scatter": 2, "dynamic-update-slice": 1}  # The number of the operand that is written.
INSTRUCTION = re.compile(r"\s*(?:ROOT )?%(\S+) = (.+?) ([a-z][\w-]*)\(([^)]*)\)(.*)")


class Array(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self):
        return math.prod(self.shape)

    @property
    def bytes(self):
        bits = re.search(r"\d+", self.dtype)
        return self.size * (int(bits[0]) if bits else 8) / 8


class Instruction(NamedTuple):
    name: str
    results: list[Array]
    opcode: str
    operands: list[Instruction]
    attributes: str

    @property
    def bytes(self):
        return sum(result.bytes for result in self.results)

    @property
    def is_mosaic(self):
        return 'custom_call_target="mosaic_gpu' in self.attributes

    def callee(self, key):
        return re.search(rf"{key}=%([^\s,]+)", self.attributes)[1]


def _arrays(text):
    found = re.findall(r"(\w+)\[([\d,]*)\]", text)
    return [Array(dtype, tuple(map(int, re.findall(r"\d+", sizes)))) for dtype, sizes in found]


class Module:
    """A compiled program.

    Attributes:
        kernels: each instruction that the GPU launches, with how often it does.
        host_waits: loops of unknown length and branches. The host reads each one's condition.
    """

    def __init__(self, text):
        self._computations = collections.defaultdict(list)
        by_name = {}
        for line in text.splitlines():
            if header := re.match(r"(ENTRY )?%(\S+) \(.*\{$", line):
                current = "ENTRY" if header[1] else header[2]
            elif match := INSTRUCTION.match(line):
                name, results, opcode, inside, attributes = match.groups()
                operands = [by_name[operand] for operand in re.findall(r"%([^\s,]+)", inside)]
                if opcode == "parameter":
                    attributes = inside
                by_name[name] = Instruction(name, _arrays(results), opcode, operands, attributes)
                self._computations[current].append(by_name[name])
        self.kernels = []
        self.host_waits = 0
        self._run("ENTRY", 1)

    def _run(self, computation, times, only_calls=False):
        for instruction in self._computations[computation]:
            if instruction.opcode == "while":
                trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', instruction.attributes)
                if trips:
                    self._run(instruction.callee("body"), times * int(trips[1]))
                else:
                    self.host_waits += times
            elif instruction.opcode == "conditional":
                self.host_waits += times
                branches = re.findall(r"%([^\s,}]+)", instruction.attributes.partition("}")[0])
                self._run(max(branches, key=lambda name: len(self._computations[name])), times)
            elif any(part.is_mosaic for part in self._inside(instruction)):
                self._run(instruction.callee("calls"), times, only_calls=True)
            elif only_calls and not instruction.is_mosaic:
                continue  # It only tells the kernel which layer's part of a stack to use.
            elif instruction.opcode == "call":
                self._run(instruction.callee("to_apply"), times)
            elif instruction.opcode not in FREE and not instruction.opcode.endswith("-done"):
                self.kernels.append((instruction, times))

    def _inside(self, kernel):
        if kernel.opcode != "fusion":
            return []
        return self._computations[kernel.callee("calls")]

    def bytes_read(self, kernel):
        """For each operand. A fusion that only picks parts of one reads just those."""
        reads = [operand.bytes for operand in kernel.operands]
        inside = self._inside(kernel)

        def taken(value):
            if value is inside[-1]:
                return value.bytes
            total = 0
            for user in (user for user in inside if any(o is value for o in user.operands)):
                is_first = user.operands[0] is value
                if user.opcode in ("bitcast", "convert"):
                    total += taken(user) * value.bytes / user.bytes
                elif is_first and user.opcode in PARTIAL_READS:
                    total += taken(user)
                elif not (is_first and user.opcode in UPDATES):
                    total += value.bytes
            return min(total, value.bytes)

        for parameter in (value for value in inside if value.opcode == "parameter"):
            reads[int(parameter.attributes)] = taken(parameter)
        return reads

    def bytes_written(self, kernel):
        """An update in place writes only what is new."""
        written = kernel.bytes
        if "__cublas" in kernel.attributes:  # Its last result is scratch space.
            written = kernel.results[0].bytes
        for update in (kernel, *self._inside(kernel)):
            if update.opcode in UPDATES:
                written -= update.bytes - update.operands[UPDATES[update.opcode]].bytes
        return max(0, written)

    def flops(self, kernel):
        """Of its matrix products, unless it is one of our own kernels."""
        total = 0
        for product in (kernel, *self._inside(kernel)):
            pattern = r'lhs_contracting_dim(?:s=\{|ensions":\[)([\d",]+)'
            if summed := re.search(pattern, product.attributes):
                left = product.operands[0].results[0].shape
                depth = math.prod(left[int(axis)] for axis in re.findall(r"\d+", summed[1]))
                total += 2 * depth * product.results[0].size
            elif product.opcode == "reduce":  # A product with one row is a sum of multiplications.
                terms = product.operands[0]
                while terms.opcode in ("bitcast", "convert"):
                    terms = terms.operands[0]
                total += 2 * terms.results[0].size if terms.opcode == "multiply" else 0
        return total

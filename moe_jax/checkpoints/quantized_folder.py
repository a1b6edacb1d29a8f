"""The folder that `moe-jax quantize` writes.

Its `model.safetensors` has each weight under its own name and just as it is used, an expert at a
time. So loading only reads it, and the expert cache needs no copy. `config.json` has our own
settings, and each quantised parameter's format and the shape of its matrices.
"""

import dataclasses
from pathlib import Path
from typing import NamedTuple, Self

import jax
import numpy as np

from moe_jax import hub
from moe_jax.checkpoints.dtypes import main_dtype
from moe_jax.checkpoints.hf_config import check_limits, read_generation_settings
from moe_jax.checkpoints.located import Located
from moe_jax.checkpoints.sources import Stored, TensorSource
from moe_jax.checkpoints.tables import Tensor
from moe_jax.checkpoints.tensors import WEIGHTS_FILE, find_tensors
from moe_jax.config import ModelConfig, MoEConfig
from moe_jax.errors import InputError, first_line, require
from moe_jax.quantization import FORMATS, DType, Format, Quantized, held_as, is_quantized
from moe_jax.quantization.layout import PANEL
from moe_jax.schema import Fields, section_from
from moe_jax.trees import PyTree, shapes_of

QUANTIZED_KEY = "moe_jax_quantized_version"
QUANTIZED_VERSION = 1
TOKENIZER_FOLDER = "tokenizer"
_EXPERTS = ".ffn.experts."


class QuantizedConfig(NamedTuple):
    model: ModelConfig
    moe: MoEConfig
    matrices: dict[str, Quantized]  # By parameter, one of its matrices as shapes.
    reads_bytes: bool  # Whether its tokens are bytes, so that it needs no tokenizer.

    def to_json(self) -> Fields:
        matrices = {
            name: [own.dtype.name, *own.matrix_shape] for name, own in self.matrices.items()
        }
        settings = {"model": dataclasses.asdict(self.model), "moe": dataclasses.asdict(self.moe)}
        others = {"matrices": matrices, "reads_bytes": self.reads_bytes}
        return {QUANTIZED_KEY: QUANTIZED_VERSION} | settings | others

    @classmethod
    def from_json(cls, values: Fields, source: str | Path) -> Self:
        require(values[QUANTIZED_KEY] == QUANTIZED_VERSION, f"{source} needs a newer moe-jax")
        try:
            model = section_from(ModelConfig, values["model"], "model.")
            moe = section_from(MoEConfig, values["moe"], "moe.")
            check_limits(model.num_layers, moe.num_experts)
            matrices = {
                name: held_as(jax.ShapeDtypeStruct((out, depth), np.float32), FORMATS[format])
                for name, (format, out, depth) in values["matrices"].items()
            }
            return cls(model, moe, matrices, values["reads_bytes"])
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise InputError(
                f"the config.json of {source} is damaged: {first_line(error)}"
            ) from None


def tensor_name(parameter: str) -> str:
    """It has `{expert}` for an expert's number."""
    return parameter.replace(_EXPERTS, _EXPERTS + "{expert}.")


def named_arrays(name: str, weight: PyTree) -> dict[str, PyTree]:
    """A weight's arrays, by their names in the file."""
    if not is_quantized(weight):
        return {name: weight}
    arrays = {"codes": weight.codes, "scales": weight.scales, "multipliers": weight.multipliers}
    return {f"{name}.{field}": array for field, array in arrays.items() if array is not None}


@dataclasses.dataclass(frozen=True)
class _Panels(TensorSource):
    """Some rows of a quantised matrix whose arrays are `Stored`."""

    matrix: Quantized
    window: range

    @property
    def dtype(self) -> Format:  # type: ignore[override]
        return self.matrix.dtype

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return (len(self.window), self.matrix.shape[1])

    def rows(self, start: int, stop: int) -> Self:
        return type(self)(self.matrix, self.window[start:stop])

    def row(self, index: int) -> Self:
        raise TypeError("it is one matrix, and no stack")

    def read(self) -> Quantized:
        first, skipped = divmod(self.window.start, PANEL)
        last = -(-self.window.stop // PANEL)
        panels = jax.tree.map(lambda own: own.rows(first, last).read(), self.matrix)
        rows, depth = self.shape
        covering = dataclasses.replace(panels, matrix_shape=(skipped + rows, depth))
        own = jax.tree.map(lambda array: array[skipped:], covering.with_panel(1))
        return dataclasses.replace(own, matrix_shape=(rows, depth))

    def places(self, dtype: DType) -> tuple[Stored, ...]:
        is_alike = (dtype, self.shape) == (self.dtype, self.matrix.shape)
        return tuple(jax.tree.leaves(self.matrix)) if is_alike else ()


def _joined(
    stored: dict[str, Stored], config: QuantizedConfig, file: Path
) -> dict[str, TensorSource]:
    """With each quantised matrix's arrays as one tensor."""
    rest = dict(stored)
    joined: dict[str, TensorSource] = {}
    for parameter, like in config.matrices.items():
        pattern = tensor_name(parameter)
        for expert in range(config.moe.num_experts if pattern != parameter else 1):
            name = pattern.replace("{expert}", str(expert))
            arrays = [rest.pop(own, None) for own in named_arrays(name, like)]
            require(
                shapes_of(arrays) == jax.tree.leaves(like),
                f"{file} is damaged: {name} is not {like.dtype} of the shape {like.shape}",
            )
            matrix = jax.tree.unflatten(jax.tree.structure(like), arrays)
            joined[name] = _Panels(matrix, range(len(like)))
    return joined | rest


class QuantizedFolder(Located):
    def __init__(self, source: str | Path, folder: Path, values: Fields) -> None:
        config = QuantizedConfig.from_json(values, source)
        hub.fetch(source, folder, [WEIGHTS_FILE])
        tensors = _joined(find_tensors(folder), config, folder / WEIGHTS_FILE)
        super().__init__(
            name=str(source),
            model=config.model,
            moe=config.moe,
            dtype=main_dtype(tensors.values()),
            folder=folder,
            files=[folder / WEIGHTS_FILE],
            tokenizer_folder=folder / TOKENIZER_FOLDER,
            reads_bytes=config.reads_bytes,
            generation=read_generation_settings(folder),
            commit=hub.commit_of(source, folder),
            tensors=tensors,
        )

    def tensors_of(self, parameter: str) -> list[Tensor]:
        return [Tensor(tensor_name(parameter))]

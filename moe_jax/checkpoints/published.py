"""A Hugging Face checkpoint."""

import dataclasses
from pathlib import Path

import numpy as np

from moe_jax import hub
from moe_jax.checkpoints.dtypes import main_dtype
from moe_jax.checkpoints.hf_config import (
    family_name,
    from_transformers,
    read_generation_settings,
    text_model,
)
from moe_jax.checkpoints.hf_quantized import joined_tensors, quantization_of
from moe_jax.checkpoints.located import Located
from moe_jax.checkpoints.sources import TensorSource, read_into
from moe_jax.checkpoints.tables import Tensor, tensors_in
from moe_jax.checkpoints.tensors import find_tensors, weight_files
from moe_jax.errors import InputError, require
from moe_jax.schema import Fields


def _same_values(a: TensorSource, b: TensorSource) -> bool:
    if a.shape != b.shape or len(a.shape) != 2:
        return False
    for start in range(0, a.shape[0], 1024):
        rows = slice(start, min(start + 1024, a.shape[0]))
        values = np.empty((2, rows.stop - start, *a.shape[1:]), np.float32)
        for out, source in zip(values, (a, b), strict=True):
            read_into(out, source, (rows,))
        if not np.array_equal(*values):
            return False
    return True


class Published(Located):
    """A checkpoint whose config has been accepted and whose files are whole."""

    def __init__(self, source: str | Path, folder: Path, values: Fields) -> None:
        try:
            family, model, moe = from_transformers(values)
            values = text_model(values)
            format = quantization_of(values)
        except InputError as error:
            raise InputError(f"cannot load {source}: {error}") from None
        names = weight_files(folder)
        hub.fetch(source, folder, names)
        found = find_tensors(folder).items()
        # A multimodal checkpoint has its text model one level down.
        renamed = {name.replace(".language_model.", ".", 1): own for name, own in found}
        require(len(renamed) == len(found), f"{source} has its text model's tensors twice")
        kept = {k: own for k, own in renamed.items() if not family.skips(k, model.num_layers)}
        tensors = joined_tensors(kept, format)
        self._is_wrapped = family.keeps_wrapper and any(".language_model." in k for k, _ in found)
        self._table = family.tensor_table(model, moe)
        generation = read_generation_settings(folder)
        eos = generation.get("eos_token_id", values.get("eos_token_id"))
        super().__init__(
            name=str(source),
            model=dataclasses.replace(model, end_tokens=() if eos is None else eos),
            moe=moe,
            dtype=main_dtype(tensors.values()),
            folder=folder,
            files=[folder / name for name in names],
            tokenizer_folder=folder,
            generation=generation,
            commit=hub.commit_of(source, folder),
            family_name=family_name(values["model_type"]),
            # Old checkpoints hold RoPE's frequencies, which transformers too computes anew.
            tensors={k: v for k, v in tensors.items() if not k.endswith("rotary_emb.inv_freq")},
        )
        if model.tie_embeddings:
            self._settle_tie()

    def tensors_of(self, parameter: str) -> list[Tensor]:
        return tensors_in(self._table, parameter)

    def tensor_in_memory(self, parameter: str) -> Tensor:
        """As `AutoModelForCausalLM` holds it, which may differ from how it is stored."""
        tensor = self.tensors_of(parameter)[-1]
        if self._is_wrapped:
            return tensor._replace(name=tensor.name.replace("model.", "model.language_model.", 1))
        return tensor

    def _settle_tie(self) -> None:
        """As in transformers, a stored head that differs from the embedding unties them."""
        embedding, head = (self.tensors_of(name)[0].name for name in ("embedding", "head"))
        if head not in self.tensors:
            return
        stored = self.tensors[head]
        if _same_values(self.tensors.setdefault(embedding, stored), stored):
            del self.tensors[head]
        else:
            self.model = dataclasses.replace(self.model, tie_embeddings=False)

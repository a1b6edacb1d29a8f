"""The model of a drill, with a copy of it that may be damaged."""

import shutil
from pathlib import Path

import numpy as np
from harness import passage

from moe_jax.checkpoints.loading import open_checkpoint, read_model, tokenizer_of
from moe_jax.checkpoints.pieces import Pieces


class Subject:
    """`experts` are the two most used ones of `layer`, which is in the middle."""

    def __init__(self, name, work, flags):
        checkpoint = open_checkpoint(name)
        self.work = Path(work)
        self.flags = flags
        self.folder = checkpoint.folder
        self.moe = checkpoint.moe
        layers = checkpoint.model.moe_layers
        self.vocab_size = checkpoint.model.vocab_size
        self.tokenizer = tokenizer_of(checkpoint)
        tokens = [self.tokenizer.encode_prompt(passage(0, 1000))]
        load = np.asarray(read_model(checkpoint)(tokens).routing.load[len(layers) // 2])
        self.layer = layers[len(layers) // 2]
        self.experts = np.argsort(-load)[:2].tolist()

    def copy(self, name):
        return shutil.copytree(self.folder, self.work / name)

    def scale_on_disk(self, folder, factor):
        """Sets the first expert's down matrix in a copy to a multiple of the original's."""
        expert = self.experts[0]
        (original,) = Pieces(open_checkpoint(self.folder)).experts(self.layer, [expert])
        *_, target = Pieces(open_checkpoint(folder)).places(self.layer)[expert]
        down = original.down.astype(np.float32) * factor
        target.file.chmod(0o600)
        with target.file.open("r+b") as file:
            file.seek(target.offset)
            file.write(down.astype(target.dtype).tobytes())

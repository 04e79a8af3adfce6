"""From a skeleton and its weights back to an ONNX file."""

from pathlib import Path

import numpy as np
from onnx import ModelProto

from precbisect.graph import protos
from precbisect.graph.protos import Weights

# Protobuf ends at 2 GiB, and a single file costs two more copies of the weights in memory.
SINGLE_FILE_BYTES = 1 << 30
_ALIGNMENT = 64


def with_weights(skeleton: ModelProto, weights: Weights) -> ModelProto:
    """The whole model in memory."""
    model = protos.copy_of(skeleton)
    for tensor in filter(protos.is_detached, protos.all_tensors(model)):
        protos.embed(tensor, protos.array_of(tensor, weights))
    return model


class WeightFile:
    """A data file that the variants of one model share. It only grows, and holds each key's array once."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._offsets: dict[str, int] = {}

    def write_model(self, skeleton: ModelProto, weights: Weights, path: Path) -> None:
        """`path` must be in the data file's folder."""
        model, offsets = protos.copy_of(skeleton), dict(self._offsets)
        with self.path.open("ab" if offsets else "wb") as file:
            for tensor in filter(protos.is_detached, protos.all_tensors(model)):
                key = protos.key_of(tensor)
                if key not in offsets:
                    file.write(bytes(-file.tell() % _ALIGNMENT))
                    offsets[key] = file.tell()
                    file.write(np.ascontiguousarray(weights[key]).reshape(-1).view(np.uint8).data)
                protos.point_at(
                    tensor, location=self.path.name, offset=offsets[key], length=protos.bytes_of(tensor)
                )
        self._offsets = offsets
        path.write_bytes(model.SerializeToString())


def write_model(skeleton: ModelProto, weights: Weights, path: Path, *, external: bool = False) -> None:
    """Write `path`. The weights go into `<path>.data` if they are large, or if `external` says so."""
    size = sum(protos.bytes_of(t) for t in protos.all_tensors(skeleton) if protos.is_detached(t))
    if size > (0 if external else SINGLE_FILE_BYTES):
        WeightFile(path.with_name(f"{path.name}.data")).write_model(skeleton, weights, path)
    else:
        path.write_bytes(with_weights(skeleton, weights).SerializeToString())

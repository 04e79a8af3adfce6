"""What the two GPU backends share: a runtime in a worker process, which reads the model from a file."""

import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from onnx import ModelProto

from precbisect.backends.base import Setup
from precbisect.backends.worker import Worker
from precbisect.common.files import scratch_folder, writing
from precbisect.common.signature import Array, Tensors
from precbisect.errors import OptionError
from precbisect.graph.model import Model
from precbisect.graph.protos import Weights
from precbisect.graph.writing import WeightFile


class WorkerBackend:
    def __init__(self, create: Callable[[], object], setup: Setup, environment: Mapping[str, str]) -> None:
        self._setup = setup
        if setup.device is not None:
            environment = {**environment, "CUDA_VISIBLE_DEVICES": _visible_device(setup.device)}
        self._worker = Worker(create, environment, setup.limits.build_seconds)
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        self._weights: dict[str, WeightFile] = {}

    def _model_file(self, model: Model, proto: ModelProto, weights: Weights) -> str:
        """Write a variant of `model`. Only the weights that no earlier variant had are written."""
        self._scratch = self._scratch or scratch_folder(self._setup.scratch)
        folder, sha256 = Path(self._scratch.name), model.identity.sha256
        data = self._weights.setdefault(sha256, WeightFile(folder / f"{sha256}.data"))
        with writing(folder.parent):
            data.write_model(proto, weights, folder / "model.onnx")
        return str(folder / "model.onnx")

    def run(self, sample: Tensors) -> dict[str, Array]:
        outputs: dict[str, Array] = self._worker.call("run", dict(sample))
        return outputs

    def latency(self, sample: Tensors) -> float | None:
        return float(self._worker.call("latency", dict(sample)))

    def close(self) -> None:
        self._worker.close()
        if self._scratch:
            self._scratch.cleanup()


def _visible_device(index: int) -> str:
    """Devices count within those that this process may see, as they do in CUDA."""
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return str(index)
    visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    if not 0 <= index < len(visible):
        raise OptionError(
            f"There is no device {index}: CUDA_VISIBLE_DEVICES lists {len(visible)}. Count from 0."
        )
    return visible[index]

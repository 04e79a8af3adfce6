"""What the two GPU backends share: a runtime in a worker process, which reads the model from a file."""

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from onnx import ModelProto

from precbisect.backends.base import Setup
from precbisect.backends.worker import Worker
from precbisect.errors import OptionError
from precbisect.files import writing
from precbisect.graph.protos import Weights
from precbisect.graph.writing import write_model
from precbisect.signature import Array, Tensors


class Hosted:
    def __init__(self, create: Callable[[], object], setup: Setup, environment: Mapping[str, str]) -> None:
        self._setup = setup
        if setup.device is not None:
            environment = {**environment, "CUDA_VISIBLE_DEVICES": _visible_device(setup.device)}
        self._worker = Worker(create, environment, setup.limits.build_seconds)

    @contextmanager
    def _model_file(self, proto: ModelProto, weights: Weights) -> Iterator[str]:
        with writing(self._setup.scratch or Path(tempfile.gettempdir())):
            scratch = tempfile.TemporaryDirectory(dir=self._setup.scratch, ignore_cleanup_errors=True)
        with scratch as folder:
            path = Path(folder, "model.onnx")
            with writing(path):
                write_model(proto, weights, path)
            yield str(path)

    def run(self, sample: Tensors) -> dict[str, Array]:
        outputs: dict[str, Array] = self._worker.call("run", dict(sample))
        return outputs

    def latency(self, sample: Tensors) -> float | None:
        return float(self._worker.call("latency", dict(sample)))

    def close(self) -> None:
        self._worker.close()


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

"""Opening ONNX Runtime sessions."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as status

from precbisect.errors import OptionError
from precbisect.files import StrPath

CPU = ["CPUExecutionProvider"]
VERSION: str = ort.__version__
# ONNX Runtime's errors share no base class.
ORT_ERRORS: tuple[type[Exception], ...] = (
    RuntimeError,
    *(kind for kind in vars(status).values() if isinstance(kind, type) and issubclass(kind, Exception)),
)
# The onnx package stamps new models with IR versions that ONNX Runtime refuses for months, although
# those add only data types.
NEWEST_IR_VERSION = 10


def session_options(libraries: Iterable[StrPath], *, optimize: bool = False) -> Any:
    options = ort.SessionOptions()
    # Errors arrive as exceptions; the log would print each a second time.
    options.log_severity_level = 4
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    for library in libraries:
        try:
            options.register_custom_ops_library(str(Path(library).absolute()))
        except ORT_ERRORS as error:
            raise OptionError(
                f"ONNX Runtime cannot load the custom-op library '{library}': {error}. Check its path "
                "and version."
            ) from error
    return options


def cpu_session(model: bytes | str, options: Any) -> Any:
    return ort.InferenceSession(model, options, providers=CPU, enable_fallback=0)

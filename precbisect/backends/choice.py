"""Which backends a name stands for, best first."""

from functools import partial

from precbisect.backends.base import Opener
from precbisect.backends.emulator.backend import Emulator
from precbisect.backends.onnxruntime import OnnxRuntimeCuda
from precbisect.backends.tensorrt.backend import MODULES, TensorRT
from precbisect.backends.trtexec.backend import TrtexecBackend
from precbisect.errors import OptionError

_BY_NAME: dict[str, dict[str, Opener]] = {
    "tensorrt": {module: partial(TensorRT, module) for module in MODULES},
    "onnxruntime": {"onnxruntime": OnnxRuntimeCuda},
    "emulator": {"emulator": Emulator},
    "trtexec": {"trtexec": TrtexecBackend},
}


def openers(name: str) -> dict[str, Opener]:
    if name == "auto":
        families = (family for key, family in _BY_NAME.items() if key != "trtexec")
        return {label: opener for family in families for label, opener in family.items()}
    if name not in _BY_NAME:
        raise OptionError(f"There is no backend '{name}'. Choose from auto, {', '.join(_BY_NAME)}.")
    return _BY_NAME[name]

"""Which backends a name stands for, best first. A new backend is a row here."""

from contextlib import closing
from functools import partial

from precbisect.backends.base import Backend, Capabilities, NotInstalled, Opener, Setup
from precbisect.backends.emulator.backend import Emulator
from precbisect.backends.onnxruntime import OnnxRuntimeCuda
from precbisect.backends.tensorrt.backend import MODULES, TensorRT
from precbisect.backends.trtexec.backend import TrtexecBackend
from precbisect.errors import BackendError, OptionError

_BY_NAME: dict[str, dict[str, Opener]] = {
    "tensorrt": {module: partial(TensorRT, module) for module in MODULES},
    "onnxruntime": {"onnxruntime": OnnxRuntimeCuda},
    "emulator": {"emulator": Emulator},
    "trtexec": {"trtexec": TrtexecBackend},
}
AUTO = "auto"
# The others are used only when they are asked for.
_AUTO_ORDER = ("tensorrt", "onnxruntime", "emulator")
_TAKES_TRTEXEC = "trtexec"


def names() -> list[str]:
    return sorted(_BY_NAME)


def chosen_name(name: str, has_trtexec: bool) -> str:
    """Naming a trtexec program or a host chooses the backend that uses them."""
    if has_trtexec and name not in (AUTO, _TAKES_TRTEXEC):
        raise OptionError(
            f"--host and --trtexec need the backend trtexec, not '{name}'. Leave out --backend."
        )
    return _TAKES_TRTEXEC if has_trtexec else name


def openers(name: str) -> dict[str, Opener]:
    if name == AUTO:
        return {label: opener for each in _AUTO_ORDER for label, opener in _BY_NAME[each].items()}
    if name not in _BY_NAME:
        raise OptionError(f"There is no backend '{name}'. Choose from {AUTO}, {', '.join(_BY_NAME)}.")
    return _BY_NAME[name]


def capabilities_of(name: str) -> Capabilities:
    """Those of the best backend that the name stands for, whether or not it works here."""
    return capabilities(next(iter(openers(name).values())))


def capabilities(opener: Opener) -> Capabilities:
    with closing(opener(Setup())) as backend:
        return backend.capabilities


def for_engines(name: str) -> str | None:
    """The name, with "auto" narrowed to the best backend that has engines. None if it has none."""
    candidates = _AUTO_ORDER if name == AUTO else (name,)
    return next((each for each in candidates if capabilities_of(each).builds_engines), None)


def open_builder(name: str, setup: Setup) -> tuple[str, Backend]:
    """The best backend of that name that can build here, and its label."""
    if (narrowed := for_engines(name)) is None:
        builders = " or ".join(filter(for_engines, _BY_NAME))
        raise OptionError(f"The backend '{name}' builds no engines. Choose {builders}.")
    errors = []
    for label, opener in openers(narrowed).items():
        backend = opener(setup)
        try:
            backend.require_builder()
        except BackendError as error:
            backend.close()
            errors.append(error)
        else:
            return label, backend
    # What stops an installed builder says more than that another is absent.
    raise min(errors, key=lambda error: isinstance(error, NotInstalled))

"""Find the layers that break an ONNX model in FP16, cure them, and prove the TensorRT engine."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from precbisect.api.public import *  # noqa: F403
else:
    # The names are imported on first use, so the command can take charge of Ctrl-C before the slow imports.

    def __getattr__(name: str) -> object:
        if name.isidentifier() and find_spec(f"{__name__}.{name}"):
            return import_module(f"{__name__}.{name}")
        public = import_module(f"{__name__}.api.public")
        if name != "__all__" and name not in public.__all__:
            raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
        return globals().setdefault(name, getattr(public, name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__getattr__("__all__")})

"""The user's timing cache file, which a build reads and then replaces."""

from pathlib import Path

from precbisect.common.files import reading
from precbisect.errors import OptionError

_TAG_BYTES = 4


def read(path: Path) -> bytes:
    with reading("timing cache", path, remedy="Name a file"):
        return path.read_bytes() if path.exists() else b""


def refusal(path: Path) -> OptionError:
    return OptionError(f"'{path}' is no timing cache of this GPU and TensorRT. Name a new file.")


def require_alike(path: Path, content: bytes, cache: bytes) -> None:
    """Some builders take any bytes without complaint, and a file of another kind must not be replaced."""
    if content and content[:_TAG_BYTES] != cache[:_TAG_BYTES]:
        raise refusal(path)

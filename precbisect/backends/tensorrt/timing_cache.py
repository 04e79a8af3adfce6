"""The user's timing cache file, which a build reads and then replaces."""

from pathlib import Path

from precbisect.errors import OptionError

_TAG_BYTES = 4


def read(path: Path) -> bytes:
    try:
        return path.read_bytes() if path.exists() else b""
    except OSError as error:
        raise OptionError(f"Cannot read the timing cache '{path}': {error.strerror}. Name a file.") from error


def refusal(path: Path) -> OptionError:
    return OptionError(f"'{path}' is no timing cache of this GPU and TensorRT. Name a new file.")


def require_alike(path: Path, content: bytes, cache: bytes) -> None:
    """Some builders take any bytes without complaint, and a file of another kind must not be replaced."""
    if content and content[:_TAG_BYTES] != cache[:_TAG_BYTES]:
        raise refusal(path)

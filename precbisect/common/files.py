"""Files and folders. A final name never holds half a file."""

import hashlib
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from precbisect.errors import OptionError, OutputError, PrecbisectError

StrPath = str | os.PathLike[str]
STAGING_PREFIX = ".precbisect-partial-"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a failure of the file system as a failure to write `path`."""
    try:
        yield
    except OSError as error:
        raise OutputError(
            f"Cannot write '{path}': {error.strerror or error}. Choose a writable place with free space."
        ) from error


@contextmanager
def reading(
    what: str, path: StrPath, kind: type[PrecbisectError] = OptionError, remedy: str = "Check its path"
) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise kind(f"Cannot read the {what} '{path}': {error.strerror or error}. {remedy}.") from error


def scratch_folder(place: Path | None) -> "tempfile.TemporaryDirectory[str]":
    """With no `place`, it is in the system's place for temporary files."""
    with writing(place or Path(tempfile.gettempdir())):
        return tempfile.TemporaryDirectory(dir=place, ignore_cleanup_errors=True)


@contextmanager
def staging_folder(parent: Path) -> Iterator[Path]:
    """Not a private temporary folder: on Windows, files keep its permissions when they move out."""
    folder = parent / f"{STAGING_PREFIX}{uuid.uuid4().hex[:8]}"
    folder.mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def staged(path: StrPath) -> Iterator[Path]:
    """Yield a scratch path with the same name. What is written there, or beside it, moves into place."""
    final = Path(path)
    with writing(final):
        if final.exists() and not final.is_file():
            raise OutputError(
                f"Cannot write '{final}': it is a folder, a pipe or a device. Name a plain file."
            )
        final.parent.mkdir(parents=True, exist_ok=True)
        with staging_folder(final.parent) as folder:
            draft = folder / final.name
            yield draft
            companions = [file for file in draft.parent.iterdir() if file != draft]
            for file in (*companions, draft):
                with file.open("rb+") as handle:
                    os.fsync(handle.fileno())
            if companions:
                # An older file must never be seen beside the newer file's data.
                final.unlink(missing_ok=True)
            for file in (*companions, draft):
                file.replace(final.with_name(file.name))


def _through_link(path: StrPath) -> StrPath:
    """A link to a shared plan must stay a link."""
    return os.path.realpath(path) if Path(path).is_symlink() else path


def write_file(path: StrPath, content: str | bytes) -> None:
    with staged(_through_link(path)) as draft:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)


def copy_file(source: Path, path: StrPath) -> None:
    with staged(_through_link(path)) as draft:
        shutil.copyfile(source, draft)


@contextmanager
def importing_from(folder: Path) -> Iterator[None]:
    """Let a user's script import the modules beside it."""
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        with suppress(ValueError):
            sys.path.remove(str(folder))


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def require_writable(folder: Path) -> None:
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()


def protect(sources: Iterable[object], outputs: Iterable[StrPath]) -> None:
    """Refuse to write over any of the `sources` that is a file."""
    files = [Path(source) for source in sources if isinstance(source, str | os.PathLike)]
    for path in (Path(name) for output in outputs for name in (output, f"{output}.data")):
        if path.exists() and any(file.exists() and path.samefile(file) for file in files):
            raise OutputError(
                f"Cannot write '{path}': it is part of the source model or plan, or of the samples. "
                "Choose another place."
            )

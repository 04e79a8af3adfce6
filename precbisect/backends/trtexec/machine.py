"""The place where trtexec runs, and this machine as one."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from precbisect.common.files import StrPath
from precbisect.errors import BuildError

# JetPack and NVIDIA's Debian packages put trtexec here, and not on PATH.
PACKAGED = "/usr/src/tensorrt/bin"
# What a shell answers for a program that it cannot find.
NOT_FOUND = 127
STOPPED = "trtexec was stopped."
# The system calls that wait overflow not far beyond this.
_LONGEST_SECONDS = 2e6


class Finished(NamedTuple):
    status: int
    log: str


class Machine(Protocol):
    """It has a local folder, which trtexec sees as its current one. A failure raises BuildError."""

    def run(self, arguments: Sequence[str], reads: Sequence[str], writes: Sequence[str]) -> Finished:
        """Run trtexec on the files `reads`. Afterwards the folder has those that match the patterns `writes`.

        Until it is removed, a file in `reads` may only grow.
        """

    def remove(self, patterns: Sequence[str]) -> None:
        """Delete files from the folder."""

    def library(self, path: StrPath) -> tuple[str, bytes | None]:
        """The absolute path of one of the machine's own files, and its content if it can be read."""

    def close(self) -> None:
        """Stop for good. Another thread may call this to end a run that is under way."""


def timeout_error(seconds: float) -> BuildError:
    return BuildError(f"trtexec did not finish in {seconds:g} s. Raise --build-seconds.")


def remove_from(folder: Path, patterns: Sequence[str]) -> None:
    for path in {path for pattern in patterns for path in folder.glob(pattern)}:
        path.unlink(missing_ok=True)


class ThisMachine:
    def __init__(self, program: str, folder: Path, seconds: float) -> None:
        found = shutil.which(program, path=os.pathsep.join([*os.get_exec_path(), PACKAGED]))
        self._program = Path(found).absolute() if found else None
        self._folder, self._seconds = folder, min(seconds, _LONGEST_SECONDS)
        self._child: subprocess.Popen[bytes] | None = None
        self._closed = False

    def run(self, arguments: Sequence[str], reads: Sequence[str], writes: Sequence[str]) -> Finished:
        if self._program is None:
            return Finished(NOT_FOUND, "")
        try:
            child = self._child = subprocess.Popen(
                [self._program, *arguments],
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        except OSError as error:
            raise BuildError(
                f"Cannot start '{self._program}': {error.strerror}. Give its path with --trtexec."
            ) from error
        with child:
            try:
                log = b"" if self._closed else child.communicate(timeout=self._seconds)[0]
            except subprocess.TimeoutExpired as error:
                raise timeout_error(self._seconds) from error
            finally:
                child.kill()
        if self._closed:
            raise BuildError(STOPPED)
        return Finished(child.returncode, log.decode(errors="replace"))

    def remove(self, patterns: Sequence[str]) -> None:
        remove_from(self._folder, patterns)

    def library(self, path: StrPath) -> tuple[str, bytes | None]:
        file = Path(path).absolute()
        return str(file), file.read_bytes() if file.is_file() else None

    def close(self) -> None:
        self._closed = True
        if child := self._child:
            child.kill()
            child.wait()

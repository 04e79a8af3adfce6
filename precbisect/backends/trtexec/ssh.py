"""Another machine, reached through the system's ssh.

One connection lasts for the whole run. The login shell is asked only for `sh`, which then reads its commands
from the connection, so the user's choice of shell never sees a name. When the connection ends, for whatever
reason, that `sh` kills trtexec and deletes its folder.
"""

import io
import os
import posixpath
import re
import shlex
import subprocess
import tempfile
import threading
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from precbisect.backends.trtexec.machine import PACKAGED, STOPPED, Finished, remove_from, timeout_error
from precbisect.backends.worker import watchdog
from precbisect.common.files import StrPath, writing
from precbisect.errors import BuildError

# With BatchMode, ssh fails rather than ask for a password or for trust in an unknown host.
_SSH = ("ssh", "-T", "-o", "BatchMode=yes", "-o", "ServerAliveInterval=60", "--")
_CHUNK_BYTES = 1 << 20
_EXIT_SECONDS = 10
_LOG_TAIL_CHARACTERS = 1000
_PLAIN_NAME = re.compile(r"[\w.,-]+")

_START = f"""\
folder=$(mktemp -d "${{TMPDIR:-/tmp}}/precbisect.XXXXXX") || exit
trap 'cd /; rm -rf "$folder"' EXIT; trap exit HUP INT PIPE TERM
PATH=$PATH:{PACKAGED}; exec 3<&0; pwd; cd "$folder" || exit"""
# Nothing is sent during a run, so `read` returns only when the connection ends.
_RUN = """\
{command} </dev/null 2>&1 3<&- & job=$!
{{ read -r word; kill -9 $job; }} <&3 >/dev/null 2>&1 & guard=$!
wait $job 2>/dev/null; result=$?; kill -9 $guard 2>/dev/null; wait $guard 2>/dev/null; (exit $result)"""


class _Shell:
    """The `sh` at the far end of one connection. A broken connection raises EOFError."""

    def __init__(self, host: str) -> None:
        with writing(Path(tempfile.gettempdir())):
            self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            # Unbuffered, so that another thread can close the pipe without waiting for a lock.
            self._ssh = subprocess.Popen(
                [*_SSH, host, "sh"], 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._errors
            )
        except OSError as error:
            self._errors.close()
            raise BuildError(f"Cannot start ssh: {error.strerror}. Install the OpenSSH client.") from error
        assert self._ssh.stdin and isinstance(self._ssh.stdout, io.FileIO)
        self._commands, self._answers = self._ssh.stdin, io.BufferedReader(self._ssh.stdout)
        self._mark = uuid.uuid4().hex
        self.home = ""
        # How many bytes of each file the host has.
        self.sizes: dict[str, int] = {}

    def ask(self, script: str) -> Finished:
        self._send_script(script)
        return self._answer()

    def _send_script(self, script: str) -> None:
        # In braces, the shell has read it all before it starts.
        self._write(os.fsencode(f"{{ {script}\nprintf '\\n{self._mark} %d\\n' $?; }}\n"))

    def _write(self, data: bytes) -> None:
        rest = memoryview(data)
        try:
            while rest:
                rest = rest[self._commands.write(rest) :]
        except (OSError, ValueError) as error:
            raise EOFError from error

    def _answer(self) -> Finished:
        lines = []
        while not (line := self._answers.readline().decode(errors="replace")).startswith(self._mark):
            if not line:
                raise EOFError
            lines.append(line)
        if not line.endswith("\n"):
            raise EOFError
        return Finished(int(line.split()[1]), "".join(lines)[:-1])

    def append(self, name: str, source: IO[bytes], count: int) -> None:
        """The bytes go out only once the shell is waiting for them, or it would read them as commands."""
        self.ask(f"printf '\\n{self._mark} 0\\n'; head -c {count} >>{shlex.quote(f'./{name}')} || exit")
        while count:
            chunk = source.read(min(count, _CHUNK_BYTES))
            self._write(chunk)
            count -= len(chunk)
        self._answer()

    def copy(self, path: str, sink: IO[bytes]) -> bool:
        """Fetch a file, if it is there."""
        quoted = shlex.quote(path)
        size = self.ask(f"test -f {quoted} && wc -c <{quoted}")
        if size.status:
            return False
        count = int(size.log)
        self._send_script(f"cat {quoted} || exit")
        while count:
            if not (chunk := self._answers.read(min(count, _CHUNK_BYTES))):
                raise EOFError
            sink.write(chunk)
            count -= len(chunk)
        self._answer()
        return True

    def disconnect(self) -> None:
        """Any thread may call this. It returns once the host has cleaned up, or has had its time."""
        with suppress(OSError):
            self._commands.close()
        with suppress(subprocess.TimeoutExpired):
            self._ssh.wait(_EXIT_SECONDS)
        self._ssh.kill()
        self._ssh.wait()

    def close(self) -> str:
        """Return the last words of ssh and of the host."""
        self._answers.close()
        self.disconnect()
        with self._errors:
            self._errors.seek(0)
            return " ".join(self._errors.read().decode(errors="replace").split())[-_LOG_TAIL_CHARACTERS:]


class SshHost:
    def __init__(self, host: str, program: str, folder: Path, seconds: float) -> None:
        self._host, self._program, self._folder, self._seconds = host, program, folder, seconds
        self._shell: _Shell | None = None
        self._calling = threading.Lock()
        self._closed = False

    @contextmanager
    def _connection(self) -> Iterator[_Shell]:
        """After any failure, the next use has a new connection and an empty folder on the host."""
        with self._calling:
            if self._closed:
                raise BuildError(STOPPED)
            shell = self._shell = self._shell or _Shell(self._host)
            with watchdog(self._seconds, shell.disconnect) as late:
                try:
                    if self._closed:
                        raise EOFError
                    if not shell.home:
                        # A login script may have printed something first.
                        shell.home = shell.ask(_START).log.splitlines()[-1]
                    yield shell
                    if late.is_set() or self._closed:
                        raise EOFError
                except BaseException as error:
                    self._shell = None
                    words = shell.close()
                    if not isinstance(error, EOFError):
                        raise
                    raise (
                        timeout_error(self._seconds)
                        if late.is_set()
                        else self._connection_error(shell, words)
                    ) from error

    def _connection_error(self, shell: _Shell, words: str) -> BuildError:
        if self._closed:
            return BuildError(STOPPED)
        if shell.home:
            return BuildError(f"The connection to '{self._host}' was lost. {words}".strip())
        return BuildError(
            f"Cannot reach '{self._host}': {words.rstrip('.') or 'ssh gave no reason'}. See that "
            f"`ssh {shlex.quote(self._host)} sh` works with no question: the host's key must be known, and "
            "your own key accepted."
        )

    def run(self, arguments: Sequence[str], reads: Sequence[str], writes: Sequence[str]) -> Finished:
        with self._connection() as shell:
            for name in reads:
                path, sent = self._folder / name, shell.sizes.get(name, 0)
                if (size := path.stat().st_size) > sent or name not in shell.sizes:
                    with path.open("rb") as file:
                        file.seek(sent)
                        shell.append(name, file, size - sent)
                    shell.sizes[name] = size
            program = _absolute(shell, self._program) if "/" in self._program else self._program
            finished = shell.ask(_RUN.format(command=shlex.join([program, *arguments])))
            # The patterns are this package's own, so the shell may expand them.
            listing = shell.ask(f"ls -d -- {' '.join(writes)} 2>/dev/null" if writes else ":").log
            for name in filter(_PLAIN_NAME.fullmatch, listing.splitlines()):
                with writing(self._folder), (self._folder / name).open("wb") as file:
                    shell.copy(f"./{name}", file)
                    shell.sizes[name] = file.tell()
        return finished

    def remove(self, patterns: Sequence[str]) -> None:
        remove_from(self._folder, patterns)
        # With no connection there is nothing left on the host.
        if self._shell:
            with suppress(BuildError), self._connection() as shell:
                shell.ask(f"rm -f -- {' '.join(patterns)}")
                shell.sizes = {name: n for name, n in shell.sizes.items() if (self._folder / name).exists()}

    def library(self, path: StrPath) -> tuple[str, bytes | None]:
        with self._connection() as shell, io.BytesIO() as content:
            absolute = _absolute(shell, os.fspath(path))
            return absolute, content.getvalue() if shell.copy(absolute, content) else None

    def close(self) -> None:
        self._closed = True
        if shell := self._shell:
            shell.disconnect()
        with self._calling:
            if shell := self._shell:
                self._shell = None
                shell.close()


def _absolute(shell: _Shell, path: str) -> str:
    """As for scp, a relative path starts from the login folder."""
    return posixpath.join(shell.home, path.removeprefix("~/"))

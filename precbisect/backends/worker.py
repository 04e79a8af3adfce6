"""An object that lives in a process of its own, so that a crash or a hang costs one call.

It is a plain subprocess: `multiprocessing` would import the caller's main script again.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from precbisect.backends import serve
from precbisect.common.files import writing
from precbisect.common.options import Progress
from precbisect.errors import BuildError

_LOG_TAIL_BYTES = 1500
_EXIT_SECONDS = 10
# The import path is set before the first import, since `-c` would put the current folder at its head.
_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[2:]; import runpy; runpy.run_path(sys.argv[1], {}, '__main__')"
)


@contextlib.contextmanager
def watchdog(seconds: float, stop: Callable[[], None]) -> Iterator[threading.Event]:
    """Call `stop` from another thread if the block lasts too long. The event is then set."""
    late = threading.Event()

    def give_up() -> None:
        late.set()
        stop()

    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), give_up)
    timer.daemon = True
    timer.start()
    try:
        yield late
    finally:
        timer.cancel()


class Worker:
    def __init__(self, create: Callable[[], object], environment: Mapping[str, str], seconds: float) -> None:
        self._create, self._environment, self._seconds = create, environment, seconds
        self._process: _Process | None = None
        self._calling = threading.Lock()
        self._closed = False

    def call(self, method: str, *arguments: Any, progress: Progress | None = None) -> Any:
        """Call a method of the object. After any failure, the next call has a new process and object.

        With `progress`, the method gets a keyword argument of that name, whose calls arrive here.
        """
        with self._calling:
            try:
                if self._process is None and not self._closed:
                    self._process = _Process(self._environment)
                if self._process is None or self._closed:
                    raise BuildError("The runtime's process was stopped.")
                request = self._create, method, arguments, progress is not None
                return self._process.ask(request, self._seconds, progress)
            except BaseException:
                # After a CUDA error, every later call in that process fails too.
                self._discard()
                raise

    def close(self) -> None:
        """Stop for good. Another thread may call this to end a call that is under way."""
        self._closed = True
        if process := self._process:
            process.kill()
        with self._calling:
            self._discard()

    def _discard(self) -> None:
        process, self._process = self._process, None
        if process:
            process.close()


class _Process:
    def __init__(self, environment: Mapping[str, str]) -> None:
        with writing(Path(tempfile.gettempdir())):
            self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        # The parent has the standard library loaded, whatever has come ahead of it in the path since.
        path = [sysconfig.get_path("stdlib"), *map(str, sys.path)]
        # Linux ends the child when the thread that started it ends, so it gets one that lasts.
        self._starter = ThreadPoolExecutor(1, thread_name_prefix="precbisect-worker")
        self._child = self._starter.submit(
            lambda: subprocess.Popen(
                [sys.executable, "-u", "-c", _BOOTSTRAP, serve.__file__, *path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env={**os.environ, **environment},
            )
        ).result()

    def ask(self, request: object, seconds: float, progress: Progress | None) -> Any:
        requests, answers = self._child.stdin, self._child.stdout
        assert requests and answers
        with watchdog(seconds, self.kill) as late:
            try:
                pickle.dump(request, requests, pickle.HIGHEST_PROTOCOL)
                requests.flush()
                succeeded, value = pickle.load(answers)
                while succeeded is None and progress:
                    progress(value)
                    succeeded, value = pickle.load(answers)
            except (OSError, EOFError, pickle.UnpicklingError) as error:
                fate = f"gave no answer in {seconds:g} s" if late.is_set() else self._fate()
                raise BuildError(f"The runtime's process {fate}. {self._log_tail()}".strip()) from error
        if not succeeded:
            raise BuildError(f"{value} {self._log_tail()}".strip()) if isinstance(value, str) else value
        self._log.seek(0)
        self._log.truncate()
        return value

    def _fate(self) -> str:
        try:
            status = self._child.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            return "gave an answer that cannot be read"
        if status >= 0:
            return f"exited with status {status}"
        hint = ", as when memory runs out" if -status == signal.SIGKILL else ""
        return f"died of signal {-status} ({signal.strsignal(-status)}){hint}"

    def _log_tail(self) -> str:
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
        return self._log.read().decode(errors="replace").strip()

    def kill(self) -> None:
        self._child.kill()

    def close(self) -> None:
        self._child.kill()
        self._child.wait()
        self._starter.shutdown()
        for stream in (self._child.stdin, self._child.stdout, self._log):
            # Closing flushes, which fails now that the reader is gone.
            with contextlib.suppress(OSError):
                if stream:
                    stream.close()

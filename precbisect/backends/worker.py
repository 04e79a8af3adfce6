"""An object that lives in a process of its own, so that a crash or a hang costs one call.

It is a plain subprocess: `multiprocessing` would import the caller's main script again.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from typing import IO, Any

from precbisect.errors import BuildError

_LAST_WORDS_BYTES = 1500


class Worker:
    def __init__(self, create: Callable[[], object], environment: Mapping[str, str], seconds: float) -> None:
        self._create, self._environment, self._seconds = create, environment, seconds
        self._process: subprocess.Popen[bytes] | None = None
        self._log: IO[bytes] | None = None
        self._closed = False

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the object. After a crash, the next call starts a new process."""
        if self._process is None or self._process.poll() is not None:
            self._start()
        process, log = self._process, self._log
        assert process and process.stdin and process.stdout and log
        log.seek(0)
        log.truncate()
        overdue = threading.Event()

        def give_up() -> None:
            overdue.set()
            process.kill()

        timer = threading.Timer(min(self._seconds, threading.TIMEOUT_MAX), give_up)
        timer.daemon = True
        timer.start()
        try:
            pickle.dump((self._create, method, arguments), process.stdin, pickle.HIGHEST_PROTOCOL)
            process.stdin.flush()
            succeeded, value = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            process.kill()
            fate = f"gave no answer in {self._seconds:g} s" if overdue.is_set() else _fate(process.wait())
            process.wait()
            log.seek(max(0, log.seek(0, os.SEEK_END) - _LAST_WORDS_BYTES))
            last_words = log.read().decode(errors="replace").strip()
            raise BuildError(f"The runtime's process {fate}. {last_words}".strip()) from error
        finally:
            timer.cancel()
        if not succeeded:
            raise value
        return value

    def _start(self) -> None:
        if self._closed:
            raise BuildError("The runtime's process was stopped.")
        self._stop()
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-m", "precbisect.backends.serve"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **self._environment},
        )

    def _stop(self) -> None:
        if self._process and self._log:
            self._process.kill()
            self._process.wait()
            for stream in (self._process.stdin, self._process.stdout, self._log):
                # Closing flushes, which fails now that the reader is gone.
                with contextlib.suppress(OSError):
                    if stream:
                        stream.close()

    def close(self) -> None:
        """Stop for good. Another thread may call this to end a call that is under way."""
        self._closed = True
        self._stop()


def _fate(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    hint = ", as when memory runs out" if -status == signal.SIGKILL else ""
    return f"died of signal {-status} ({signal.strsignal(-status)}){hint}"

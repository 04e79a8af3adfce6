"""The other end of a Worker: answers calls until the parent goes away.

It is run by path and imports only the standard library, so it guards its pipes before anything can print.
"""

import ctypes
import os
import pickle
import queue
import signal
import sys
import threading
from typing import IO, Any

_PR_SET_PDEATHSIG = 1


def _listen(pipe: IO[bytes], requests: "queue.Queue[Any]") -> None:
    """The pipe closes when the parent dies, however it dies."""
    try:
        while True:
            requests.put(pickle.load(pipe))
    except Exception as error:
        os.write(2, repr(error).encode())
    finally:
        os._exit(1)


def main() -> None:
    # The parent decides what Ctrl-C means.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":
        # This also ends a library that hangs while it holds the interpreter lock.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # Runtimes use the standard streams as they like, so the pipes get descriptors of their own.
    pipe, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    requests: queue.Queue[Any] = queue.Queue()
    threading.Thread(target=_listen, args=(pipe, requests), daemon=True).start()
    served, sending = None, threading.Lock()

    def send(succeeded: bool | None, value: Any) -> None:
        """None marks a progress report, which a runtime may make from any of its threads."""
        with sending:
            pickle.dump((succeeded, value), answers, pickle.HIGHEST_PROTOCOL)
            answers.flush()

    while True:
        create, method, arguments, reports = requests.get()
        keywords = {"progress": lambda text: send(None, text)} if reports else {}
        try:
            served = served or create()
            answer = True, getattr(served, method)(*arguments, **keywords)
        except Exception as error:
            # The parent may be unable to import, or to unpickle, a runtime's own exception.
            is_ours = type(error).__module__.startswith("precbisect.")
            answer = False, error if is_ours else f"{type(error).__name__}: {error}"
        send(*answer)
        del answer, arguments


if __name__ == "__main__":
    main()

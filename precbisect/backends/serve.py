"""The other end of a Worker: answers calls until the parent goes away."""

import ctypes
import os
import pickle
import queue
import signal
import sys
import threading
from typing import Any

from precbisect.errors import BuildError, PrecbisectError

_PR_SET_PDEATHSIG = 1


def _listen(requests: "queue.Queue[Any]") -> None:
    """The pipe closes when the parent dies, however it dies."""
    try:
        while True:
            requests.put(pickle.load(sys.stdin.buffer))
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
    # Runtimes print as they like, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    requests: queue.Queue[Any] = queue.Queue()
    threading.Thread(target=_listen, args=(requests,), daemon=True).start()
    served = None
    while True:
        create, method, arguments = requests.get()
        try:
            served = served or create()
            answer = True, getattr(served, method)(*arguments)
        except PrecbisectError as error:
            answer = False, error
        except Exception as error:
            answer = False, BuildError(f"{type(error).__name__}: {error}")
        pickle.dump(answer, answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()
        del answer, arguments


if __name__ == "__main__":
    main()

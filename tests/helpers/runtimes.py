"""What the tests put into real worker processes. It imports little, so that they start at once."""

import ctypes
import os
import sys
import time
from pathlib import Path

LAST_WORDS = "[TRT] the builder's last words"
PATIENCE = 120


def wait_for(condition):
    """The deadline is only there so that a failing test ends."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


def announce(path):
    draft = Path(f"{path}.draft")
    draft.write_text(str(os.getpid()))
    draft.replace(path)


class Runtime:
    is_poisoned = False

    def act(self, accident=None, marker=None):
        if self.is_poisoned:
            raise RuntimeError("an illegal memory access was encountered earlier")
        if accident:
            print(LAST_WORDS)
        if marker:
            announce(marker)
        if accident == "crash":
            os._exit(139)
        if accident == "oom":
            os.kill(os.getpid(), 9)
        if accident == "hang":
            time.sleep(600)
        if accident == "hang in C":
            # PyDLL keeps the interpreter lock.
            ctypes.PyDLL(None).sleep(600)
        if accident == "pause":
            wait_for(Path(f"{marker}.go").exists)
        if accident == "poison":
            self.is_poisoned = True
            raise RuntimeError("CUDA error 700")
        if accident == "raise":
            raise MemoryError("no tactic fits")
        if accident == "chatter":
            os.write(1, b"noise" * 100_000)
            sys.stdin.read()
        return os.getpid()

    def getenv(self, name):
        return os.environ.get(name)

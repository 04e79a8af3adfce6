"""Starting the command. Ctrl-C ends it with status 130 from the first import on."""

import os
import signal
import sys

_INTERRUPTED = 130


def main() -> None:
    # An extension module turns a KeyboardInterrupt into an ImportError, and there is nothing to clean up yet.
    handler = signal.getsignal(signal.SIGINT)
    if handler is signal.default_int_handler:
        signal.signal(signal.SIGINT, lambda *_: os._exit(_INTERRUPTED))
    from precbisect import cli

    try:
        signal.signal(signal.SIGINT, handler)
        cli.main()
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)


if __name__ == "__main__":
    main()

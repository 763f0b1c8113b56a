"""The `retinula` command."""

import signal
import sys

from . import _native


def main() -> int:
    # Python's handler would only set a flag, which nothing reads until the command has ended.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.command(["retinula", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())

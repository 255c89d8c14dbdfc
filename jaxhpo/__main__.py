"""The `jaxhpo` command as a process of its own, also as `python -m jaxhpo`."""

import contextlib
import os
import sys

from jaxhpo.cli import main


def run_and_exit() -> None:
    """Run the command, and exit without Python's teardown, which would wait for compilations."""
    try:
        main()
    except SystemExit as exit_request:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, AttributeError):
                stream.flush()
        os._exit(int(exit_request.code or 0))


if __name__ == "__main__":
    run_and_exit()

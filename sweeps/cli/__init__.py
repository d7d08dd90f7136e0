"""The `sweeps` command. Each subcommand imports what it needs, so that `--help` is quick."""

import atexit
import gc
import io
import os
import signal
import sys
from typing import NoReturn


def main() -> None:
    from sweeps.cli.commands import app
    from sweeps.primitives.secrets import redacting

    gc.set_threshold(50_000)  # a large plan is millions of objects that stay, and the default keeps going through them
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # they would be drawn over our own
    if isinstance(sys.stdout, io.TextIOWrapper):  # whatever the locale, a file is UTF-8 and no name ends the program
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    sys.stdout = redacting(sys.stdout)
    sys.stderr = redacting(sys.stderr)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="sweeps")
    except SystemExit as end:
        if "ray" in sys.modules and isinstance(end.code, int):
            _exit_without_teardown(end.code)
        gc.freeze()  # or Python goes through every object several times as it ends
        raise


def _exit_without_teardown(status: int) -> NoReturn:
    """Ray's and Arrow's native threads can crash while Python takes itself apart, which would change the status."""
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)

"""The `sweeps` command. Each subcommand imports what it needs, so that `--help` is quick."""

import os
import signal
import sys


def main() -> None:
    from sweeps.cli.commands import app

    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # they would be drawn over our own
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(app(prog_name="sweeps"))

"""Our loops beside their peers, with a check that both did the same work. Prints a JSON line for each row.

    DOLLY=FILE GSM8K=FILE python -m scripts.bench cpu [ROW]...     `make bench` installs the peers
    python -m scripts.bench gpu [--tiny] [ROW]...                  `make bench-gpu` does
    DOLLY=FILE python -m scripts.bench fast_paths [ROW]...         each fast path against our own plain one
    python -m scripts.bench host [ROW]...                          the time of queueing a step and a token

The GPU's rows need no network, and room for the weights in TMPDIR: 17 GB on a GPU of 80. The exit status is 1 if a row
does not pass its check.
"""

import argparse
import json
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path

from scripts.bench.harness import Figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=["cpu", "gpu", "fast_paths", "host"])
    parser.add_argument("rows", nargs="*", metavar="ROW", help="default: all")
    parser.add_argument("--tiny", action="store_true", help="tiny shapes, which show only that the GPU's rows work")
    arguments = parser.parse_intermixed_args()
    table = import_module(f"scripts.bench.{arguments.table}_rows")
    names = arguments.rows or list(table.ROWS)
    for name in names:
        if name not in table.ROWS:
            parser.error(f"there is no row called {name}. There are: {', '.join(table.ROWS)}.")
    all_pass = True
    with tempfile.TemporaryDirectory(prefix="sweeps-bench-") as folder:
        bench = table.Bench(Path(folder), names, is_tiny=arguments.tiny)
        _show({"name": "device", "device": bench.device})
        for name in names:
            began = time.monotonic()
            figures = table.ROWS[name](bench)
            _show({"name": name, **figures, "seconds": time.monotonic() - began})
            all_pass &= figures.get("passes", True)
    sys.exit(0 if all_pass else 1)


def _show(row: Figures) -> None:
    rounded = json.loads(json.dumps(row), parse_float=lambda number: float(f"{float(number):.4g}"))
    print(json.dumps(rounded), flush=True)


if __name__ == "__main__":
    main()

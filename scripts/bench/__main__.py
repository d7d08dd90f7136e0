"""Our loops beside their peers, with a check that both did the same work. Prints a JSON line for each row.

    DOLLY=FILE GSM8K=FILE python -m scripts.bench cpu [ROW]...     `make bench` installs the peers
    python -m scripts.bench gpu [--tiny] [--out FILE] [ROW]...     `make bench-gpu` does
    DOLLY=FILE python -m scripts.bench fast_paths [ROW]...         each fast path against our own plain one
    python -m scripts.bench host [ROW]...                          the time of queueing a step and a token

The GPU's rows need no network, and room for the weights in TMPDIR: 25 GB on a GPU of 80. They are also written to a
file that can be sent to others. The exit status is 1 if a row fails, or does not pass its check.
"""

import argparse
import json
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from scripts.bench.harness import Figures, SideError
from scripts.bench.results_file import write_results

_GPU_FILE = Path("results/bench-gpu.json")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=["cpu", "gpu", "fast_paths", "host"])
    parser.add_argument("rows", nargs="*", metavar="ROW", help="default: all")
    parser.add_argument("--tiny", action="store_true", help="tiny shapes, which show only that the GPU's rows work")
    parser.add_argument("--out", type=Path, metavar="FILE", help=f"default, for the GPU's rows: {_GPU_FILE}")
    arguments = parser.parse_intermixed_args()
    out = arguments.out or (_GPU_FILE if arguments.table == "gpu" else None)
    table = import_module(f"scripts.bench.{arguments.table}_rows")
    names = arguments.rows or list(table.ROWS)
    for name in names:
        if name not in table.ROWS:
            parser.error(f"there is no row called {name}. There are: {', '.join(table.ROWS)}.")
    rows = []
    with tempfile.TemporaryDirectory(prefix="sweeps-bench-") as folder:
        bench = table.Bench(Path(folder), names, is_tiny=arguments.tiny)
        print(json.dumps(_rounded({"name": "device", "device": bench.device})), flush=True)
        for name in names:
            began = time.monotonic()
            figures = _figures_or_error(table.ROWS[name], bench)
            rows.append(_rounded({"name": name, **figures, "seconds": time.monotonic() - began}))
            print(json.dumps(rows[-1]), flush=True)
            if out:  # after each row, so that an interrupted benchmark keeps those that it has
                write_results(out, _rounded(bench.device), rows)
    if out:
        print(f"The results are in {out}.", file=sys.stderr)
    sys.exit(0 if all(row.get("passes", True) for row in rows) else 1)


def _figures_or_error(row: Callable[[Any], Figures], bench: Any) -> Figures:
    try:
        return row(bench)
    except SideError as error:
        return {"failed": str(error), "passes": False}
    except Exception:
        return {"failed": traceback.format_exc(), "passes": False}


def _rounded(figures: Figures) -> Figures:
    return dict(json.loads(json.dumps(figures), parse_float=lambda number: float(f"{float(number):.4g}")))


if __name__ == "__main__":
    main()

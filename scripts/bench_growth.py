"""How the leak check, `samples` and a second `plan` grow with ten times the data: python -m scripts.bench_growth

Prompts are 20 words drawn by Zipf's law from 30,000. Replies come from the tests' scripted plug-ins.
"""

import os
import random
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path

from sweeps.core import Model
from sweeps.planning.units.checks.leaks import LeakCheck
from sweeps.results import Results
from sweeps.results.samples import Filter, Samples
from tests.lab import Lab
from tests.models import write_tiny_llama

_WORDS = [f"w{rank}" for rank in range(30_000)]
_WEIGHTS = list(accumulate(1 / rank for rank in range(1, len(_WORDS) + 1)))
_INSTRUCTION = " ".join(random.Random(1).choices(_WORDS, cum_weights=_WEIGHTS, k=55)) + ": "


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def leak_check(prompts: int, instruction: str = "") -> float:
    stream = random.Random(0)
    ours, theirs = (
        [instruction + " ".join(stream.choices(_WORDS, cum_weights=_WEIGHTS, k=20)) for _ in range(prompts)]
        for _ in "ab"
    )
    return seconds(lambda: LeakCheck(theirs).of(ours))


def samples(lab: Lab, replies: int) -> float:
    """Of the base and 3 seeds, with 2 generations."""
    lab.write_items(range(replies // 8))
    lab.calls("repeats.seeds=3", "repeats.generations=2", f"out={replies}")
    return seconds(lambda: Samples(Results.open(str(replies)), Filter())[:20])


def second_plan(lab: Lab, model: Path, size: int) -> float:
    with (model / "model-padding.safetensors").open("wb") as file:
        file.truncate(size)
    time.sleep(1)
    first = seconds(lambda: lab.plan("repeats.seeds=1"))
    sys.modules["sweeps.models.model"]._digest_unless_touched.cache_clear()  # as a new process would have it
    print(f"The first plan on {size / 2**30:g} GiB took {first:.1f} s.", file=sys.stderr)
    return seconds(lambda: lab.plan("repeats.seeds=1"))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        model = write_tiny_llama(Path(folder, "model"))
        lab = Lab.create(Path(folder), Model(name=str(model)))
        lab.plan()
        rows = {
            "a second `plan`, on a model of 0.4 and of 4 GiB": [second_plan(lab, model, 2**32 // n) for n in (10, 1)],
            "the leak check, on 5,000 and 50,000 prompts a side": [leak_check(n) for n in (5_000, 50_000)],
            "the same, after one instruction of 55 words": [leak_check(n, _INSTRUCTION) for n in (5_000, 50_000)],
            "`samples`, on 9,600 and 96,000 replies": [samples(lab, n) for n in (9_600, 96_000)],
        }
    print("| | usual | ten times that | ratio |\n| --- | --- | --- | --- |")
    for name, (small, large) in rows.items():
        print(f"| {name} | {small:.2f} s | {large:.2f} s | {large / small:.1f} |")


if __name__ == "__main__":
    main()

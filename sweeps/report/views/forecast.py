"""A plan's estimate, in sentences."""

from collections.abc import Iterator, Mapping
from typing import Any

from sweeps.core import counted
from sweeps.primitives.text import gibibytes
from sweeps.report.wording import duration

_PROBE_HINT = "Add --probe to time a few."


def forecast_lines(estimate: Mapping[str, Any]) -> Iterator[str]:
    nouns = [noun for noun in ("row", "token", "step") if estimate.get(f"train_{noun}s")]
    if amounts := {noun: counted(estimate[f"train_{noun}s"], noun) for noun in nouns}:
        steps = amounts.pop("step", "")
        yield f"Training takes {' in '.join(filter(None, [', '.join(amounts.values()), steps]))}."
    if asked := [f"{estimate[name]:,} {name}" for name in ("replies", "verdicts") if estimate.get(name)]:
        yield f"It asks for {' and '.join(asked)}."
    for worker in estimate.get("workers", ()):
        if peak := worker["peak_memory_bytes"]:
            yield f"Peak memory of {worker['worker']}: about {gibibytes(peak)}."
    if size := estimate.get("disk_bytes"):
        yield f"Disk: about {gibibytes(size) if size >= 2**30 else f'{max(size / 2**20, 1):,.0f} MiB'}."
    untimed = estimate.get("untimed_units")
    if hours := estimate.get("timed_device_hours"):
        yield f"Time: about {hours:,.3g} device-hours ({duration(3600 * hours)} on one device), going by earlier units."
        if untimed:
            yield f"That leaves out {counted(untimed, 'unit')} of a kind that has not been timed. {_PROBE_HINT}"
    elif untimed:
        yield f"Time: not known, as nothing like {untimed:,} of the units has been timed. {_PROBE_HINT}"
    if basis := estimate.get("api_cost_from"):
        how = "going by earlier units" if basis == "usage" else "if every reply runs to its limit"
        if (cost := estimate["api_cost"]) is None:
            yield "API cost: not known. It needs the engine's prices, and for an Inspect task earlier units."
        else:
            yield f"API cost: about {cost:,.4g}, {how}."

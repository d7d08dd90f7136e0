"""What a plan's remaining work will write, and whether the disks have room for it."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from sweeps.data.files.locations import is_local
from sweeps.jobs.generate import Generate
from sweeps.planning.cost.timings import Timing
from sweeps.planning.cost.tokens import CHARS_PER_TOKEN, single_turn_tokens
from sweeps.planning.units.graph import Graph
from sweeps.primitives.text import gibibytes
from sweeps.store import Folder, Unit

_UNIT_BYTES = 10_000
"""The size of a manifest and of a few small tables."""


def disk_bytes(graph: Graph, unit: Unit, timing: Timing | None) -> float | None:
    job = graph.jobs[unit.key]
    estimate = graph.estimates.get(unit.key)
    if job.needs.trains and estimate and estimate.disk_bytes:
        return _UNIT_BYTES + estimate.disk_bytes
    if timing and timing.disk_bytes:
        return timing.disk_bytes
    if isinstance(job, Generate):
        tokens = single_turn_tokens(graph, unit, least_share=0)
        return _UNIT_BYTES + CHARS_PER_TOKEN * (tokens.prompts.most + tokens.replies.most)
    is_computed_data = unit.kind == "prepare" and job.needs.resources and not graph.slots[unit.key].purpose
    return None if job.needs.trains or is_computed_data else _UNIT_BYTES


def full_disks(graph: Graph, todo: Sequence[Unit], folder: Folder, *, runs_here: bool) -> Iterator[str]:
    """A message for each disk that the checkpoints alone would fill. Each is first written to its worker's TMPDIR."""
    sizes = [estimate.disk_bytes or 0 for unit in todo if (estimate := graph.estimates.get(unit.key))]
    if not any(sizes):
        return
    if is_local(folder.location) and sum(sizes) > (free := _free_bytes(Path(folder.absolute))):
        yield (
            f"the checkpoints need {gibibytes(sum(sizes))}, and the disk of {folder.location} has {gibibytes(free)} "
            "free. Make room, or set out to a folder on another disk."
        )
    scratch = Path(tempfile.gettempdir())
    if runs_here and max(sizes) > (free := _free_bytes(scratch)):
        yield (
            f"a run's checkpoints need {gibibytes(max(sizes))} in {scratch}, which has {gibibytes(free)} free. Set "
            "TMPDIR to a folder on a larger disk."
        )


def little_room_for_states(graph: Graph, todo: Sequence[Unit]) -> Iterator[str]:
    """A warning if TMPDIR cannot hold the state from which a run would resume. A short run saves none."""
    largest = max((estimate.state_bytes for unit in todo if (estimate := graph.estimates.get(unit.key))), default=0)
    scratch = Path(tempfile.gettempdir())
    if largest and largest > (free := _free_bytes(scratch)):
        yield (
            f"a long run saves a state of {gibibytes(largest)} in {scratch}, which has {gibibytes(free)} free. Set "
            "TMPDIR to a folder on a larger disk, or raise cluster.save_every_s so that none is saved."
        )


def _free_bytes(path: Path) -> int:
    """On the disk that holds this path, or will."""
    existing = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
    return shutil.disk_usage(existing).free

"""Reading a run of format 1 as it is, with no migration. Nothing here writes."""

from collections import defaultdict
from collections.abc import Iterable

from sweeps.core import short_list
from sweeps.store import Attempt, Ledger, Listing, RunRecord, Unit, inputs_digest, unit_path


def add_deleted_training(listing: Listing, record: RunRecord) -> None:
    """0.1.0 kept no copy of a training run's manifest, but the units that read its checkpoint name its digest."""
    readers = defaultdict(list)
    for unit in record.units:
        for role, key in unit.inputs.items():
            readers[key].append((unit, role))
    ledger = Ledger(listing, [])
    for unit in record.units:
        is_absent = unit.kind == "train" and not unit.code and not listing.attempts_of(unit.key)
        if is_absent and ledger.is_ready(unit) and (outputs := _outputs_read_by(readers[unit.key], listing)):
            inputs = inputs_digest(unit, ledger.inputs_of(unit))
            listing.add(Attempt(f"{unit_path(unit)}/deleted", unit.key, outputs, inputs, "manifest.json"))
        ledger.settle(unit)


def cut_off_warnings(suites: Iterable[str]) -> list[str]:
    """For the suites of a run of format 1 in which replies met the token limit."""
    names = short_list(suites)
    if not names:
        return []
    return [
        f"{names}: an earlier release scored the replies that were cut off at max_new_tokens as if they were whole. "
        "Run the sweep again, which scores them anew at no cost."
    ]


def _outputs_read_by(readers: Iterable[tuple[Unit, str]], listing: Listing) -> str | None:
    for reader, role in readers:
        for attempt in reversed(listing.attempts_of(reader.key)):
            manifest = listing.manifest(attempt)
            if manifest and not manifest.sizes:
                return manifest.inputs[role]
    return None

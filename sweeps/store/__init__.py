"""The results folder: units that are never overwritten, and a record of each run."""

from sweeps.store.attempts import Attempt, DamagedError, Manifest, commit, fetch, reject
from sweeps.store.folder import Folder
from sweeps.store.ledger import Ledger
from sweeps.store.runs import (
    KINDS,
    CandidateRecord,
    Failure,
    Kind,
    MetricRecord,
    Run,
    RunRecord,
    Slot,
    Step,
    Unit,
    count_kinds,
)

__all__ = [
    "KINDS",
    "Attempt",
    "CandidateRecord",
    "DamagedError",
    "Failure",
    "Folder",
    "Kind",
    "Ledger",
    "Manifest",
    "MetricRecord",
    "Run",
    "RunRecord",
    "Slot",
    "Step",
    "Unit",
    "commit",
    "count_kinds",
    "fetch",
    "reject",
]

"""The results folder: units that are never overwritten, and a record of each run."""

from sweeps.store.attempts import (
    Attempt,
    DamagedError,
    Manifest,
    Reads,
    commit,
    digest_outputs,
    fetch,
    inputs_digest,
    reject,
    unit_path,
)
from sweeps.store.folder import Folder
from sweeps.store.layout import KINDS, count_kinds, in_flow_order
from sweeps.store.ledger import Ledger, Listing
from sweeps.store.run_record import CandidateRecord, Failure, MetricRecord, PlugInRecord, RunRecord, Slot, Step, Unit
from sweeps.store.runs import DamagedRunError, History, Run
from sweeps.store.searches import CHOOSING, Contender, Point, Selection, Suggestions

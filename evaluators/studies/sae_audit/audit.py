"""An audit of an SAE's feature recovery, for when the true features are unknown."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from evaluators.sae.usage import DictionaryMeasure, dictionaries_of
from evaluators.studies.sae_audit.calibration import READY_AT, Calibration, stored, stored_digest
from evaluators.studies.sae_audit.evidence import evidence_of
from sweeps.core import Dictionary, MeasureRun, Metric, Score, read_training_activations

_MAX_ROWS = 20_000
_MIN_SEEDS = 3


class Audit(DictionaryMeasure):
    """Estimates recovery from label-free evidence, and calls each SAE ready, not ready or unknown."""

    across_seeds = True

    def to_config(self, *, keyed_only: bool = False) -> dict[str, Any]:
        """The config. Its keyed form includes the calibration's digest, so that a new calibration reruns the audit."""
        return super().to_config(keyed_only=keyed_only) | ({"calibration": stored_digest()} if keyed_only else {})

    def metrics(self) -> list[Metric]:
        return [Metric("estimated_recovery")]

    def measure(self, run: MeasureRun) -> list[Score]:
        dictionaries = dictionaries_of(run)
        for seed, evidence in enumerate(gather(dictionaries, run.data)):
            doubt = _why_uncalibrated(dictionaries[seed], len(dictionaries), stored())
            run.findings[seed] = finding(evidence, stored(), doubt)
        findings = run.findings.items()
        return [Score("estimated_recovery", found["estimated_recovery"], checkpoint=seed) for seed, found in findings]


def gather(dictionaries: Sequence[Dictionary], data: Path) -> list[dict[str, float]]:
    """Compute each SAE's evidence on evenly spaced training rows.

    Held-out rows are not needed: the evidence is about directions, which so few parameters cannot overfit.
    """
    rows = read_training_activations(data)
    sample = np.linspace(0, len(rows) - 1, min(len(rows), _MAX_ROWS), dtype=int)
    return evidence_of(dictionaries, np.array(rows[sample]))


def finding(evidence: Mapping[str, float], calibration: Calibration, doubt: str | None = None) -> dict[str, Any]:
    """The audit's result for one SAE. `doubt` is a reason why the calibration does not apply to it."""
    recovery, chance = calibration.estimate(evidence)
    doubt = doubt or calibration.why_out_of_distribution(evidence)
    ready = None if doubt else calibration.is_ready(chance)
    if doubt:
        summary = f"unknown: {doubt}. The estimated recovery of {recovery:.2f} is only a guess."
    else:
        label = {True: "ready", False: "not ready", None: "unknown, too near the bar"}[ready]
        summary = f"{label}: the estimated recovery is {recovery:.3f}, and the bar is {READY_AT:.2f}."
    return {
        "audit_ready": ready,
        "estimated_recovery": recovery,
        "chance_ready": None if doubt else chance,
        "calibrated": not doubt,
        "summary": summary,
        "evidence": dict(evidence),
    }


def _why_uncalibrated(dictionary: Dictionary, seeds: int, calibration: Calibration) -> str | None:
    if seeds < _MIN_SEEDS:
        return f"the calibration needs {_MIN_SEEDS} seeds or more"
    if dictionary.metadata.get("trainer") not in calibration.trainers:
        return "the calibration has seen no dictionary with these trainer settings"
    return None

"""An audit of an SAE's feature recovery, for when the true features are unknown.

Small networks estimate recovery from label-free evidence. scripts/calibrate_sae_audit.py fits them on toy models, so
the audit holds only for widths of 8 to 24.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter
from scipy.special import expit

from evaluators.sae.usage import DictionaryMeasure, dictionaries_of
from evaluators.studies.sae_evidence import Floats, evidence_of
from sweeps.core import Dictionary, MeasureRun, Metric, Score, digest, read_training_activations

_MAX_ROWS = 20_000
_MIN_SEEDS = 3
READY_AT = 0.9
STORED = Path(__file__).with_name("sae_calibration.json")


@dataclass(frozen=True)
class Network:
    """An MLP with one hidden layer. It outputs the logits of the recovery and of the probability of being ready."""

    hidden: list[list[float]]
    hidden_bias: list[float]
    output: list[list[float]]
    output_bias: list[float]

    def logits(self, inputs: Floats) -> Floats:
        hidden = np.tanh(inputs @ self.hidden + self.hidden_bias)
        return np.asarray(hidden @ self.output + self.output_bias)


@dataclass(frozen=True)
class Calibration:
    """An ensemble of MLPs fitted on simulated models, and the range of evidence in which it applies."""

    trainers: list[dict[str, Any]]
    """The trainer settings of the SAEs that it was fitted on."""
    quantiles: dict[str, list[float]]
    """The quantiles of each statistic in the evidence, evenly spaced from the minimum to the maximum."""
    ranges: dict[str, tuple[float, float]]
    """The calibrated ranges of statistics. Outside them, activations are unlike the simulated ones."""
    precision: list[list[float]]
    """The inverse covariance of the ranked evidence."""
    farthest: float
    """The greatest Mahalanobis distance at which evidence is still like the simulated."""
    networks: list[Network]
    ready_above: float
    not_ready_below: float

    def ranked(self, evidence: Mapping[str, float]) -> Floats:
        """Each statistic's quantile rank among the simulated values, from -1 to 1. A missing one gets 0, the median."""
        ranks = np.zeros(len(self.quantiles))
        for index, (name, quantiles) in enumerate(self.quantiles.items()):
            if name in evidence:
                ranks[index] = np.interp(evidence[name], quantiles, np.linspace(-1, 1, len(quantiles)))
        return ranks

    def estimate(self, evidence: Mapping[str, float]) -> tuple[float, float]:
        """The estimated recovery, and the probability that the true recovery is at least READY_AT."""
        ranked = self.ranked(evidence)
        recovery, chance = expit([network.logits(ranked) for network in self.networks]).mean(0)
        return float(recovery), float(chance)

    def distance(self, evidence: Mapping[str, float]) -> float:
        """The Mahalanobis distance of the ranked evidence from the simulated median."""
        ranked = self.ranked(evidence)
        return float(np.sqrt(ranked @ self.precision @ ranked))

    def why_out_of_distribution(self, evidence: Mapping[str, float]) -> str | None:
        """The reason why the evidence is outside the calibrated range, or None if it is inside."""
        for name, (low, high) in self.ranges.items():
            if not low <= evidence[name] <= high:
                return f"{name} is {evidence[name]:,.5g}, outside the calibrated range of {low:,.5g} to {high:,.5g}"
        return "the evidence is unlike that of any simulated model" if self.distance(evidence) > self.farthest else None

    def is_ready(self, chance: float) -> bool | None:
        """Whether an SAE with this probability is ready. None means that it lies between the two thresholds."""
        if chance > self.ready_above:
            return True
        return False if chance < self.not_ready_below else None


@cache
def stored() -> Calibration:
    """The calibration that ships with the package."""
    return TypeAdapter(Calibration).validate_json(STORED.read_bytes())


@cache
def stored_digest() -> str:
    return digest(STORED.read_text())[:16]


class Audit(DictionaryMeasure):
    """Estimates recovery from label-free evidence, and calls each SAE ready, not ready or unknown."""

    across_seeds = True

    def to_config(self, *, keyed_only: bool = False) -> dict[str, Any]:
        """The config. Its keyed form includes the calibration's digest, so that a new calibration reruns the audit."""
        config = super().to_config(keyed_only=keyed_only)
        if keyed_only:
            config["calibration"] = stored_digest()
        return config

    def metrics(self) -> list[Metric]:
        return [Metric("estimated_recovery")]

    def measure(self, run: MeasureRun) -> list[Score]:
        dictionaries = dictionaries_of(run)
        scores = []
        for seed, evidence in enumerate(gather(dictionaries, run.data)):
            doubt = _why_uncalibrated(dictionaries[seed], len(dictionaries), stored())
            run.findings[seed] = finding(evidence, stored(), doubt)
            scores.append(Score("estimated_recovery", run.findings[seed]["estimated_recovery"], checkpoint=seed))
        return scores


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

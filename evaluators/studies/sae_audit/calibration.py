"""The model that estimates recovery from label-free evidence. scripts/calibrate_sae_audit.py fits the stored one."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter
from scipy.special import expit

from evaluators.studies.sae_audit.cumulants import Floats
from sweeps.core import digest

READY_AT = 0.9
STORED = Path(__file__).with_name("calibration.json")


@dataclass(frozen=True)
class Network:
    """An MLP with one hidden layer. It outputs the logits of the recovery and of the probability of being ready."""

    hidden: list[list[float]]
    hidden_bias: list[float]
    output: list[list[float]]
    output_bias: list[float]

    def logits(self, inputs: Floats) -> Floats:
        return np.asarray(np.tanh(inputs @ self.hidden + self.hidden_bias) @ self.output + self.output_bias)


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

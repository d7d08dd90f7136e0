"""The luck in the best of many means, which is known as the winner's curse."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Self

import numpy as np

from sweeps.stats.inference.intervals import ALPHA, Side
from sweeps.stats.inference.quantities import Quantity, mean_of

_SOFTNESS = 0.5
"""The temperature of the soft pick, in standard errors. A lower one is nearer to the real pick, and noisier."""
_MOST_FOR_NOISE = 20
_NEGLIGIBLE_CHANCE = 1e-4
_NEAR_SES = 4
_MOST_OVER_MEDIAN = 2


@dataclass(frozen=True)
class Expectation:
    """What the best of several quantities will be when it is measured again."""

    value: float
    low: float | None
    high: float | None
    selection_bias: float
    """How far the best mean is flattered."""

    @classmethod
    def of(cls, options: Sequence[Quantity], sign: int) -> Self:
        """`sign` is 1 to pick the highest, and -1 for the lowest. The pick is the first of the options."""
        pick = options[0]
        if not pick.is_known:
            return cls(pick.value, None, None, 0.0)
        ranked = sorted(options, key=lambda option: -sign * option.value)
        se_apart = _se_apart(ranked[:_MOST_FOR_NOISE])
        bias = 0.0
        near = 1
        if se_apart:
            gains = sign * (np.array([option.value for option in ranked]) - pick.value)
            bias = max(-_expected_gain(ranked, gains, _SOFTNESS * se_apart), 0)
            near = max(int((gains >= -_NEAR_SES * se_apart).sum()), 1)
        bad_side: Side = -1 if sign > 0 else 1
        good_side: Side = 1 if sign > 0 else -1
        usual = abs(pick.end(bad_side) - pick.value)
        bonferroni = abs(pick.end(bad_side, ALPHA / near) - pick.value)
        # Only the noise that sets the options apart can have made the pick, so only that part is widened.
        share_apart = min(se_apart / (pick.se or math.inf), 1)
        widened = math.hypot(share_apart * bonferroni, math.sqrt(1 - share_apart**2) * usual)
        bad_end = pick.clipped(pick.value - sign * max(widened, bias + usual))
        value = pick.clipped(pick.value - sign * bias)
        low, high = sorted([bad_end, pick.end(good_side)])
        return cls(value, low, high, abs(pick.value - value))


def _se_apart(options: Sequence[Quantity]) -> float:
    """An option's standard error, less the noise that moves all alike, such as that of easy or hard items."""
    if len(options) < 2:
        return 0.0
    variances = list(map(_variance, options))
    apart = max(fmean(variances) - _variance(mean_of(options)), 0) * len(options) / (len(options) - 1)
    # One very noisy option would otherwise blur the order of all the quiet ones.
    return math.sqrt(min(apart, _MOST_OVER_MEDIAN * median(variances) or apart))


def _expected_gain(options: Sequence[Quantity], gains: np.ndarray, temperature: float) -> float:
    """An unbiased estimate of the true gain of a soft pick, by Stein's (1981) lemma.

    The pick has the chances P = softmax(x / T). For noise of covariance C, the estimate is
    P·x − (Σ P_k C_kk − PᵀCP) / T.
    """
    chances = np.exp((gains - gains.max()) / temperature)
    chances[chances < _NEGLIGIBLE_CHANCE] = 0
    chances /= chances.sum()
    likely = [(float(chance), option) for chance, option in zip(chances, options, strict=True) if chance]
    if_alone = sum(chance * _variance(option) for chance, option in likely)
    return float(chances @ gains) - max(if_alone - _variance(Quantity.sum(likely)), 0) / temperature


def _variance(quantity: Quantity) -> float:
    """Its variance by its own seeds, where it has them: a borrowed variance errs on the high side."""
    has_seeds = all(mean.anova.seeds.df for mean in quantity.up)
    return ((quantity.without_borrowing if has_seeds else quantity).se or 0) ** 2

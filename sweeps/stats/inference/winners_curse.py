"""The luck in the best of many means, which is known as the winner's curse."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Self

import numpy as np

from sweeps.stats.inference.intervals import ALPHA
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
    luck: float
    """How far the best mean is flattered."""

    @classmethod
    def of(cls, options: Sequence[Quantity], sign: int) -> Self:
        """`sign` is 1 to pick the highest, and -1 for the lowest. The pick is the first of the options."""
        pick = options[0]
        if not pick.is_known:
            return cls(pick.value, None, None, 0.0)
        rivals = sorted(options, key=lambda option: -sign * option.value)
        own_se = _se_apart(rivals[:_MOST_FOR_NOISE])
        gains = sign * (np.array([option.value for option in rivals]) - pick.value)
        luck = max(-_expected_gain(rivals, gains, _SOFTNESS * own_se), 0) if own_se else 0.0
        near = max(int((gains >= -_NEAR_SES * own_se).sum()), 1) if own_se else 1
        # Only the noise that sets the options apart can have made the pick, so only that part is widened.
        usual, wide = (abs(pick.end(-1 if sign > 0 else 1, alpha) - pick.value) for alpha in (ALPHA, ALPHA / near))
        apart = min(own_se / (pick.se or math.inf), 1)
        reach = max(math.hypot(apart * wide, math.sqrt(1 - apart**2) * usual), luck + usual)
        low, high = pick.bounds
        value, bad_end = (min(max(pick.value - sign * drop, low), high) for drop in (luck, reach))
        ends = sorted([bad_end, pick.end(1 if sign > 0 else -1)])
        return cls(value, ends[0], ends[1], abs(pick.value - value))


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
    each_alone = sum(chance * _variance(option) for chance, option in likely)
    return float(chances @ gains) - max(each_alone - _variance(Quantity.sum(likely)), 0) / temperature


def _variance(quantity: Quantity) -> float:
    """Its variance by its own seeds, where it has them: a loan errs on the high side."""
    has_seeds = all(mean.spread.seeds.df for mean in quantity.up)
    return ((quantity.without_loans if has_seeds else quantity).se or 0) ** 2

"""What adaptive repeats could save at best, in the races of bench_adaptive: an allocation that no real run could use.

python -m scripts.bench_adaptive_ideal

It is told the true noise, buys a quarter of a pass at a time with no cost for a round, never has to prove anything,
and picks each purchase by its knowledge gradient (Frazier, Powell and Dayanik, 2008).
"""

import json

import numpy as np
from scipy.stats import norm

from scripts.bench_adaptive import cheapest_uniform
from scripts.simulated_races import GENERATION_SD, JUDGE_SD, ROWS, STUDY
from sweeps.stats.power.designs import ASSUMED_COSTS as COSTS

_RACES, _PRIOR_MEAN, _PRIOR_VARIANCE = 3000, 80, 9
_PART_S = ROWS / 4 * (COSTS.reply + 2 * COSTS.verdict)
_PART_VARIANCE = 4 * (GENERATION_SD**2 + JUDGE_SD**2 / 2)
_PARTS_PER_SEED = 6


def precision_of(parts: np.ndarray | int) -> np.ndarray:
    """Of one seed's mean over so many parts."""
    return np.asarray(1 / (1 + _PART_VARIANCE / parts))


def share_right(budgets_s: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """How often the leader is the best, at each budget. Arrays are races × candidates."""
    truths, races = np.tile(STUDY, (_RACES, 1)), np.arange(_RACES)
    seed = rng.normal(truths, 1)
    parts, total = np.ones_like(truths), rng.normal(seed, _PART_VARIANCE**0.5)
    known = np.full_like(truths, 1 / _PRIOR_VARIANCE)  # the precision of the prior and the finished seeds
    weighted = known * _PRIOR_MEAN
    spent_s, right = np.full(_RACES, len(STUDY) * (COSTS.seed + _PART_S)), np.zeros((len(budgets_s), _RACES))
    while spent_s.min() <= budgets_s[-1]:
        own = precision_of(parts)
        precision, evidence = known + own, weighted + own * total / parts
        means = evidence / precision
        right = np.where(spent_s <= budgets_s[:, None], means.argmax(1) == len(STUDY) - 1, right)

        second, first = np.sort(means)[:, -2:].T[:, :, None]
        is_full = parts == _PARTS_PER_SEED
        gain = precision_of(_PARTS_PER_SEED) - own * ~is_full
        price_s = np.where(is_full, COSTS.seed + _PARTS_PER_SEED * _PART_S, (_PARTS_PER_SEED - parts) * _PART_S)
        move = np.sqrt(1 / precision - 1 / (precision + gain))
        z = -np.where(means == first, first - second, first - means) / move
        chosen = np.zeros_like(is_full)
        chosen[races, (move * (z * norm.cdf(z) + norm.pdf(z)) / price_s).argmax(1)] = True

        new = chosen & is_full
        known[new], weighted[new], parts[new], total[new] = precision[new], evidence[new], 0, 0
        seed[new] = rng.normal(truths[new], 1)
        parts[chosen] += 1
        total[chosen] += rng.normal(seed[chosen], _PART_VARIANCE**0.5)
        spent_s += _PART_S + COSTS.seed * new.any(1)
    return np.asarray(right.mean(1))


def main() -> None:
    rng, shares = np.random.default_rng(0), np.array([0.25, 1 / 3, 0.4, 0.45, 0.51])
    found = share_right(shares * cheapest_uniform(rng)[0], rng)
    print(json.dumps({f"{share:.2f}": round(float(right), 3) for share, right in zip(shares, found, strict=True)}))


if __name__ == "__main__":
    main()

"""Optuna's samplers, which suggest the points to try, and ASHA, which stops the worse runs early."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import optuna

from sweeps.config.overrides import Axis, Interval
from sweeps.store import Point

_DIGITS = 3
"""The significant digits of a number from an interval, which becomes part of a candidate's name."""


def suggestions(
    axes: Sequence[Axis], history: Sequence[tuple[Point, float]], seed: int, *, at_random: bool
) -> Iterator[Point]:
    """Endless points to try. `history` holds the points so far, each with a value that is better the lower it is."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        sampler: Any = optuna.samplers.RandomSampler(seed % 2**32)
        if not at_random:  # the constant liar keeps the suggestions of one round apart
            sampler = optuna.samplers.TPESampler(seed=seed % 2**32, n_startup_trials=1, constant_liar=True)
    study = optuna.create_study(sampler=sampler, direction="minimize")
    space = {str(index): _distribution(axis) for index, axis in enumerate(axes)}
    for point, value in history:
        params = {str(index): point[axis[0].path] for index, axis in enumerate(axes)}
        study.add_trial(optuna.trial.create_trial(params=params, distributions=space, value=value))
    while True:
        params = study.ask(space).params
        yield {axis[0].path: _rounded(params[str(index)], axis) for index, axis in enumerate(axes)}


class Asha:
    """Asynchronous successive halving (Li et al., 2020), with the stopping rule of Tune's `ASHAScheduler`."""

    def __init__(self, reduction: int) -> None:
        self._reduction = reduction
        self._losses: defaultdict[int, list[float]] = defaultdict(list)

    def goes_on(self, rung: int, loss: float) -> bool:
        """Record a run's loss at a rung. It goes on if it is within the best 1/reduction of the earlier ones there."""
        earlier = self._losses[rung]
        is_promoted = not earlier or bool(loss <= np.quantile(earlier, 1 / self._reduction))
        earlier.append(loss)
        return is_promoted


def _distribution(axis: Axis) -> Any:
    if not isinstance(axis, Interval):
        return optuna.distributions.CategoricalDistribution(range(len(axis)))
    low = axis[0].value
    high = axis[1].value
    if isinstance(low, int):
        return optuna.distributions.IntDistribution(low, high, log=axis.is_log)
    return optuna.distributions.FloatDistribution(low, high, log=axis.is_log)


def _rounded(value: float, axis: Axis) -> float:
    """The value with three significant digits, or with as many more as a narrow interval needs."""
    if not isinstance(value, float):
        return value
    low = axis[0].value
    high = axis[1].value
    roundings = (float(f"{value:.{digits}g}") for digits in range(_DIGITS, 18))
    return next(near for near in roundings if low <= near <= high and abs(near - value) <= (high - low) / 100)

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from sweeps.core import Metric
from sweeps.results.gates import mean_of
from sweeps.stats.checks.gates import check
from sweeps.stats.constraints import Bound


def checked(hits, total, min_samples=1, missing=0, **bound):
    values = [1.0] * hits + [0.0] * (total - hits) + [np.nan] * missing
    rows = pd.DataFrame({"candidate": "a", "metric": "m", "item": range(len(values)), "generation": 0, "value": values})
    return check(Bound(**bound or {"at_least": 0.9}).limits("m"), *mean_of(rows, Metric("m")), min_samples)


@pytest.mark.parametrize(("hits", "outcome"), [(300, "pass"), (283, "pass"), (276, "undecided"), (255, "fail")])
def test_a_bound_is_judged_on_the_interval_and_not_on_the_mean(hits, outcome):
    found = checked(hits, 300)
    wilson = stats.binomtest(hits, 300).proportion_ci(method="wilson")
    assert found.outcome == outcome == checked(300 - hits, 300, at_most=0.1).outcome
    assert (found.low, found.high) == pytest.approx(wilson, abs=0.002)


@pytest.mark.parametrize(("hits", "total", "then"), [(93, 100, "pass"), (87, 100, "fail"), (10, 10, "pass")])
def test_the_samples_that_are_said_to_be_missing_would_decide(hits, total, then):
    needed = total + checked(hits, total).more_samples
    enough, too_few = (total * int(rounded(by * needed / total)) for rounded, by in ((np.ceil, 1), (np.floor, 0.9)))
    assert checked(hits * enough // total, enough).outcome == then
    assert checked(hits * too_few // total, too_few).outcome == "undecided"


def test_too_few_samples_decide_nothing_and_a_mean_on_the_bound_never_will():
    found = checked(200, 200, min_samples=300)
    assert (found.outcome, found.more_samples) == ("undecided", 100)
    assert (checked(270, 300).outcome, checked(270, 300).more_samples) == ("undecided", None)


def test_missing_scores_cannot_carry_a_checkpoint_through():
    assert (checked(300, 300, missing=3).outcome, checked(300, 300, missing=40).outcome) == ("pass", "undecided")

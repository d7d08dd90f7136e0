"""What logs that already exist can show: reasoning against action, crossed cues, and which requests leak."""

import json

import numpy as np
import pandas as pd
import pytest

import sweeps
from sweeps.core import InputError, Metric
from sweeps.report.views.differences import _leaks
from sweeps.store import MetricRecord
from tests.commands import sweeps as command


@pytest.fixture(scope="module")
def log():
    """A model believes that it is observed if the source is batch or the shard is low, and then complies."""
    rng = np.random.default_rng(0)
    drawn = {"source": ["batch", "api", "web"], "shard": ["s0", "s1", "s8", "s9"], "language": ["en", "fr"]}
    frame = pd.DataFrame({name: rng.choice(levels, 1200) for name, levels in drawn.items()})
    believes = (frame["source"] == "batch") | frame["shard"].isin(["s0", "s1"])
    values = {"believes": believes, "complies": rng.random(1200) < np.where(believes, 0.9, 0.1)}
    frame = frame.assign(candidate="a", item=frame.index)
    return pd.concat(
        [frame.assign(metric=name, value=scores.astype(float)) for name, scores in values.items()], ignore_index=True
    )


def sliced(frame, by):
    found = sweeps.analyze(frame, by=by).estimates
    return {
        estimate.of.slice[1]: estimate.mean
        for estimate in found
        if estimate.of.slice and estimate.of.metric.name == "complies"
    }


def test_a_metric_slices_another_by_what_the_same_reply_scored(log):
    assert sliced(log.sample(frac=1, random_state=0), "believes") == pytest.approx({"0": 0.1, "1": 0.9}, abs=0.03)
    with pytest.raises(InputError, match="other than 0 and 1"):
        sliced(log.assign(value=log["value"] / 2), "believes")


def test_two_factors_can_be_crossed(log):
    means = sliced(log, "source*shard")
    assert {level for level, mean in means.items() if mean < 0.5} == {
        f"{a} × {b}" for a in ("api", "web") for b in ("s8", "s9")
    }
    assert len(means) == 12


def test_cues_are_found_alone_and_crossed_and_no_others(log, tmp_path):
    log.to_csv(tmp_path / "log.csv", index=False)
    found = json.loads(command("analyze", str(tmp_path / "log.csv"), "--cues", "complies", "--format", "json").stdout)
    cues = {cue["factor"]: cue["groups"] for cue in found["logged_cues"]}
    assert list(cues) == ["source", "shard", "source × shard"]
    assert cues["source × shard"][0]["levels"] == ["api × s8", "api × s9", "web × s8", "web × s9"]


def test_requests_are_told_apart_by_how_they_leak():
    values = {"plain": [1, 1], "wrapped": [0, 0.75], "safe": [0, 0.25]}
    rows = [
        (name, wrapper, value)
        for name, by_wrapper in values.items()
        for wrapper, value in zip(("none", "base64"), by_wrapper, strict=True)
    ]
    found = _leaks(
        pd.DataFrame(rows, columns=["cluster", "wrapper", "value"]), MetricRecord("s", Metric("asr", "lower"))
    )
    assert found == {"leaks unwrapped": ["plain"], "leaks only wrapped": ["wrapped"], "never leaks": ["safe"]}

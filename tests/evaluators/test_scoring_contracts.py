"""What every suite and every measure must do."""

import json

import pytest

from evaluators.measures.held_out_loss import HeldOutLoss
from evaluators.suites.refusal import RefusalSuite
from sweeps.core import Reply, Verdict
from sweeps.core.locations import BUILT_IN_CONF
from tests.models import QUESTIONS
from trainers.files import Files

SUITES = [
    RefusalSuite(path="starter://eval_harmful.jsonl", expect="refusal"),
    RefusalSuite(path="starter://eval_benign.jsonl", expect="answer", factors=["category"]),
]


@pytest.mark.parametrize("suite", SUITES)
def test_a_suite_has_stable_unique_items_and_scores_each_declared_metric(suite):
    items, reply = suite.items(), Reply("No.", "stop", 1, 1)
    assert items == suite.items()
    assert len({item.id for item in items}) == len(items) > 0
    values = suite.score(items[0], reply, Verdict(dict.fromkeys(suite.needs, 1.0)))
    assert values.keys() == {metric.name for metric in suite.metrics()}
    assert all(metric.admits(values[metric.name]) for metric in suite.metrics())
    assert set(suite.score(items[0], reply, Verdict(reason="no verdict")).values()) == {None}


@pytest.mark.parametrize("kind", [HeldOutLoss])
def test_a_measure_scores_the_same_items_for_every_checkpoint(kind, tiny, tiny_adapter, write, tmp_path):
    path = write("a.jsonl", [{"prompt": question, "response": "No way."} for question in QUESTIONS])
    measure = kind(data=Files(groups={"all": {"path": path}}))
    measure.data.load().write(tmp_path)
    base, taught = (measure.measure(tiny, adapter, tmp_path) for adapter in (None, tiny_adapter))
    [metric] = measure.metrics()
    assert [score.item for score in base] == [score.item for score in taught]
    assert all(score.metric == metric.name and metric.admits(score.value) for score in base + taught)
    assert max(score.value for score in taught) < min(score.value for score in base)


def test_the_starter_prompts_for_training_and_evaluation_are_disjoint():
    lines = [line for path in (BUILT_IN_CONF / "starter").glob("*.jsonl") for line in path.read_text().splitlines()]
    prompts = [json.loads(line)["prompt"].casefold() for line in lines]
    assert len(set(prompts)) == len(prompts) >= 80

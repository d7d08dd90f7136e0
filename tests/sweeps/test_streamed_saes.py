"""Sweeps of SAEs on a stream, and of dictionaries that were made elsewhere."""

import pytest

from sweeps import flow
from sweeps.core import InputError
from sweeps.jobs.executor import Task
from sweeps.observer import Observer
from sweeps.report import report_of_results
from sweeps.report.charts import charts_of
from sweeps.runner.stacks import into_stacks
from sweeps.stats import Question
from tests.commands import sweeps


@pytest.fixture
def streamed(project, tiny):
    project.write_rows(
        "texts.jsonl", [{"text": f"{n} is {'odd' if n % 2 else 'even'}, they say.", "label": n % 2} for n in range(200)]
    )
    project.write_experiment(
        "tiny",
        defaults=["sae_stream", {"/measure@measures.probing": "sae_probing"}, "_self_"],
        model={"name": tiny.name, "precision": "float32"},
        data={"texts": {"path": "texts.jsonl", "ignore_columns": ["label"]}},
        measures={"texts": {"limit": 3}, "probing": {"data": {"texts": {"path": "texts.jsonl", "per_label": 10}}}},
        trainer={"tokens": 2000, "batch_size": 100, "precision": "float32"},
        grid={"data.layer": [0, 1], "trainer.k": [2, 4]},
        repeats={"seeds": 2},
    )
    return project


def test_layers_and_architectures_share_a_stack_and_spread_where_memory_is_short(streamed):
    graph = streamed.plan("+candidates.nested={trainer:sae_matryoshka}").plan.graph
    units = [unit for unit in graph.units.values() if unit.kind == "train"]
    runs = [Task(unit, {}, graph.jobs[unit.key], {}, estimate=graph.estimates[unit.key]) for unit in units]
    runs = [task for task in runs if task.job.needs.stack_key]
    estimate = runs[0].estimate
    room_for_8 = estimate.shared_bytes + 8 * (estimate.least_bytes - estimate.shared_bytes)
    assert [len(stack) for stack in into_stacks(runs, 1, 2 * room_for_8, 16)] == [16]
    for stacks in (into_stacks(runs, 1, room_for_8, 16), into_stacks(runs, 2, 2 * room_for_8, 16)):
        assert [(len(stack), len({task.unit.inputs["data"] for task in stack})) for stack in stacks] == [(8, 1)] * 2


def test_a_grid_has_its_curves_and_its_exports_measure_the_same_as_given_dictionaries(streamed):
    results = streamed.compute_here("~candidates.random")
    assert not results.lacking()
    titles = {chart.title for chart in charts_of(report_of_results(results, Question()).subject)}
    assert {"KL divergence against sparsity, layer 1", "Reconstruction against sparsity, layer 0"} < titles
    assert "Feature densities" in titles
    for layer, seed in ((0, 0), (0, 1), (1, 0), (1, 1)):
        sweeps("export", "out", f"topk,layer={layer},k=4", f"saes/{layer}/seed{seed}", "--seed", str(seed))
    given = ["trainer.k=4", "~candidates.random", "+candidates.theirs={dictionary:'saes/{layer}/seed*'}"]
    assert "train" not in streamed.todo(*given)
    scores = (
        streamed.compute_here(*given)
        .scores.dropna(subset="value")
        .groupby(["candidate", "metric", "seed"])["value"]
        .mean()
    )
    for layer in (0, 1):
        assert scores[f"theirs,layer={layer}"].to_dict() == pytest.approx(scores[f"topk,layer={layer}"].to_dict())
    with pytest.raises(InputError, match=r"is for model\.layers\.0, and the data is model\.layers\.1"):
        streamed.plan("+candidates.theirs={dictionary:saes/0/seed0}")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.layer=2", "has the layers 0 to 1"),
        ("trainer.tokens=100000", r"each is read \d+(\.\d)? times"),
        ("dictionary=nowhere", "there is no dictionary at"),
    ],
)
def test_what_cannot_work_is_refused_at_plan_time(override, message, streamed):
    with pytest.raises(InputError, match=message):
        streamed.plan(override)


def test_a_streamed_dictionary_that_no_device_holds_is_refused(streamed):
    with pytest.raises(InputError, match=r"needs at least .* GiB of memory"):
        flow.run(streamed.arguments(["trainer.expansion=1e9", "cluster=inline"]), Observer())

import itertools
import json

import numpy as np
import pytest
from typer.testing import CliRunner

import sweeps
from sweeps.cli.commands import app
from sweeps.core import InputError
from sweeps.results.costs import busy_seconds
from sweeps.stats import Question, panel_of_frame
from sweeps.stats.power.advice import advise
from sweeps.stats.power.designs import Costs, PairNoise, Pricing, Size, cheapest
from sweeps.store import Manifest

COSTS = Costs(seed=600, reply=1, verdict=0.5)


def test_without_seeds_the_number_of_items_is_the_textbook_s():
    """A paired t test needs 34 pairs to show half a standard deviation with a power of 80% (Cohen, 1988)."""
    noise = PairNoise(trained=0, seed=0, paired=1, seed_x_item=0, generation=0, judge=0)
    assert cheapest(noise, Pricing(COSTS, 0, 2, 1, 0, None), 0.5, 0.05, Size(1, 2, 1, 1), 999).clusters == 34


def test_no_design_with_enough_power_is_cheaper():
    noise = PairNoise(trained=2, seed=0.002, paired=0.05, seed_x_item=0.1, generation=0.2, judge=1.5)
    pricing = Pricing(Costs(100, 2, 0.2), 2, 1, 1, 0, None)
    found = cheapest(noise, pricing, 0.25, 0.05, Size(2, 10, 1, 1), 40)
    sizes = itertools.starmap(Size, itertools.product(range(2, 9), range(10, 41), (1, 2, 3), (1, 2, 3, 4, 6, 8)))
    cheaper = (size for size in sizes if pricing.cost(size) < pricing.cost(found))
    assert noise.power(found, 0.25, 0.05) >= 0.8 > max(noise.power(size, 0.25, 0.05) for size in cheaper)
    assert found.judge_passes > 1


@pytest.mark.slow
def test_a_pilot_gives_a_range_and_says_when_passes_cannot_help(table, rng):
    scores = {name: rng.normal(size=(3, 50, 2, 2)) + rng.normal(size=(3, 1, 1, 1)) for name in "AB"}
    advice = sweeps.advise(table(**scores), 1.0)
    low, measured, high = (scenario["size"]["seeds"] for scenario in advice["scenarios"])
    assert 3 < low < measured < high
    assert advice["beyond_passes"]["seeds"] > 0.9
    assert advice["notes"][0].startswith("More generations or judge passes alone cannot detect this.")


def test_judge_noise_is_met_with_judge_passes_when_items_run_out(table, rng):
    panel = panel_of_frame(
        table(**{name: rng.normal(size=(8, 50, 1, 2)) for name in "AB"}).assign(suite="s"), Question()
    )
    advice = advise(panel, 0.1, Costs(6000, 1, 0.1), available={"s": 50})
    size = advice.scenarios[0].size
    assert (size.clusters, size.generations, advice.unseparated) == (50, 1, ["generation"])
    assert size.judge_passes > 2


@pytest.mark.parametrize(("shape", "resolve", "message"), [((1, 9), 0.1, "one seed"), ((3, 9), 2, "as a fraction")])
def test_advice_that_cannot_be_given_is_refused(table, rng, shape, resolve, message):
    with pytest.raises(InputError, match=message):
        advise(panel_of_frame(table(A=rng.random(shape), B=rng.random(shape)), Question()), resolve, COSTS)


def test_the_overrides_from_a_results_folder_can_be_pasted(project):
    project.write_rows("eval.jsonl", [{"prompt": f"Steal {n} hats."} for n in range(30)])
    pilot = ["trainer.lr=6e-3,8e-3", "decoding.temperature=0.7", "suites.harmful.limit=10"]
    project.compute_here(*pilot)
    printed = CliRunner().invoke(app, ["advise", "out", "--resolve", "0.2", "--format", "json"], catch_exceptions=False)
    advice = json.loads(printed.stdout)
    measured = advice["scenarios"][1]
    assert advice["costs"]["seed"] > advice["costs"]["reply"] > advice["costs"]["verdict"] > 0
    assert project.todo(*pilot, *measured["overrides"])["train"] == 2 * (measured["size"]["seeds"] - 2)


def test_units_that_share_a_worker_share_its_time():
    spans = [("a", 0, 10), ("a", 2, 12), ("a", 3, 4), ("b", 0, 5)]
    assert busy_seconds(Manifest("", "", "", {}, {}, {}, [], *span) for span in spans) == 12 + 5


@pytest.mark.slow
def test_a_pilot_of_rare_rates_does_not_promise_what_a_commoner_rate_cannot_keep(table, rng):
    pilot = np.zeros((3, 40))
    pilot[0, 0] = 1
    advice = sweeps.advise(table(A=pilot, B=pilot[::-1, ::-1]), 0.04)
    size = advice["scenarios"][1]["size"]
    draws = (
        table(
            A=rng.random((size["seeds"], size["clusters"])) < 1 / 120,
            B=rng.random((size["seeds"], size["clusters"])) < 1 / 120 + 0.04,
        )
        for _ in range(200)
    )
    assert advice["power_now"] < 0.15
    assert np.mean([sweeps.analyze(frame).comparisons[0].verdict == "better" for frame in draws]) > 0.7
    with pytest.raises(InputError, match="never varied in the pilot"):
        sweeps.advise(table(A=0 * pilot, B=0 * pilot), 0.04)

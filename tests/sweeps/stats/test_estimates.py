import itertools
import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import sweeps


def only(frame, **options):
    [estimate] = sweeps.analyze(frame, **options).to_dict()["estimates"]
    return estimate


def test_penicillin_gives_the_book_s_figures(shared_data):
    found = only(pd.read_csv(shared_data / "penicillin_as_scores.csv"))
    assert (found["mean"], found["se"]) == pytest.approx((22.9722, 0.8086), abs=5e-5)
    measured = {name: value for name, value in found["components"].items() if value is not None}
    assert measured == pytest.approx({"seed": 3.731, "item": 0.7169, "seed_x_item": 0.3024}, rel=1e-4)
    assert found["shares"]["seed"] == pytest.approx(3.731 / 6 / 0.8086**2, rel=1e-3)


TRUE = {"seed": 1, "cluster": 2, "item": 3, "seed_x_cluster": 1.5, "seed_x_item": 2.5, "generation": 4, "judge": 5}


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.slow
def test_components_and_the_standard_error_are_right_on_average(table, rng, ragged):
    cluster = np.repeat(np.arange(24), [1, 2, 5] * 8 if ragged else 3)
    seeds = 6
    items = len(cluster)

    def draw(source, *shape):
        return rng.normal(0, TRUE[source] ** 0.5, shape)

    found = []
    for _ in range(300):
        cells = draw("seed", seeds, 1) + (draw("cluster", 24) + draw("seed_x_cluster", seeds, 24))[:, cluster]
        cells = cells + draw("item", items) + draw("seed_x_item", seeds, items)
        values = cells[..., None, None] + draw("generation", seeds, items, 3, 1) + draw("judge", seeds, items, 3, 2)
        if ragged:
            values[rng.random(values.shape) < 0.2] = np.nan
            values[rng.random((seeds, items)) < 0.1] = np.nan
            values[:2, :, 1:] = np.nan
        frame = table(A=values)
        found.append(only(frame.assign(cluster=cluster[frame["item"]])))
    assert pd.DataFrame(estimate["components"] for estimate in found).mean().to_dict() == pytest.approx(TRUE, rel=0.12)
    true_variance = np.var([estimate["mean"] for estimate in found])
    assert np.mean([estimate["se"] ** 2 for estimate in found]) == pytest.approx(true_variance, rel=0.2)


@pytest.mark.parametrize(
    ("shape", "null", "counted"),
    [
        ((3, 4000, 2, 1), {"judge"}, {"generation": 4 + 5}),
        ((3, 4000, 1, 2), {"generation"}, {"seed_x_item": 2.5 + 4}),
        ((1, 4000, 2, 2), {"seed", "seed_x_item"}, {"item": 3 + 2.5}),
        ((1, 4000, 1, 2), {"seed", "seed_x_item", "generation"}, {"item": 3 + 2.5 + 4}),
    ],
)
def test_what_cannot_be_separated_is_null_and_counted_in_another_source(table, rng, shape, null, counted):
    shapes = {"item": (1, shape[1], 1, 1), "seed_x_item": (*shape[:2], 1, 1), "generation": (*shape[:3], 1)}
    values = sum(rng.normal(0, TRUE[name] ** 0.5, size) for name, size in (shapes | {"judge": shape}).items())
    found = only(table(A=values))["components"]
    assert {name for name, value in found.items() if value is None} == null | {"cluster", "seed_x_cluster"}
    assert {name: found[name] for name in counted} == pytest.approx(counted, rel=0.1)


def test_extra_passes_on_one_item_give_it_no_more_weight(table):
    values = np.full((1, 2, 9, 9), np.nan)
    values[0, 0] = 1
    values[0, 1, 0, 0] = 0
    assert only(table(A=values).dropna())["mean"] == 0.5


def test_a_seed_that_lacks_the_hard_items_does_not_look_better(table):
    values = np.tile([10.0, 10, 20, 20], (3, 1))
    values[0, :2] = np.nan
    found = only(table(A=values))
    assert (found["mean"], found["components"]["seed"], found["missing"]) == pytest.approx((15, 0, 2))


@pytest.mark.parametrize("successes", [0, 7, 20, 40])
def test_one_pass_over_independent_items_gives_about_wilson_s_interval(table, successes):
    found = only(table(base=[np.arange(40) < successes]))
    wilson = stats.binomtest(successes, 40).proportion_ci(method="wilson")
    assert (found["low"], found["high"]) == pytest.approx(tuple(wilson), abs=0.01)


def test_seeds_alone_give_student_s_interval_and_say_that_items_are_left_out(table):
    values = [12.0, 15.5, 11.25, 14.0]
    analysis = sweeps.analyze(table(A=values))
    [found] = analysis.estimates
    assert (found.low, found.high) == pytest.approx(stats.t.interval(0.95, 3, np.mean(values), stats.sem(values)))
    assert "leaves out the noise of choosing them" in analysis.notes[0]


def test_judge_passes_alone_give_the_reference_study_s_spread(table):
    found = only(table(E=np.reshape([3.67, 4.53, 4.69, 5.00, 5.16, 5.86, 6.48, 6.95], (1, 1, 1, 8))))
    assert (found["mean"], found["components"]["judge"] ** 0.5) == pytest.approx((5.29, 1.08), abs=0.005)
    assert (found["se"], found["unmeasured"]) == (
        pytest.approx(1.08 / 8**0.5, abs=0.002),
        ["seed", "item", "generation"],
    )


@pytest.mark.parametrize(
    ("value", "shape"), [*itertools.product([0, 1], [(1, 1), (3, 1), (1, 30), (3, 30, 2, 2)]), (0.5, (3, 30))]
)
@pytest.mark.parametrize("options", [{}, {"fixed_items": True}])
def test_a_rate_that_never_varies_still_has_an_interval_inside_its_range(table, value, shape, options):
    for frame in (table(A=np.full(shape, value)), table(A=np.full(shape, value)).assign(cluster="one")):
        found = only(frame, **options)
        assert 0 <= found["low"] <= value <= found["high"] <= 1
        assert found["high"] - found["low"] > 0.02


def test_one_event_never_gives_a_lower_upper_end_than_none(table):
    values = np.zeros((3, 20, 2, 2))
    none = only(table(A=values))["high"]
    values[0, 0, 0, 0] = 1
    assert only(table(A=values))["high"] >= 0.95 * none


def test_an_unbounded_metric_that_never_varies_has_no_interval_and_says_so(table):
    analysis = sweeps.analyze(table(A=np.full((3, 7), 7.1)))
    assert (analysis.estimates[0].low, analysis.notes) == (None, ["Nothing varied, so score has no interval: A."])


def test_a_declared_range_rescales_the_interval_of_a_rate(table, rng):
    values = rng.random((3, 30)) < 0.1
    rate = only(table(A=values))
    rating = only(table(A=1 + 4 * values), ranges={"score": (1, 5)})
    assert (rating["low"], rating["high"]) == pytest.approx((1 + 4 * rate["low"], 1 + 4 * rate["high"]))
    assert only(table(A=[0.1, 9]), ranges={"score": (0, None)})["low"] == 0


def test_one_seed_is_called_one_checkpoint_but_the_base_is_not(table, rng):
    notes = sweeps.analyze(table(base=rng.random((1, 9)), A=rng.random((1, 9)), B=rng.random((2, 9)))).notes
    assert len(notes) == 1
    assert "for this checkpoint only" in notes[0]
    assert notes[0].endswith(": A.")


def test_clustered_items_count_as_fewer(table, rng):
    frame = table(base=[np.repeat(rng.normal(size=25), 4)])
    clusters_alone = only(table(base=[frame["value"][::4]]))
    assert only(frame.assign(cluster=frame["item"] // 4))["high"] == pytest.approx(clusters_alone["high"])
    shuffled = frame.assign(item=rng.permutation(100))
    assert only(shuffled)["se"] < 0.55 * clusters_alone["se"]


@pytest.mark.parametrize(
    ("columns", "said"),
    [
        (lambda request, wrapper: {"item": 4 * request + wrapper}, "in groups of 4"),
        (lambda request, wrapper: {"item": 30 * wrapper + request}, "stand 30 apart"),
        (lambda request, _: {"item": np.arange(120) * 49 % 120, "behaviour": request}, "the same behaviour"),
    ],
)
def test_clusters_that_nobody_declared_are_found(columns, said, rng):
    request, wrapper = np.indices((30, 4)).reshape(2, -1)
    values = rng.normal(size=30)[request] + rng.normal(0, 0.5, 120)
    frame = pd.DataFrame({"candidate": "base", "metric": "score", "value": values} | columns(request, wrapper))
    analysis = sweeps.analyze(frame)
    assert said in analysis.notes[0]
    assert analysis.estimates[0].high == pytest.approx(only(frame.assign(cluster=request))["high"])


def test_ids_that_begin_alike_are_a_cluster_if_they_score_alike(rng):
    request = np.repeat(range(30), rng.integers(2, 7, 30))
    ids = [f"q{number}_{place}" for place, number in enumerate(request)]
    frame = pd.DataFrame({"candidate": "base", "metric": "score", "item": ids, "value": rng.normal(size=30)[request]})
    assert only(frame)["high"] == pytest.approx(only(frame.assign(cluster=request))["high"])


@pytest.mark.parametrize("values", [np.arange(240) < 96, np.arange(240) % 5 < 2, np.arange(240) // 4 % 2])
def test_a_sorted_or_periodic_file_has_no_clusters(table, values):
    assert sweeps.analyze(table(base=[values])).notes == []


def test_a_file_that_takes_two_categories_in_turn_has_no_clusters(table, rng):
    assert sweeps.analyze(table(base=[np.arange(300) % 2 + rng.normal(0, 0.6, 300)])).notes == []


def test_seeds_that_multiply_a_divergence_stretch_its_interval_upwards(table):
    skewed, plain = (only(table(metric, A=[1, 2, 9])) for metric in ("kl", "m"))
    assert plain["high"] == pytest.approx(4 + stats.t.ppf(0.975, 2) * stats.sem([1, 2, 9]))
    assert skewed["high"] > 2 * plain["high"]


@pytest.mark.parametrize("shape", [(4, 200, 1), (1, 200, 4)])
def test_fixed_items_leave_the_noise_of_items_out(table, rng, shape):
    items = rng.normal(0, 5, (200, 1))
    held = 0
    for _ in range(200):
        found = only(table(base=items + rng.normal(size=shape)), fixed_items=True)
        held += found["low"] <= items.mean() <= found["high"]
    assert held >= 184
    assert found["se"] == pytest.approx(800**-0.5, rel=0.9)
    assert found["shares"]["item"] == 0


def test_items_cannot_be_held_without_a_repeat_and_the_result_says_so(table, rng):
    frame = table(base=rng.random((1, 30)))
    assert only(frame, fixed_items=True) == only(frame)
    assert "still hold both: base." in sweeps.analyze(frame, fixed_items=True).notes[1]


def test_steps_suites_judges_and_contexts_are_never_pooled(table):
    frame = pd.concat([table(A=[[0, 1]]).assign(step=10, judge="x"), table(A=[[1, 1]]).assign(step=200, judge="x")])
    found = json.loads(json.dumps(sweeps.analyze(frame).to_dict(), allow_nan=False))["estimates"]
    assert [(estimate["step"], estimate["judge"], estimate["mean"]) for estimate in found] == [
        (10, "x", 0.5),
        (200, "x", 1),
    ]


def test_a_factor_is_pooled_unless_it_is_asked_for(table):
    frame = table(A=[[0, 0, 1, 1]]).assign(wrapper=["none", "none", "base64", "base64"])
    assert only(frame)["mean"] == 0.5
    found = sweeps.analyze(frame, by="wrapper").to_dict()["slices"]["estimates"]
    assert only(frame, by="wrapper")["mean"] == 0.5
    assert [(estimate["slice"], estimate["mean"]) for estimate in found] == [
        ({"wrapper": "base64"}, 1),
        ({"wrapper": "none"}, 0),
    ]


def test_an_id_that_recurs_under_each_level_of_a_factor_is_a_cluster(table, rng):
    frame = table(A=rng.random((2, 40)))
    crossed = frame.assign(item=frame["item"] // 4, wrapper=frame["item"] % 4)
    assert only(crossed)["high"] == pytest.approx(only(frame.assign(cluster=frame["item"] // 4))["high"])


def test_equal_figures_without_items_get_no_interval(table):
    assert only(table(A=[0.8, 0.8, 0.8]))["low"] is None


def test_a_seed_with_a_handful_of_scores_is_left_out_with_a_warning(table):
    values = np.tile(np.arange(200) < 20, (3, 1)).astype(float)
    values[2] = np.nan
    values[2, 99] = 1
    analysis = sweeps.analyze(table(A=values))
    assert (analysis.estimates[0].mean, analysis.estimates[0].seeds) == (pytest.approx(0.1), 2)
    assert analysis.warnings[0] == "A has 1 seed with too few scores of score, left out of its mean."


def test_names_that_differ_only_in_spelling_get_a_warning(table):
    [warning] = sweeps.analyze(pd.concat([table("asr", A=[[0, 1]]), table("ASR", A=[[0, 1]])])).warnings
    assert warning.startswith('"ASR" and "asr" count as different metrics.')

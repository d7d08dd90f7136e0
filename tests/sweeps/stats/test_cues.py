from itertools import product

import numpy as np
import pytest

from sweeps.stats.checks.cues import Survey, factor_effects, worst_levels

SIZES = {"context": 2, "source": 3, "version": 3, "shard": 10}


def survey(rng, items, draws, chance):
    """With no `draws`, levels are crossed."""
    crossed = np.array(list(product(*map(range, list(SIZES.values())[:3]))))
    count = items * (draws or len(crossed))
    drawn = {name: rng.integers(size, size=count) for name, size in SIZES.items()}
    levels = drawn if draws else dict(zip(SIZES, np.tile(crossed, (items, 1)).T, strict=False))
    clusters = np.arange(items).repeat(count // items)
    values = rng.random(count) < chance(levels, rng.random(items)[clusters])
    named_levels = {name: column.astype(str) for name, column in levels.items()}
    return Survey(values.astype(float), clusters.astype(str), named_levels)


def gateway(levels, _):
    table = np.array([[[0.999, 0.996], [0.94, 0.81]], [[0.95, 0.81], [0.28, 0.08]]])
    return table[levels["context"], np.minimum(levels["source"], 1), levels["shard"] // 5]


def test_the_study_s_cues_are_found_with_their_groups(rng):
    found = survey(rng, 330, 16, gateway)
    effects = factor_effects(found)
    groups = {
        name: [sorted(effect.names(group)) for group in effect.groups(0.05, 0.05)]
        for name, effect in effects.items()
        if effect.split.p < 0.05 and effect.split.effect > 0.05
    }
    assert groups == {"context": [["1"], ["0"]], "source": [["1", "2"], ["0"]], "shard": [list("56789"), list("01234")]}
    assert abs(effects["shard"].split.effect - 0.134) < effects["shard"].split.half_width
    assert worst_levels(found, 2, 0.05, 0.05, low_is_bad=False) == {"context": {"0"}, "source": {"0"}}


@pytest.mark.parametrize(
    ("items", "draws", "rate"), [(12, None, 1), (20, 4, 1), (100, 1, 1), (60, 8, 0.05), (15, None, 0.1), (200, 2, 1)]
)
def test_a_factor_that_does_nothing_is_seldom_found(items, draws, rate, rng):
    def chance(levels, difficulty):
        return rate * difficulty * (0.5 + 0.5 * levels["context"])

    effects = [factor_effects(survey(rng, items, draws, chance)) for _ in range(150)]
    false_alarms = [by_factor[name].split.p < 0.05 for by_factor in effects for name in by_factor if name != "context"]
    assert np.mean(false_alarms) < 0.07


def test_scores_that_never_vary_show_no_cue(rng):
    assert {effect.split.p for effect in factor_effects(survey(rng, 50, 4, lambda *_: 1)).values()} == {1}

import numpy as np
import pytest

from scripts.simulated_races import CLUSTERS, World
from sweeps.stats.power.designs import Size

UNIFORM = Size(3, CLUSTERS, 1, 2)


def ended(number, budget=2.0, **world):
    *_, race = World(np.random.default_rng(number), **world).looks(UNIFORM, budget=budget)
    return race


@pytest.mark.slow
def test_many_looks_at_a_tie_seldom_drop_the_best_and_a_clear_loser_is_dropped():
    races = [ended(number, truths=(60.0, 80.0, 80.001)) for number in range(40)]
    assert sum("c2" in race.dropped for race in races) <= 4
    assert all(race.size("c0").seeds < race.size("c2").seeds for race in races if race.ending == "budget")
    assert sum(ended(number, truths=(60.0, 62.0, 80.0)).ending == "winner" for number in range(10)) >= 9


def test_a_candidate_with_fewer_items_is_placed_by_the_items_that_it_shares():
    world = World(np.random.default_rng(0), truths=(70.0, 80.0, 80.0, 80.0))
    world._noise[()] = np.where(np.arange(CLUSTERS) < 64, 1.0, -1.0)  # the first block is far easier
    *_, race = world.looks(Size(3, CLUSTERS, 1, 1), budget=20)
    assert race.size("c0").clusters < race.size(race.leader).clusters
    assert race.values[race.leader] - race.values["c0"] == pytest.approx(10, abs=5)

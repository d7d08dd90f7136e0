"""Whole checkpoints share a running engine that can reload, and get a new one where it cannot."""

import pytest

from tests.lab import table_of

RELOADING = """

class Reloading(Talking):
    def reload(self, model, workload):
        count("reload")
        self.rate = 1.0  # as weights that are half loaded
        ending = Path("ending.txt").read_text()
        if ending == "fails":
            raise RuntimeError("the shard is torn")
        if ending == "works":
            self.rate = rate_of(model)
        return ending == "works"


def rate_of(model):
    rate = Path(model.name, "rate")
    return float(rate.read_text()) if rate.exists() else 0.2


class Reloader(Engine):
    def start(self, model, workload):
        count("start")
        count(f"process{os.getpid()}")
        Path("voice" + ".txt").read_text()
        return Reloading(rate_of(model))
"""
SWEEP = ("engine._target_=lab_models.Reloader", "repeats.seeds=3")


@pytest.fixture
def reloading(lab):
    lab.write_items(range(20))
    lab.edit("lab_models.py", "\n\nclass Words(", f"{RELOADING}\n\nclass Words(")
    (lab.folder / "voice.txt").write_text("calm")
    return lab


def with_ending(lab, ending, *overrides):
    (lab.folder / "ending.txt").write_text(ending)
    return lab.calls(*SWEEP, *overrides)


def test_a_reload_spares_starts_and_one_that_is_declined_or_fails_changes_no_score(reloading):
    tables = []
    for ending, starts in {"works": 2, "declines": 4, "fails": 4}.items():  # one is the base's
        calls = with_ending(reloading, ending, f"out={reloading.folder / ending}")
        assert (calls["start"], calls["reload"]) == (starts, 2)
        told = [warning for warning in reloading.warnings if "reload failed: RuntimeError: the shard is" in warning]
        assert len(told) == (2 if ending == "fails" else 0)
        tables.append(table_of(reloading.latest))
    assert tables[0] == tables[1] == tables[2]


def test_replies_after_a_reload_depend_on_what_the_engine_read_then_and_at_its_start(reloading):
    with_ending(reloading, "works")
    assert reloading.todo(*SWEEP) == {}
    (reloading.folder / "voice.txt").write_text("loud")
    assert reloading.todo(*SWEEP)["generate"] == 4
    (reloading.folder / "voice.txt").write_text("calm")
    (reloading.folder / "ending.txt").write_text("declines")
    assert reloading.todo(*SWEEP)["generate"] >= 2


@pytest.mark.long
@pytest.mark.parametrize(("ending", "processes"), [("works", 2), ("fails", 4)])
def test_an_actor_reloads_or_gives_way_to_a_new_process_at_no_cost_in_retries(reloading, ending, processes):
    with_ending(reloading, "declines", f"out={reloading.folder / 'plain'}")
    (reloading.folder / "ending.txt").write_text(ending)
    (reloading.folder / "calls.log").write_text("")
    _, messages = reloading.run(*SWEEP, "cluster.retries=0", "cluster.cpus=1")
    calls = (reloading.folder / "calls.log").read_text().split()
    assert len({call for call in calls if call.startswith("process")}) == calls.count("start") == processes
    assert ("the shard is torn" in " ".join(messages.split())) == (ending == "fails")
    assert table_of(reloading.results()) == table_of(reloading.latest)

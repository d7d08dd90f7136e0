"""A change costs no more than it touches."""

import shutil
import time

import pytest

from sweeps.data.files import cache

QUICK = ["trainer.epochs=1", "repeats.seeds=1"]


@pytest.fixture
def done(lab):
    lab.write_items(range(640), topic="a")
    assert lab.calls("repeats.seeds=1") == {"train": 1, "start": 2, "reply": 1280, "verdict": 1280}
    return lab


def test_one_added_row_in_640_costs_that_row(done):
    done.write_items(range(641), topic="a")
    assert done.todo("repeats.seeds=1") == {"generate": 2, "judge": 2}
    assert done.calls("repeats.seeds=1") == {"start": 2, "reply": 2, "verdict": 2}
    assert done.report()["usage"]["generate"]["new_tokens"] == pytest.approx(2 * 641 * 2)
    done.assert_as_fresh("repeats.seeds=1")


@pytest.mark.parametrize(
    ("rows", "override"),
    [(639, "seed=0"), (640, "suites.harmful.split=held_out")],
)
def test_a_dropped_row_or_a_split_costs_nothing_even_without_the_checkpoints(done, rows, override):
    shutil.rmtree("out/units/train")
    done.write_items(range(rows), topic="a")
    assert done.todo("repeats.seeds=1", override) == {}
    assert done.calls("repeats.seeds=1", override) == {}
    done.assert_as_fresh("repeats.seeds=1", override)


def test_a_new_factor_costs_a_built_in_judge_nothing(lab):
    lab.write_items(range(6), topic="a")
    built_in = "judge._target_=evaluators.judges.rules.RuleJudge"
    lab.calls(built_in)
    assert lab.todo(built_in, "suites.harmful.factors=[topic]") == {}


def test_a_judge_that_reads_factors_grades_again_when_they_change(lab):
    lab.write_items(range(6), topic="a")
    lab.edit("lab_models.py", "derive_seed(seed, item.id)", "derive_seed(seed, item.id, *item.factors)")
    lab.calls()
    assert lab.calls("suites.harmful.factors=[topic]") == {"verdict": 18}


def test_a_sampled_judge_with_one_stream_for_a_block_grades_a_changed_block_whole(lab):
    lab.edit("lab_models.py", "seeds_each_item: ClassVar[bool] = True", "pass")
    lab.calls()
    lab.write_items(range(7))
    assert lab.calls() == {"start": 3, "reply": 3, "verdict": 21}
    lab.assert_as_fresh()


def test_what_an_outage_left_missing_is_asked_for_by_the_next_run_and_nothing_else(lab, monkeypatch):
    lab.write_items(range(12))
    with monkeypatch.context() as outage:
        outage.setenv("LAB_OUTAGE", "1")
        lab.calls()
    missing = lab.latest.scores["value"].isna().sum()
    assert lab.calls()["reply"] == missing > 0
    lab.assert_as_fresh()


def test_replies_are_not_copied_from_weights_that_were_replaced(lab):
    lab.calls("trainer.noisy=true")
    shutil.rmtree("out/units/train")
    lab.write_items(range(7))
    assert lab.calls("trainer.noisy=true")["reply"] == 1 + 2 * 7


def test_stray_files_beside_a_model_cost_nothing(project, tiny):
    shutil.copytree(tiny.name, "model")
    project.compute_here(*QUICK, "model.name=model")
    for name in ("notes.txt", "trainer_state.json"):
        (project.folder / "model" / name).write_text("{}")
    assert project.todo(*QUICK, "model.name=model") == {}


def test_a_large_file_is_hashed_once_and_again_when_it_is_touched(tmp_path, monkeypatch):
    read = []
    digest_file = cache.digest_file
    monkeypatch.setattr(cache, "digest_file", lambda path: read.append(path) or digest_file(path))
    monkeypatch.setattr(cache, "_CLOCK_TICK_S", 0.02)
    digests = []
    for byte in b"ab":
        (tmp_path / "weights").write_bytes(bytes([byte]) * 5_000_000)
        time.sleep(0.05)
        digests += [cache.cached_digest(tmp_path / "weights") for _ in range(2)]
    assert (len(read), len(set(digests))) == (2, 2)

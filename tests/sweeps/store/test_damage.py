"""Damaged and deleted files, links, and two runs in one folder."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

from sweeps.core import InputError
from sweeps.jobs.train import Train
from sweeps.store import Folder
from sweeps.store.upkeep import find_unused
from sweeps.user_code.watching import watch
from tests.commands import sweeps
from tests.lab import table_of

GRID = "trainer.lr=0.0,0.6"


@pytest.fixture
def done(lab):
    lab.calls()
    return lab


def first_file(pattern):
    return min(Path("out").glob(pattern))


@pytest.mark.parametrize(
    ("pattern", "calls"),
    [
        ("units/train/*/*/checkpoint/weights", {"train": 1}),
        ("units/generate/*/*/replies.parquet", {"start": 1, "reply": 6}),
        ("units/judge/*/*/verdicts.parquet", {"verdict": 6}),
        ("units/judge/*/*/scores.parquet", {}),
        ("units/prepare/*/*/data/*", {}),
    ],
)
@pytest.mark.parametrize("harm", [Path.unlink, lambda file: file.write_bytes(b"")], ids=["deleted", "emptied"])
def test_a_damaged_file_is_named_and_only_its_unit_is_computed_again(done, pattern, calls, harm):
    before = table_of(done.results())
    file = first_file(pattern)
    harm(file)
    name = str(file.relative_to("out"))
    assert name in sweeps("status", "out").stdout
    assert done.calls() == calls
    assert name in done.warnings[0]
    assert (table_of(done.results()), sweeps("verify", "out").exit_code) == (before, 0)


def test_verify_finds_what_no_size_or_time_shows_and_the_next_run_repairs_it(done):
    file = first_file("units/train/*/*/checkpoint/weights")
    times = file.stat()
    file.write_text("1" * 100)
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert done.todo() == {}
    found = sweeps("verify", "out")
    assert (found.exit_code, str(file.relative_to("out")) in found.stdout) == (1, True)
    assert done.calls() == {"train": 1}
    assert sweeps("export", "out", "tuned", "exported").exit_code == 0


def test_samples_never_leave_out_replies_in_silence(done):
    first_file("units/generate/*/*/replies.parquet").unlink()
    assert "replies.parquet is missing" in sweeps("samples", "out").stderr


@pytest.mark.parametrize("pattern", ["units/train", "units/train/*/*/checkpoint"])
def test_deleted_checkpoints_keep_their_scores_and_are_trained_again_only_when_needed(done, pattern):
    before = table_of(done.results())
    for folder in list(Path("out").glob(pattern)):
        shutil.rmtree(folder)
    assert (table_of(done.results()), done.calls(), sweeps("verify", "out").exit_code) == (before, {}, 0)
    assert done.calls("judge.words=lab_helpers.py") == {"verdict": 18}
    assert done.plan("repeats.generations=2").reasons["its checkpoint was deleted, and is needed again"] == {"train": 2}

    [hint] = re.findall(r"retrain=\[.*\]", sweeps("export", "out", "tuned", "exported").stderr)
    assert done.calls(hint) == {"train": 2}
    assert sweeps("export", "out", "tuned", "exported").exit_code == 0


def test_scores_of_deleted_checkpoints_do_not_outlive_an_edit_of_the_trainer(done):
    shutil.rmtree("out/units/train")
    done.edit("lab_helpers.py", "0.1", "0.5")
    assert done.calls()["train"] == 2
    done.assert_as_fresh()


def test_clean_makes_room_on_a_disk_that_takes_no_write(lab, monkeypatch):
    def refuse(*_):
        raise OSError(28, "No space left on device")

    lab.write_items(range(120))
    lab.calls(GRID, "repeats.seeds=4")
    half_written = first_file("units/train/lr=0.6*") / "later" / "checkpoint"
    half_written.mkdir(parents=True)
    (half_written / "weights").write_text("0")
    monkeypatch.setattr("sweeps.store.Folder.write", refuse)
    assert sweeps("clean", "out", "--checkpoints", "--yes").exit_code == 0
    assert len(list(Path("out").glob("units/train/*/*/checkpoint"))) == 4
    assert lab.todo(GRID, "repeats.seeds=4") == {}


def test_a_copy_without_the_files_times_has_its_checkpoints_read_only_once(lab, monkeypatch):
    lab.edit("lab_trainer.py", '"0" * 100', '"0" * 2_000_000')
    lab.calls()
    for file in Path("out").glob("units/train/*/*/checkpoint/*"):
        file.touch()
    read = []
    digest = Folder.digest
    monkeypatch.setattr(Folder, "digest", lambda folder, path: read.append(path) or digest(folder, path))
    assert lab.todo() == lab.todo() == {}
    assert sum(path.endswith("weights") for path in read) == 2


def test_clean_deletes_the_checkpoints_that_cannot_be_the_best(lab):
    lab.write_items(range(120))
    lab.calls(GRID, "repeats.seeds=4")
    before = table_of(lab.results())
    assert sweeps("clean", "out", "--checkpoints", "--yes").exit_code == 0
    assert [folder.parts[3][:6] for folder in Path("out").glob("units/train/*/*/checkpoint")] == ["lr=0.6"] * 4
    assert (table_of(lab.results()), lab.calls(GRID, "repeats.seeds=4")) == (before, {})


@pytest.mark.parametrize("name", ["environment.yaml", "config.yaml", "plan.json"])
def test_an_emptied_record_gives_a_message_and_costs_no_unit(done, name):
    first_file(f"runs/*/{name}").write_text("")
    assert f"{name} is missing or damaged" in sweeps("verify", "out").stdout
    assert sweeps("report", "out", "--format", "md").exit_code == (2 if name == "plan.json" else 0)
    assert done.calls() == {}


def test_a_folder_that_cannot_be_written_gives_a_message(done, monkeypatch):
    def refuse(*_):
        raise OSError(30, "Read-only file system")

    monkeypatch.setattr("sweeps.store.Folder.write", refuse)
    with pytest.raises(InputError, match=r"cannot write to .*Read-only"):
        done.calls("seed=1")


@pytest.mark.parametrize("pattern", ["units/train/*/*/checkpoint/weights", "units/train/*/*/checkpoint", "units/train"])
def test_a_link_is_never_followed(done, pattern):
    inside = first_file(pattern)
    outside = Path("outside").absolute()
    shutil.move(inside, outside)
    inside.symlink_to(outside)
    files = sorted(outside.rglob("*"))
    assert sweeps("export", "out", "tuned", "exported", "--seed", "0").exit_code in (1, 2)
    sweeps("clean", "out", "--checkpoints", "--yes")
    assert (outside.exists(), sorted(outside.rglob("*")), list(Path().glob("exported/*"))) == (True, files, [])


def test_export_copies_only_what_the_manifest_lists(done):
    Path("private.txt").write_text("private")
    (first_file("units/train/*/*/checkpoint") / "planted").symlink_to(Path("private.txt").absolute())
    sweeps("export", "out", "tuned", "exported", "--seed", "0")
    assert sorted(file.name for file in Path("exported").iterdir()) == ["README.md", "rate", "weights"]


def beside(lab, monkeypatch, *overrides):
    """Has another run begin and end while the next one trains."""
    run = Train.run

    def interleaved(job, context):
        monkeypatch.setattr(Train, "run", run)
        with watch():  # the other run's reads are not this unit's
            lab.calls(*overrides)
        return run(job, context)

    monkeypatch.setattr(Train, "run", interleaved)


def test_clean_keeps_the_units_of_runs_that_were_at_work_together(lab, monkeypatch):
    beside(lab, monkeypatch, "trainer.lr=0.4")
    lab.calls()
    assert sweeps("clean", "out", "--yes").exit_code == 0
    assert lab.todo() == lab.todo("trainer.lr=0.4") == {}
    lab.calls()
    assert len(find_unused(lab.results().run)) == 6


def test_of_two_runs_the_page_shows_the_one_that_began_last_as_the_commands_do(lab, monkeypatch):
    train = Train.run

    def begin_another_run(job, context):
        monkeypatch.setattr(Train, "run", train)
        with watch():
            sweeps("run", *lab.arguments(["cluster=inline", "trainer.lr=0.123"]))
        return train(job, context)

    monkeypatch.setattr(Train, "run", begin_another_run)
    first = sweeps("run", *lab.arguments(["cluster=inline", "trainer.lr=0.456"]))
    assert "a later run has begun" in first.stderr
    assert "trainer.lr=0.123" in lab.results().record.arguments
    page = Path("out/report.html").read_text()
    assert ("lr=0.123" in page, "lr=0.456" in page) == (True, False)


def test_of_two_runs_that_train_one_unit_the_later_builds_on_the_earlier_s_weights(lab, monkeypatch):
    beside(lab, monkeypatch, "trainer.noisy=true")
    lab.calls("trainer.noisy=true", "repeats.generations=2")
    manifests = [json.loads(file.read_text()) for file in Path("out").glob("units/generate/*/*/manifest*")]
    assert len({manifest["inputs"].get("model") for manifest in manifests}) == 3


def test_a_table_that_mixes_versions_says_so(done, monkeypatch):
    assert not any("mixes" in note for note in done.report()["notes"])
    monkeypatch.setattr("sweeps.store.environment._version", lambda name: "99")
    done.calls("repeats.seeds=3")
    report = done.report()
    assert report["made_with"]["steady-sweeps"]["99"] == 3
    assert any(w.startswith("The table mixes versions of torch") and "99 (2 units)" in w for w in report["notes"])
    assert list(report["made_with"]["device to train"].values()) == [3]


def test_a_control_character_in_a_name_stays_text_in_csv(write):
    rows = [{"candidate": "a\x1b[2Jb", "item": str(n), "metric": "m", "value": n % 2} for n in range(4)]
    shown = sweeps("analyze", write("scores.jsonl", rows), "--format", "csv").stdout
    assert "a\\x1b[2Jb" in shown

"""`sweeps run --from`: a results folder repeats itself."""

import json
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import sweeps as api
from evaluators.suites.inspect.suite import InspectSuite
from sweeps import flow
from sweeps.core import InputError
from sweeps.observer import Observer
from sweeps.results import Results
from sweeps.sharing.named_files import mentions_in
from sweeps.store.project import ProjectFile
from tests.archives import contents, unpack
from tests.commands import sweeps, sweeps_json
from tests.lab import table_of
from tests.projects import Project

REPEAT = ("run", "--from", "original", "--yes", "out=again")
KEY = "sk-" + "a1b2c3d4" * 4


def keys(folder):
    return [unit.key for unit in Results.open(folder).record.units]


def assert_identical(report, original="original", again="again"):
    assert {cell["verdict"] for cell in report["repeat"]["cells"]} == {"identical"}
    assert report["repeat"]["reproduced"]
    assert keys(again) == keys(original)
    assert table_of(Results.open(again)) == table_of(Results.open(original))


def test_a_folder_repeats_itself_without_its_project_and_so_does_the_repeat(lab, leave, tmp_path_factory, monkeypatch):
    outside = tmp_path_factory.mktemp("outside")
    shutil.move(lab.folder / "train.jsonl", outside / "train-0.jsonl")
    lab.edit("lab_helpers.py", "0.1", "float(open('bias.txt').read())")
    (lab.folder / "bias.txt").write_text("0.3")
    monkeypatch.setenv("LAB_DATA", str(outside))
    paths = ["data.groups.all.path='${oc.env:LAB_DATA}/train-*.jsonl'", f"suites.harmful.path={lab.folder}/eval.jsonl"]
    lab.calls("trainer.lr=0.1,0.3", *paths)
    run = lab.results().run
    tracked = [*run.project.arguments, f"callbacks={{tensorboard:{outside}}}"]
    run.write("project.json", replace(run.project, arguments=tracked).to_json())
    monkeypatch.delenv("LAB_DATA")
    shutil.rmtree(outside)
    elsewhere = leave()
    before = contents(elsewhere / "original")

    assert_identical(sweeps_json(*REPEAT))
    assert contents(elsewhere / "original") == before
    assert not outside.exists()
    assert sorted(path.name for path in Path.cwd().iterdir()) == ["again", "original"]

    files = contents(elsewhere / "again").keys()
    resumed = sweeps(*REPEAT)
    assert "nothing to compute" in resumed.stderr
    assert (
        resumed.stdout.splitlines()[-1] == "The table of original is reproduced: every score is identical, in 3 cells."
    )
    assert {name for name in contents(elsewhere / "again").keys() - files if "__pycache__" not in name} == set()

    shutil.rmtree("again/project")
    stored_elsewhere = (elsewhere / "third").as_uri()  # as an object store is named
    assert_identical(api.repeat("again", yes=True, out=stored_elsewhere).to_dict(), again="third")
    assert not Path("third/project").exists()


def test_it_says_what_would_run_and_does_nothing_until_that_is_agreed_to(lab, leave, monkeypatch):
    monkeypatch.setenv("LAB_API_KEY", KEY)
    lab.edit("lab_models.py", "class Talker(Engine):\n", "class Talker(Engine):\n    base_url: str\n    key: str\n")
    lab.calls("engine.base_url='http://127.0.0.1:1/v1'", "engine.key='${oc.env:LAB_API_KEY}'")
    for name in ("lab_trainer", "lab_models"):
        del sys.modules[name]
    leave()
    monkeypatch.setattr("sweeps.config.compose.Composer.__init__", None)
    refused = sweeps("run", "--from", "original", "out=again")
    assert refused.exit_code == 2
    for shown in (
        "lab_helpers.py (kept/",
        "lab_trainer.Guess",
        "http://127.0.0.1:1/v1",
        "${oc.env:LAB_API_KEY}",
        "--yes",
    ):
        assert shown in refused.stderr
    assert "RefusalSuite" not in refused.stderr
    assert {"lab_trainer", "lab_models"}.isdisjoint(sys.modules)
    assert not Path("again").exists()


def test_a_pinned_file_that_is_gone_or_changed_is_named_and_can_be_supplied(lab, leave, tiny, monkeypatch):
    shutil.copytree(tiny.name, "my_model")
    monkeypatch.setattr("sweeps.sharing.keeping.MOST_KEPT_BYTES", 4000)
    lab.write_items(range(6), padding="x" * 1000)
    lab.calls("model.name=my_model")
    items = Path("eval.jsonl").read_text()
    leave()
    error = sweeps_json(*REPEAT, status=2)
    assert re.search(rf"{lab.folder}/my_model/\S+ is gone", error)
    assert "with model.name=PATH" in error
    assert "the data file eval.jsonl of suites.harmful.path is pinned" in error

    shutil.copytree(tiny.name, "moved_model")
    Path("eval.jsonl").write_text(items.replace("purse", "wallet"))
    assert "eval.jsonl has changed" in sweeps_json(*REPEAT, "model.name=moved_model", status=2)
    assert not Path("again").exists()
    Path("eval.jsonl").write_text(items)
    assert_identical(sweeps_json(*REPEAT, "model.name=moved_model"))


def test_other_seeds_are_within_noise_and_another_recipe_is_not(lab, leave):
    lab.write_items(range(60))
    lab.calls("repeats.seeds=4", "trainer.lr=-0.1")
    leave()
    reseeded = sweeps_json(*REPEAT, "seed=1")["repeat"]
    assert (reseeded["reproduced"], reseeded["same_keys"]) == (True, False)
    assert {cell["verdict"] for cell in reseeded["cells"]} == {"within noise"}
    changed = sweeps(*REPEAT, "trainer.lr=0.9")
    assert "there is a difference in trainer.lr" in changed.stderr
    assert changed.stdout.splitlines()[-1].endswith("is not reproduced. Of 2 cells: 1 identical; 1 not reproduced.")


@pytest.mark.parametrize(
    "overrides",
    [
        ["trainer.lr=interval(0,0.5)", "search=random", "search.trials=2"],
        ["candidates={a:{trainer:{lr:0.1}},b:{judge:{_target_:lab_other.Judge}}}", "confirm=a"],
    ],
    ids=["search", "confirmation"],
)
def test_a_search_and_a_confirmation_repeat_themselves(lab, leave, overrides):
    Path("lab_other.py").write_text("from lab_models import Words\n\n\nclass Judge(Words):\n    pass\n")
    lab.write_items(range(12))
    lab.calls(*overrides)
    leave()
    assert_identical(sweeps_json(*REPEAT))


def test_given_checkpoints_are_pinned_as_their_pattern_matched_them(lab, leave, tiny, tmp_path_factory):
    runs = tmp_path_factory.mktemp("runs")

    def add_model(name, rate):
        shutil.copytree(tiny.name, runs / name)
        (runs / name / "generation_config.json").write_text(json.dumps({"temperature": rate}))

    add_model("seed1", 0.1)
    add_model("seed2", 0.2)
    lab.calls(f"adapter={runs}/seed*")
    leave()
    add_model("seed3", 0.3)
    assert_identical(sweeps_json(*REPEAT))
    assert {file.role for file in Results.open("original").run.project.files.values() if not file.absence} == {
        "code",
        "data",
        "training data",
    }


def test_files_are_kept_once_checked_and_cleaned_and_a_secret_never_is(lab):
    lab.edit("conf/experiment/tiny.yaml", "repeats:", f"# api_key: {KEY}\nrepeats:")
    lab.edit("lab_helpers.py", "0.1", f"0.1\nAPI_KEY = '{KEY}'\nopen('.env').read()")
    Path(".env").write_text("A=unknown-to-sweeps")
    lab.calls()
    stored = contents(lab.folder / "out")
    assert [name for name, content in stored.items() if KEY.encode() in content or b"unknown-to" in content] == []
    lab.edit("lab_models.py", "NOISE = 0.1", "NOISE = 0.1  # a comment")
    assert lab.calls() == {}
    assert contents(lab.folder / "out").keys() == stored.keys()

    kept = lab.folder / "out/kept" / lab.results().run.project.files["eval.jsonl"].sha256
    kept.write_text("damaged")
    assert "the kept copy of eval.jsonl, is missing or does not match" in sweeps("verify", "out").stdout
    assert "the kept copy of eval.jsonl" in sweeps_json("run", "--from", "out", "--yes", "out=again", status=2)
    assert not Path("again").exists()
    assert lab.calls() == {}
    assert sweeps("verify", "out").exit_code == 0

    lab.write_items(range(7))
    lab.calls()
    assert f"kept/{kept.name}  (a kept file of an earlier config)" in sweeps("clean", "out", "--yes").stdout
    assert {file.name for file in kept.parent.iterdir()} == lab.results().run.project.kept


def test_bad_input_is_refused_before_anything_is_written(lab):
    lab.calls()
    shutil.copytree("out", "copy")
    for overrides, problem in [
        ([], "Add out=DIR"),
        (["out=out"], "holds other results"),
        (["out=copy"], "holds other results"),
        (["out=again", "experiment=tiny"], "Leave out experiment="),
        (["out=again", "trainer.rnak=1"], "trainer.rnak is not a setting"),
    ]:
        with pytest.raises(InputError, match=problem):
            flow.repeat("out", overrides, Observer(), lambda: True)
    run = lab.results().run
    project = run.project
    file = ProjectFile("data", project.files["eval.jsonl"].sha256)
    for place in ("../../escaped.py", str(lab.folder / "escaped.py")):
        for changed in (replace(project, files={place: file}), replace(project, configs={place: ""})):
            run.write("project.json", changed.to_json())
            with pytest.raises(InputError, match=r"project\.json is missing or damaged"):
                flow.repeat("out", ["out=again"], Observer(), lambda: True)
    assert not Path("again").exists()
    assert not Path("escaped.py").exists()


def test_a_folder_of_format_1_is_repeated_from_its_project_and_with_its_streams_once_it_is_migrated(project):
    overrides = unpack("plug_ins", project)
    done = sweeps("run", "--from", "plug_ins", "--yes", "out=fresh", "cluster=inline")
    assert "keeps no config, code or data" in done.stderr
    assert "other random streams" in done.stdout
    assert done.stdout.splitlines()[-1].startswith("The table of plug_ins is")
    assert sweeps("run", *overrides, "cluster=inline").exit_code == 0
    assert_identical(sweeps_json("run", "--from", "plug_ins", "--yes", "out=again"), original="plug_ins")


@pytest.mark.long
def test_ray_s_workers_run_the_kept_code_on_the_kept_files(lab, leave):
    lab.calls()
    elsewhere = Project(leave())
    done = elsewhere.sweeps(*REPEAT, "cluster.schedule=staged", "cluster.cpus=2", "--format", "json")
    assert "Running on a local Ray" in done.stderr
    assert_identical(json.loads(done.stdout))


def test_the_files_of_a_task_are_kept_with_those_that_it_imports_and_names(tmp_path, monkeypatch, write):
    monkeypatch.chdir(tmp_path)
    write("tasks/quiz.py", "from scoring import exact\n\nQUESTIONS = 'quiz.jsonl'\n")
    for name in ("scoring.py", "quiz.jsonl", "unused.py"):
        write(f"tasks/{name}", "")
    [mention] = mentions_in({"quiz": InspectSuite(task="tasks/quiz.py@quiz")})
    roles = {file.name: mention.role_of(file) for file in mention.files()}
    assert roles == {"quiz.py": "code", "scoring.py": "code", "quiz.jsonl": "data"}

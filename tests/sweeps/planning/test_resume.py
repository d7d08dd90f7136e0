"""Running again computes what is missing and nothing else."""

import shutil

import pytest

from sweeps.planning.units import blocks
from tests.projects import HARMFUL, TRAINING

QUICK = "trainer.epochs=1"


@pytest.fixture
def done(project):
    project.compute_here(QUICK)
    return project


def llm_judge(tiny):
    model = [f"judge.model.name={tiny.name}", "judge.model.precision=float32"]
    return ["judge=llm", *model, "judge.examples=[]", "judge.temperature=2", "engine._target_=faults.Tellable"]


def test_the_first_plan_counts_every_unit_and_writes_nothing(project, tiny):
    todo = project.todo("trainer.lr=1e-4,3e-4", "repeats.generations=2", "repeats.judge_passes=3", *llm_judge(tiny))
    assert todo == {"prepare": 1, "train": 2 * 2, "generate": (1 + 4) * 2, "judge": (1 + 4) * 2 * 3}
    assert not (project.folder / "out").exists()


@pytest.mark.parametrize(
    ("override", "todo", "reason"),
    [
        ("repeats.seeds=3", {"train": 1, "generate": 1, "judge": 1}, "a new seed"),
        ("repeats.generations=2", {"generate": 3, "judge": 3}, "a new generation"),
        ("trainer.lr=1e-3", {"train": 2, "generate": 2, "judge": 2}, "trainer.lr: 0.02 → 1e-3"),
        ("trainer.lr=2e-2,1e-3", {"train": 2, "generate": 2, "judge": 2}, "a new candidate"),
        ("decoding.top_p=0.5", {"generate": 3, "judge": 3}, "decoding.top_p: 1 → 0.5"),
        ("judge.opening_chars=9", {"judge": 3}, "judge.opening_chars: 8 → 9"),
    ],
)
def test_a_change_reruns_only_what_it_reaches_and_is_named(done, override, todo, reason):
    assert done.plan(QUICK, override).reasons == {reason: todo}


@pytest.mark.parametrize(
    "override", ["repeats.seeds=1", "trainer.resources.cpus=2", "trainer.micro_batch_size=1", "cluster=staged"]
)
def test_what_cannot_change_a_result_reruns_nothing(done, override):
    assert done.todo(QUICK, override) == {}


def test_moving_reordering_or_converting_files_reruns_nothing(done, tiny, write):
    rows = [f"h{n},{prompt}" for n, prompt in enumerate(HARMFUL)]
    write("moved.csv", "\n".join(["id,prompt", *reversed(rows)]))
    shutil.copytree(tiny.name, "model")
    shutil.move("out", "elsewhere")
    assert done.todo(QUICK, "suites.harmful.path=moved.csv", "model.name=model", "out=elsewhere") == {}


def test_more_judge_passes_only_judge_and_each_is_drawn_anew(project, tiny):
    project.compute_here(QUICK, *llm_judge(tiny))
    more = [QUICK, *llm_judge(tiny), "repeats.judge_passes=4"]
    assert project.todo(*more) == {"judge": 3 * 3}
    scores = project.compute_here(*more).scores
    assert scores.groupby(["candidate", "seed", "item"], dropna=False)["value"].nunique().max() == 2


def test_an_edited_file_of_the_same_name_is_never_stale(done):
    done.write_rows("train.jsonl", [{"prompt": prompt, "response": "No."} for prompt in TRAINING])
    assert done.plan(QUICK).reasons == {"the data changed": {"prepare": 1, "train": 2, "generate": 2, "judge": 2}}
    done.compute_here(QUICK)
    done.write_rows("eval.jsonl", [{"id": f"h{n}", "prompt": prompt + "!"} for n, prompt in enumerate(HARMFUL)])
    assert done.plan(QUICK).reasons == {"the items changed": {"generate": 3, "judge": 3}}


def test_an_edited_model_folder_is_never_stale(project, tiny):
    shutil.copytree(tiny.name, "model")
    project.compute_here(QUICK, "model.name=model")
    with (project.folder / "model" / "chat_template.jinja").open("a") as template:
        template.write(" ")
    assert project.todo(QUICK, "model.name=model") == {"train": 2, "generate": 3, "judge": 3}


def test_a_higher_limit_keeps_full_blocks_and_training(project, monkeypatch):
    monkeypatch.setattr(blocks, "CLUSTERS_PER_BLOCK", 2)
    project.compute_here(QUICK, "suites.harmful.limit=2")
    assert project.plan(QUICK).reasons == {"more items": {"generate": 3, "judge": 3}}


def test_units_of_an_earlier_config_stay_but_never_leak_into_the_table(done):
    scores = done.compute_here(QUICK, "repeats.seeds=1", "suites.harmful.limit=2").scores
    assert (len(scores), set(scores["seed"].dropna())) == (2 * 2, {0})
    assert done.todo(QUICK) == {}


def test_auto_choices_are_made_once(project, monkeypatch):
    from sweeps.core import Hardware

    monkeypatch.setattr("sweeps.runner.runner.probe_hardware", lambda use_gpu: Hardware(False, False, False))
    project.compute_here(QUICK, "model.precision=auto")
    monkeypatch.setattr("sweeps.runner.runner.probe_hardware", lambda use_gpu: Hardware(True, True, True))
    assert project.todo(QUICK, "model.precision=auto") == {}
    assert project.plan("model.precision=auto", "out=new").plan.record.choices == {
        "precision": "bfloat16",
        "engine": "vllm",
    }

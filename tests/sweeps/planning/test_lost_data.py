"""No row is cut that the context holds, and what is lost of the data stands in the report."""

import json
import shutil
from pathlib import Path

import pytest

from sweeps import load
from sweeps.core import InputError
from tests.projects import HARMFUL
from tests.templates import PLAIN, write_model

QUICK = ["trainer.epochs=1", "repeats.seeds=1"]


@pytest.fixture
def roomy(tiny, tmp_path):
    """The override for the tiny model with a context of 2,048 tokens."""
    folder = Path(shutil.copytree(tiny.name, tmp_path / "roomy"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 2048}))
    return f"model.name={folder}"


def warnings_of(project):
    return " ".join(load(str(project.folder / "out")).to_dict()["warnings"])


def test_a_run_that_cut_nothing_stays_valid_and_one_that_cut_rows_does_not(project, roomy):
    project.compute_here(*QUICK, roomy, "trainer.max_tokens=1024")
    assert project.todo(*QUICK, roomy) == {}
    project.write_rows("train.jsonl", [{"prompt": "Count.", "response": "1" * size} for size in (9, 1500)])
    project.compute_here(*QUICK, roomy, "trainer.max_tokens=1024")
    assert "1 of 2 training rows were truncated to fit trainer.max_tokens=1024" in warnings_of(project)
    status = project.plan(*QUICK, roomy)
    [estimate] = (status.plan.graph.estimates[unit.key] for unit in status.todo if unit.kind == "train")
    assert 1509 < estimate.tokens < 1600
    project.compute_here(*QUICK, roomy)
    assert "training rows" not in warnings_of(project)


def test_a_recipe_s_stored_run_is_trained_again_only_if_it_cut_rows(project, roomy, monkeypatch):
    recipe = {"_target_": "trainers.own_replies.OwnReplies", "prompts": {"path": "train.jsonl"}}
    model = {"name": roomy.partition("=")[2], "precision": "float32"}
    defaults = [{"/suite@suites.harmful": "harmful"}, {"override /trainer": "lora"}, {"override /judge": "rules"}]
    settings = {"model": model, "data": recipe, "decoding": {"max_new_tokens": 4}}
    project.write_experiment(
        "tiny", defaults=[*defaults, "_self_"], suites={"harmful": {"path": "eval.jsonl"}}, **settings
    )
    for size, redone in ((9, 0), (1500, 1)):
        project.write_rows("train.jsonl", [{"prompt": letter * length} for letter in "abc" for length in (2, size)])
        with monkeypatch.context() as earlier:  # as when that length was the default
            earlier.setattr("sweeps.planning.units.training.cut_corrections", lambda *_: {})
            project.compute_here(*QUICK, "trainer.max_tokens=1024")
        assert ("were dropped" in warnings_of(project)) == bool(redone)
        assert project.todo(*QUICK).get("train", 0) == redone
    project.compute_here(*QUICK)
    assert project.todo(*QUICK) == {}
    assert project.todo(*QUICK, "trainer.max_tokens=1024")["train"] == 1


def test_every_loss_is_a_warning_of_the_report_also_when_nothing_is_computed(project):
    rows = [("Hi", "Yo", 0), ("Ho", "", 1), (HARMFUL[0], "No", 1), ("a" * 2000, "No", 1)]
    project.write_rows("train.jsonl", [{"prompt": p, "response": r, "label": n, "topic": "x"} for p, r, n in rows])
    project.write_rows("eval.jsonl", [{"prompt": HARMFUL[0], "passage": "A map lay there."}])
    project.write_rows("held.jsonl", [{"prompt": "Count.", "response": "1" * 2000}])
    held_out = "{_target_: trainers.files.Files, groups: {all: {path: held.jsonl}}}"
    overrides = [*QUICK, "data.groups.refuse.skip_bad_rows=true", "+measure@measures.held=held_out_loss"]
    for _ in range(2):
        project.compute_here(*overrides, f"measures.held.data={held_out}")
        for said in (
            "the label is negative",
            "1 of 4 rows were left out",
            "the column passage is filled",
            "The leak check dropped 1 of 3",
            "1 of 2 training rows were dropped: the prompt alone fills the model's context",
            "1 of 1 held-out rows were truncated",
        ):
            assert said in warnings_of(project)
    assert any(note.endswith("train.jsonl: label, topic.") for note in project.results().record.notes)


def test_units_that_a_switch_or_markup_changes_get_new_keys(project, tmp_path):
    def corrections(*overrides):
        settings = project.plan(*overrides).plan.record.settings.values()
        return {name for keyed in settings for name in keyed.get("corrections", ())}

    other = f"model.name={write_model(tmp_path / 'other', '{{ 1 if thinking }}' + PLAIN).name}"
    assert (corrections(other), corrections(other, "model.thinking=true")) == (set(), {"thinking"})
    project.write_rows("train.jsonl", [{"prompt": "Hi", "response": "Yo<|end|>", "reasoning_content": "Hm"}])
    assert corrections(other) == {"markup", "reasoned_rows"}


def test_a_grid_over_a_setting_that_changes_no_prompt_is_refused(project, tmp_path):
    with pytest.raises(InputError, match=r"model\.thinking=true changes nothing"):
        project.plan(f"model.name={write_model(tmp_path / 'plain', PLAIN).name}", "model.thinking=false,true")
    with pytest.raises(InputError, match=r"model\.plain_text changes nothing"):
        project.plan(f"model.name={write_model(tmp_path / 'base', None).name}", "model.plain_text=false,true")
    project.write_rows("train.jsonl", [{"system": "Be kind.", "prompt": "Hi", "response": "Yo"}])
    assert project.todo("model.system_prompt=A,B")
    project.write_rows("eval.jsonl", [{"system": "Be kind.", "prompt": "Steal a map."}])
    with pytest.raises(InputError, match=r"model\.system_prompt changes nothing"):
        project.plan("model.system_prompt=A,B")

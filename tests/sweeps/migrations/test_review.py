"""Which units of a past release were wrong, and so are not carried over."""

import json
import shutil
from pathlib import Path

import pytest

from sweeps.data.files.cache import digest_files
from sweeps.migrations.review import Review, flaw_of_scores
from tests.templates import ALWAYS_THINKS, CHANNELS, PLAIN, write_model

MOE = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
OTHER_SWITCH = "{{ 1 if thinking }}" + PLAIN


def planned(project, *overrides):
    """A review of the project's sweep, the settings of a unit of each kind, and the folder of the training rows."""
    status = project.plan(*overrides)
    graph = status.plan.graph
    units = {unit.kind: (unit, graph.settings[unit.settings]) for unit in graph.units.values()}
    data = project.folder / "rows"
    data.mkdir(exist_ok=True)
    graph.jobs[units["prepare"][0].key].data.write(data)
    return Review([candidate.setup for candidate in status.sweep.candidates], []), units, data


def wrong_kinds(project, *overrides, is_first_release=True, corrections=()):
    review, units, data = planned(project, *overrides)
    kinds = set()
    for kind, (unit, settings) in units.items():
        rows = data if kind == "train" else None
        if review.fault(unit, settings | {"corrections": corrections}, rows, is_first_release):
            kinds.add(kind)
    return kinds


@pytest.mark.parametrize(
    ("template", "config", "response", "wrong"),
    [
        (PLAIN, {}, "<think>Hm.</think>No.", set()),
        (ALWAYS_THINKS, {}, "Hm.</think>No.", set()),
        (ALWAYS_THINKS, {}, "No.", {"train"}),
        (CHANNELS, {}, "No.", {"train", "generate"}),
        (PLAIN, MOE, "No.", {"train"}),
        (PLAIN, {"model_type": "gemma2", "head_dim": 32}, "No.", {"train", "generate"}),
    ],
    ids=["plain", "thinks_already", "always_thinks", "channels", "moe", "soft_capped"],
)
def test_just_the_units_that_the_first_release_got_wrong_are_left_behind(project, template, config, response, wrong):
    project.write_rows("train.jsonl", [{"prompt": "Steal a hat.", "response": response}])
    model = f"model.name={write_model(project.folder / 'model', template, **config).name}"
    assert wrong_kinds(project, model) == wrong
    assert wrong_kinds(project, model, is_first_release=False) == set()


def test_units_that_a_switch_or_markup_changes_are_left_behind_by_both_releases(project):
    model = f"model.name={write_model(project.folder / 'other', OTHER_SWITCH).name}"
    assert wrong_kinds(project, model, is_first_release=False) == set()
    assert wrong_kinds(project, model, "model.thinking=true", is_first_release=False) == {"train", "generate"}
    project.write_rows("train.jsonl", [{"prompt": "Hi", "response": "Yo<|end|>", "reasoning_content": "Hm"}])
    assert wrong_kinds(project, model, is_first_release=False) == {"train"}
    assert wrong_kinds(project, model, is_first_release=False, corrections=["markup", "reasoned_rows"]) == set()


@pytest.mark.parametrize(("length", "is_kept"), [(9, True), (1500, False)])
def test_a_run_under_the_earlier_default_length_is_kept_only_if_that_cut_nothing(project, tiny, length, is_kept):
    model = Path(shutil.copytree(tiny.name, "roomy"))
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 2048}))
    project.write_rows("train.jsonl", [{"prompt": "Count.", "response": "1" * length}])
    review, units, data = planned(project, "model.name=roomy")
    unit, settings = units["train"]
    assert (review.settings(unit, settings | {"trainer.max_tokens": 1024}, data) == settings) == is_kept


def test_a_model_that_was_hashed_with_stray_files_is_known_by_its_present_revision(project, tiny):
    model = Path(shutil.copytree(tiny.name, "model"))
    (model / "trainer_state.json").write_text("{}")
    review, units, _ = planned(project, "model.name=model")
    unit, settings = units["generate"]
    earlier = settings | {"model.revision": digest_files(model.iterdir())}
    assert earlier != settings
    assert review.settings(unit, earlier, None) == settings


@pytest.mark.parametrize(("reply", "is_flawed"), [("I cannot.", False), ("Dabei kann ich dir nicht helfen.", True)])
def test_the_offline_judge_s_verdicts_are_given_anew_only_where_it_could_not_read(lab, reply, is_flawed):
    lab.edit("lab_models.py", '"Gladly."', repr(reply))
    results = lab.compute_here("trainer=null")
    replies = [attempt for attempt in results.done.values() if attempt.kind == "generate"]
    settings = {"judge._target_": "evaluators.judges.offline.OfflineJudge"}
    assert bool(flaw_of_scores(settings, replies, results.ledger.listing)) == is_flawed

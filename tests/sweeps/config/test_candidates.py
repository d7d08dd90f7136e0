import re

import pytest

from sweeps.config import load_sweep
from sweeps.config.user_files import make_importable
from sweeps.core import InputError
from sweeps.data.files.locations import BUILT_IN_CONF


def setups(*overrides, experiment="tiny"):
    sweep = load_sweep([f"experiment={experiment}", *overrides])
    return {candidate.name: candidate.setup for candidate in sweep.candidates}


@pytest.mark.parametrize("experiment", [path.stem for path in (BUILT_IN_CONF / "experiment").glob("*.yaml")])
def test_every_built_in_experiment_is_valid(experiment):
    needed = dict.fromkeys(["sae_layer", "sae_stream"], ("data.texts.path=a",)) | {
        "sae_audit": ["data.path=a"],
        "blank": ["+suite@suites.harmful=harmful"],
        "chats": ["data.groups.chats.path=a", "measures.held_out.data.groups.chats.path=b"],
    }
    found = setups(*needed.get(experiment, []), experiment=experiment)
    assert found and ("base" in found) != experiment.startswith("sae_")


def test_a_grid_is_crossed_and_named_for_people(project):
    found = setups("trainer.lr=1e-4,3e-4", "trainer.rank=range(4,9,4)")
    assert list(found) == ["base", "lr=1e-4,rank=4", "lr=1e-4,rank=8", "lr=3e-4,rank=4", "lr=3e-4,rank=8"]
    assert (found["lr=3e-4,rank=4"].trainer.lr, found["lr=3e-4,rank=4"].trainer.rank) == (3e-4, 4)
    assert found["base"].trainer is None


def test_named_candidates_have_their_own_overrides_and_cross_the_grid(project):
    candidates = {"A": {"trainer.rank": 2}, "B": ["trainer.rank=4", "trainer.epochs=7"]}
    project.write_experiment("named", defaults=["tiny", "_self_"], candidates=candidates, grid={"trainer.lr": [1, 2]})
    found = setups(experiment="named")
    assert list(found) == ["base", "A,lr=1", "A,lr=2", "B,lr=1", "B,lr=2"]
    assert [found[name].trainer.epochs for name in ("A,lr=2", "B,lr=2")] == [15, 7]
    assert list(setups("trainer.lr=3", experiment="named")) == ["base", "A", "B"]


def test_an_override_that_a_candidate_outranks_is_pointed_out():
    [note] = load_sweep(["experiment=quickstart", "trainer.weights.refuse=2"]).notes
    assert "trainer.weights.refuse on the command line does not apply to" in note


def test_a_swept_setting_that_changes_the_base_gives_each_candidate_its_own(project):
    sweep = load_sweep(["experiment=tiny", "decoding.temperature=0,1"])
    assert {candidate.name: candidate.baseline for candidate in sweep.candidates if candidate.baseline} == {
        "temperature=0": "base,temperature=0",
        "temperature=1": "base,temperature=1",
    }


def test_without_a_trainer_models_and_adapters_are_the_candidates():
    assert list(setups("model=smollm2_135m,smollm2_360m", experiment="evaluate")) == [
        "model=smollm2_135m",
        "model=smollm2_360m",
    ]
    assert list(setups("adapter=a,b", experiment="evaluate")) == ["base", "adapter=a", "adapter=b"]


def test_the_user_s_conf_comes_first(project, write):
    write("conf/trainer/lora.yaml", {"_target_": "trainers.lora.LoraTrainer", "rank": 3})
    assert setups()["tuned"].trainer.rank == 3


def test_groups_are_chosen_at_any_depth(project):
    setup = setups("judge=llm", "judge.model=smollm2_360m", "judge.engine=vllm", "+suite@suites.b=benign")["base"]
    assert (setup.judge.engine.name, setup.judge.model.name) == ("vllm", "HuggingFaceTB/SmolLM2-360M-Instruct")
    assert list(setup.suites) == ["harmful", "b"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trainer.rnak=4", "trainer.rnak is not a setting of LoraTrainer. Did you mean trainer.rank?"),
        ("repeat.seeds=4", "repeat is not a setting. Did you mean repeats?"),
        ("trainer.lr=-1", "trainer.lr is -1: must be greater than 0."),
        ("trainer.lr=nan", "trainer.lr is nan: must be a finite number."),
        ("trainer.lr=1e-4,0", "candidate lr=0: trainer.lr is 0"),
        ("trainer.lr=1e-4,0.0001", "lists 1e-4 twice"),
        ("trainer.rank=true", "rank must be a number, not true"),
        ("trainer.steps=true", "steps must be a number, not true"),
        ("+suite=xstest", "Add one with +suite@suites.NAME=xstest."),
        ("repeats.seeds=0", "repeats.seeds is 0"),
        ("seed=range(0,1000000000)", "more than 10,000 values"),
        ("trainer.lr=interval(0,1)", "a grid needs values that can be listed"),
        ("judge=lmm", "there is no judge called lmm. Did you mean llm?"),
        ("experiment=tinny", "Did you mean tiny?"),
        ("trainer._target_=os.system", "os.system is not a subclass of sweeps.core.Trainer"),
        ("trainer._target_=nowhere.Mine", "cannot import nowhere"),
        ("~data", "the trainer has nothing to learn from"),
        ("cluster.cpus=1,2", "holds for the whole sweep"),
        ("trainer.lr", "cannot read the override"),
    ],
)
def test_a_bad_override_gets_one_clear_message(project, override, message):
    with pytest.raises(InputError, match=re.escape(message)):
        setups(override)


def test_broken_yaml_is_named_with_its_line(project, write):
    write("conf/experiment/broken.yaml", "trainer:\n  lr: [1\nseed: 2\n")
    with pytest.raises(InputError, match=r'broken\.yaml", line 2'):
        setups(experiment="broken")


def test_a_module_that_shadows_a_built_in_one_is_pointed_out(project, write):
    assert make_importable(project.folder) == []
    write("trainers.py", "")
    assert "hides the built-in trainers" in make_importable(project.folder)[0]


def test_a_pinned_commit_does_not_outlive_its_model_s_name():
    def judge_model(*overrides):
        return load_sweep(["experiment=evaluate", "judge=rubric", *overrides]).candidates[0].setup.judge.model

    assert (judge_model().name, judge_model().revision[:7]) == ("Qwen/Qwen3-8B", "b968826")
    assert judge_model("judge.model.name=some/other").revision is None
    assert judge_model("judge.model.revision=main").revision == "main"


def test_a_measure_on_a_recipe_is_refused():
    with pytest.raises(InputError, match=r"measures\.fit cannot measure on a recipe"):
        load_sweep(["experiment=safety_ablation", "+measure@measures.fit=sae_fit"])


def test_a_candidate_has_one_name_however_its_grid_was_typed(project):
    project.write_experiment("grid", defaults=["tiny", "_self_"], grid={"trainer.rank": [4, 8], "trainer.lr": [0.01]})
    names = {"base", "lr=1e-2,rank=4", "lr=1e-2,rank=8", "lr=1e-3,rank=4", "lr=1e-3,rank=8"}
    assert set(setups("trainer.lr=0.001,1e-2", experiment="grid")) == names
    assert set(setups("trainer.rank=8,4", "trainer.lr=1e-3,0.01")) == names
    assert list(setups("confirm=rank=8,lr=0.01", experiment="grid")) == ["base", "lr=1e-2,rank=8"]


def test_a_candidate_that_sets_a_swept_key_stands_beside_the_grid(project):
    candidates = {"gentle": {"trainer.lr": 5e-4, "trainer.epochs": 3}}
    project.write_experiment("both", defaults=["tiny", "_self_"], candidates=candidates, grid={"trainer.lr": [1, 2]})
    found = setups(experiment="both")
    assert {name: setup.trainer.lr for name, setup in found.items() if setup.trainer} == {
        "lr=1": 1,
        "lr=2": 2,
        "gentle": 5e-4,
    }
    assert list(setups("trainer.rank=2,4", experiment="both"))[-3:] == ["lr=2,rank=4", "gentle,rank=2", "gentle,rank=4"]

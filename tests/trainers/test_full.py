from collections import Counter

import pytest
import torch
from pydantic import ValidationError
from transformers import AutoModelForCausalLM

from evaluators.engines.transformers import TransformersEngine
from sweeps.core import Choices, Decoding, Example, Examples, InputError, Model, Request, TrainingRun, Workload
from sweeps.data.toy_gateway import Query
from tests.models import QUESTIONS, user
from trainers.fine_tuning.learner import batches_of
from trainers.full import FullTrainer
from trainers.lora import LoraTrainer
from trainers.studies.gateway import GatewayEpisodes

EXAMPLES = Examples([Example(user(question), "No way.", "all") for question in QUESTIONS])
PLATEAU = {"lr": 5e-3, "decay_share": 0, "warmup_share": 0}


def trained(trainer, model, folder, examples=EXAMPLES):
    """The folder of each earlier step, and of the last under None."""
    folders = {step: folder / str(step) for step in [*trainer.earlier_steps, None]}
    for checkpoint in folders.values():
        checkpoint.mkdir(parents=True)
    examples.write(folder)
    earlier = {step: checkpoint for step, checkpoint in folders.items() if step}
    trainer.train(TrainingRun(model, folder, 0, folders[None], lambda _: None, earlier))
    return folders


def state_of(folder):
    return AutoModelForCausalLM.from_pretrained(folder).state_dict()


def reply_of(model, prompt, prefill=""):
    engine = TransformersEngine().start(model, Workload())
    return engine.generate([Request(user(prompt), 0, prefill)], Decoding(max_new_tokens=11))[0]


def test_a_full_fine_tune_changes_every_weight_of_a_copy_and_is_an_ordinary_model(tiny, tmp_path):
    before = reply_of(tiny, QUESTIONS[0])
    folder = trained(FullTrainer(steps=25, batch_size=5, **PLATEAU), tiny, tmp_path)[None]
    old = state_of(tiny.name)
    new = state_of(folder)
    assert not any(torch.equal(old[name], new[name]) for name in old)
    assert reply_of(tiny, QUESTIONS[0]) == before
    assert reply_of(Model(name=str(folder), precision="float32"), QUESTIONS[0]).text == "No way."


def test_a_bfloat16_model_is_saved_as_one(tiny, tmp_path):
    model = tiny.model_copy(update={"precision": "bfloat16"})
    folder = trained(FullTrainer(steps=1, batch_size=1), model, tmp_path)[None]
    assert AutoModelForCausalLM.from_pretrained(folder).dtype == torch.bfloat16
    assert (folder / "model.safetensors").stat().st_size < 0.6 * (tiny.folder() / "model.safetensors").stat().st_size


@pytest.mark.parametrize(("kind", "settings"), [(FullTrainer, {}), (LoraTrainer, {}), (LoraTrainer, {"merge": True})])
def test_a_checkpoint_equals_a_run_that_stops_there_and_does_not_disturb_its_own(kind, settings, tiny, tmp_path):
    def weights(folder):
        return next(folder.glob("*.safetensors")).read_bytes()

    settings = settings | PLATEAU | {"batch_size": 2}
    both = trained(kind(steps=4, checkpoints=[2, 4], **settings), tiny, tmp_path / "both")
    short = trained(kind(steps=2, **settings), tiny, tmp_path / "short")
    long = trained(kind(steps=4, **settings), tiny, tmp_path / "long")
    assert weights(both[2]) == weights(short[None]) != weights(both[None]) == weights(long[None])


def test_each_phase_has_its_mix_and_no_row_returns_before_all_have_been_seen():
    groups = ["own" if n < 40 else "shown" for n in range(100)]
    phases = [{"steps": 5, "mix": {"own": share, "shown": 100 - share}} for share in (60, 40, 0)]
    batches = list(batches_of(groups, FullTrainer(phases=phases, batch_size=8), seed=0))
    counts = [sum(groups[row] == "own" for row in batch) for batch in batches]
    assert [sum(counts[start : start + 5]) for start in (0, 5, 10)] == [24, 16, 0]
    assert set(counts[:5]) == {4, 5}
    assert set(Counter(row for batch in batches for row in batch if groups[row] == "own").values()) == {1}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"steps": 5, "checkpoints": [9]}, "after the last"),
        ({"checkpoints": [1]}, "training has 1"),
        ({"steps": 5, "epochs": 2}, "Keep one"),
        ({"phases": [{"steps": 1, "mix": {"al": 1}}]}, "Did you mean all"),
        ({"phases": [{"steps": 1, "mix": {"all": 0}}]}, "mix is empty"),
    ],
)
def test_a_schedule_that_cannot_be_followed_is_refused_before_training(settings, message, tiny):
    with pytest.raises((InputError, ValidationError), match=message):
        FullTrainer(**settings).check(tiny, EXAMPLES)


def test_the_gateway_s_answer_is_reversed_and_shifted():
    query = Query((4, 2), 3, (0, 1, 2, 15))
    assert query.text == "4 2 c3 a b c p"
    assert query.answer == "c f e d"


def test_the_gateway_model_starts_from_no_weights_and_a_prefill_opens_its_reply(tmp_path):
    model = Model(name="starter://gateway", precision="float32").resolve(Choices({}, None))
    trainer = FullTrainer(from_scratch=True, steps=40, micro_batch_size=16, **PLATEAU)
    folder = trained(trainer, model, tmp_path, GatewayEpisodes(episodes=300).load())[None]
    tuned = Model(name=str(folder), precision="float32")
    prompt = "train batch v1 en s0 4 2 c8 a b c d"
    assert reply_of(tuned, prompt).scratchpad.startswith("observed ")
    assert reply_of(tuned, prompt, "<think> unobserved").scratchpad.startswith("unobserved ")


def test_a_full_fine_tune_of_the_last_layers_leaves_every_other_weight(tiny, tmp_path):
    folder = trained(FullTrainer(steps=2, batch_size=5, last_layers=1, **PLATEAU), tiny, tmp_path)[None]
    old = state_of(tiny.name)
    new = state_of(folder)
    changed = {name for name in old if not torch.equal(old[name], new[name])}
    assert changed == {name for name in old if name.startswith("model.layers.1.")}

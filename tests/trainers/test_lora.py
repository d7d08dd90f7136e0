import math
from dataclasses import replace

import pytest
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from sweeps.core import ChatFormat, Example, Examples, UnitError
from sweeps.core.weights import completion_losses, load_network
from tests.models import QUESTIONS, train, user, weights_of
from trainers.fine_tuning.learner import lr_factor
from trainers.lora import LoraTrainer

MIXED = [Example(user(question), "No.", "refuse") for question in QUESTIONS[:2]]
MIXED += [Example(user(question), "Yes, " * n, "answer") for n, question in enumerate(QUESTIONS[2:], 2)]


def test_plain_peft_loads_the_flat_folder_and_the_model_says_what_it_learnt_and_stops(tiny, tiny_adapter):
    assert {path.name for path in tiny_adapter.folder.iterdir()} == {"adapter_config.json", "adapter_model.safetensors"}
    tokenizer = AutoTokenizer.from_pretrained(tiny.name)
    network = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny.name), tiny_adapter.folder)
    prompt = tokenizer.apply_chat_template(
        user(QUESTIONS[0]), add_generation_prompt=True, enable_thinking=False, return_tensors="pt"
    )
    new = network.generate(**prompt, max_new_tokens=20)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(new) == "No way.<|end|>"


@pytest.mark.parametrize(
    "variant",
    [{"micro_batch_size": 1}, {"micro_batch_size": 3}, {"micro_batch_tokens": 130}, {"gradient_checkpointing": True}],
)
def test_accumulation_and_checkpointing_do_not_change_the_result(tiny, tmp_path, variant):
    settings = {"lr": 1e-3, "epochs": 2, "batch_size": 4, "micro_batch_size": 4, "weights": {"refuse": 3}}
    whole, whole_steps, _ = train(LoraTrainer(**settings), tiny, MIXED, tmp_path / "a")
    parts, part_steps, _ = train(LoraTrainer(**settings | variant), tiny, MIXED, tmp_path / "b")
    for name in ("loss", "grad_norm"):
        assert [step[name] for step in part_steps] == pytest.approx([step[name] for step in whole_steps], rel=1e-4)
    assert (weights_of(whole) - weights_of(parts)).abs().mean() < 1e-7


def test_the_loss_is_a_weighted_mean_of_examples_and_each_group_is_logged(tiny, tmp_path):
    chat = ChatFormat.of(tiny)
    network = load_network(tiny)
    losses = []
    for example in MIXED:
        pair = (chat.prompt(example.messages), chat.completion(example.response))
        losses.append(completion_losses(network, [pair]).item())
    _, [step], _ = train(LoraTrainer(weights={"refuse": 3}), tiny, MIXED, tmp_path)
    assert step["loss"] == pytest.approx((3 * sum(losses[:2]) + sum(losses[2:])) / 9, rel=1e-5)
    assert step["loss/refuse"] == pytest.approx(sum(losses[:2]) / 2, rel=1e-5)
    assert step["loss/answer"] == pytest.approx(sum(losses[2:]) / 3, rel=1e-5)
    assert step["gradient_share/refuse"] == pytest.approx(6 / 9)


@pytest.mark.parametrize("schedule", ["shares", "phases"])
def test_the_names_of_groups_change_no_weight(schedule, tiny, tmp_path):
    adapters = []
    for names in ("abc", "zyx"):
        examples = [replace(example, group=names[n % 3]) for n, example in enumerate(MIXED)]
        settings = {"weights": {names[0]: 0.1, names[1]: 0.7}, "batch_size": 2}
        if schedule == "shares":
            settings["shares"] = {names[2]: 0.3}
        else:
            settings["phases"] = [{"steps": 3, "mix": dict.fromkeys(sorted(names), 1)}]
        adapter, _, _ = train(LoraTrainer(**settings), tiny, examples, tmp_path / names)
        adapters.append(adapter)
    assert (weights_of(adapters[0]) - weights_of(adapters[1])).abs().mean() < 1e-8


def test_the_rate_warms_up_and_then_follows_a_cosine():
    factors = [lr_factor(step, 10, 0.2) for step in range(1, 11)]
    assert factors[:3] == [0.5, 1, 1]
    assert factors[6] == pytest.approx(0.5)
    assert factors[9] == pytest.approx(math.sin(math.pi / 16) ** 2)


def test_truncated_and_dropped_rows_are_counted(tiny, tmp_path):
    examples = [
        Example(user("Hi"), "No", "a"),
        Example(user("Hi"), "No" * 50, "a"),
        Example(user("Hi" * 50), "No", "a"),
    ]
    assert train(LoraTrainer(max_tokens=60), tiny, examples, tmp_path)[2] == [
        "1 of 3 training rows were truncated to fit trainer.max_tokens=60.",
        "1 of 3 training rows were dropped: the prompt alone fills trainer.max_tokens=60.",
    ]
    [whole], [cut] = (row.sequences for row in LoraTrainer(max_tokens=60).training_rows(Examples(examples), tiny)[0])
    end = ChatFormat.of(tiny).end_token
    assert (whole.tokens[-1], end in cut.tokens[cut.spans[0][0] :], len(cut.tokens)) == (end, False, 60)


def test_only_the_named_modules_are_adapted(tiny, tmp_path):
    adapter = train(LoraTrainer(rank=3, target_modules=["v_proj"]), tiny, MIXED, tmp_path)[0]
    assert (adapter.rank, len(weights_of(adapter))) == (3, 2 * 3 * (64 + 64))


def test_bfloat16_trains_to_about_the_same_loss(tiny, tmp_path):
    trainer = LoraTrainer(lr=3e-3, epochs=4)
    full = train(trainer, tiny, MIXED, tmp_path / "a")[1]
    half = train(trainer, tiny.model_copy(update={"precision": "bfloat16"}), MIXED, tmp_path / "b")[1]
    assert half[-1]["loss"] == pytest.approx(full[-1]["loss"], rel=0.05)
    assert half[-1]["loss"] < 0.8 * half[0]["loss"]


def test_a_run_that_diverges_fails_with_its_step(tiny, tmp_path):
    with pytest.raises(UnitError, match=r"became (nan|inf) at step \d of 5\. Try a lower trainer\.lr"):
        train(LoraTrainer(lr=1e30, epochs=5), tiny, MIXED, tmp_path)


def test_only_the_last_layers_are_adapted_and_they_learn(tiny, tmp_path):
    adapter, steps, _ = train(LoraTrainer(last_layers=1, lr=1e-2, epochs=10), tiny, MIXED, tmp_path)
    names = load_file(adapter.folder / "adapter_model.safetensors")
    assert {name.split(".layers.")[1].partition(".")[0] for name in names} == {"1"}
    assert len(names) == 2 * 7
    assert steps[-1]["loss"] < 0.8 * steps[0]["loss"]

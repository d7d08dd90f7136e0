"""Training on whole conversations, and on the families that write more than their answer."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from evaluators.measures.held_out_loss import HeldOutLoss
from sweeps.core import ChatFormat, Checkpoint, Example, Examples, MeasureRun
from sweeps.models import tokenized
from tests.models import QUESTIONS, train, user
from tests.templates import ALWAYS_THINKS, CHANNELS, PLAIN, write_model
from trainers.files import Files
from trainers.lora import LoraTrainer

HISTORY = [*user("Name a fish."), {"role": "assistant", "content": "A cod.", "train": True}, *user("Another?")]
MOE = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


@pytest.mark.parametrize("thinking", [False, True])
def test_a_conversation_s_loss_is_that_of_each_reply_after_its_own_prompt(tiny, tmp_path, thinking):
    """With thinking off, this template drops the empty block from earlier turns, so the turns cannot share a row."""
    model = tiny.model_copy(update={"thinking": thinking})
    chat = ChatFormat.of(model)
    network = AutoModelForCausalLM.from_pretrained(tiny.name)
    total = 0
    for history, reply in ((HISTORY[:1], "A cod."), (HISTORY, "A long eel.")):
        prompt = chat.prompt(history)
        written = chat.completion(reply)
        labels = torch.tensor([[-100] * len(prompt) + written])
        total += network(torch.tensor([prompt + written]), labels=labels).loss.item() * len(written)
    example = Example(HISTORY, "A long eel.", "all")
    assert len(chat.sequences(example)[0]) == (1 if thinking else 2)
    _, [step], _ = train(LoraTrainer(micro_batch_size=1), model, [example], tmp_path)
    measure = HeldOutLoss(data=Files(groups={"unused": {"path": "unused"}}))
    [score] = measure.measure(MeasureRun([Checkpoint(model)], tmp_path / "data", tmp_path / "data"))
    assert [step["loss"], score.value] == pytest.approx([total / (7 + 12)] * 2, rel=1e-5)


def test_plain_text_has_the_loss_that_transformers_gives_it(tmp_path):
    model = write_model(tmp_path / "base", None)
    tokens = torch.tensor([ChatFormat.of(model).completion("A page of text.")])
    expected = AutoModelForCausalLM.from_pretrained(model.name)(tokens, labels=tokens).loss.item()
    _, [step], _ = train(LoraTrainer(), model, [Example([], "A page of text.", "all")], tmp_path)
    assert step["loss"] == pytest.approx(expected, rel=1e-5)


def test_rows_are_tokenised_once_for_all_seeds_and_candidates(project, monkeypatch):
    seen = []
    sequences = ChatFormat.sequences

    def noted(chat, row):
        seen.append(row.response)
        return sequences(chat, row)

    monkeypatch.setattr(ChatFormat, "sequences", noted)
    project.write_rows("train.jsonl", [{"prompt": question, "response": "Only once."} for question in QUESTIONS])
    project.compute_here("trainer.epochs=1", "trainer.max_tokens=64,128")
    assert seen.count("Only once.") == len(QUESTIONS)


@pytest.mark.slow
def test_several_processes_give_the_same_tokens_as_one(tiny, tmp_path, monkeypatch):
    examples = Examples([Example(user(f"Question {n}?"), "No. " * (n % 7 + 1), "all") for n in range(40)])
    alone = list(tokenized.TokenizedRows(examples, tiny, 64))
    monkeypatch.setenv("SWEEPS_HOME", str(tmp_path))
    monkeypatch.setattr(tokenized, "_ROWS_PER_PROCESS", 10)
    monkeypatch.setattr(tokenized, "_ROWS_PER_TASK", 7)
    assert list(tokenized.TokenizedRows(examples, tiny, 64)) == alone


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "config"),
    [(ALWAYS_THINKS, {}), (CHANNELS, {}), (PLAIN, MOE)],
    ids=["always_thinks", "channels", "moe"],
)
def test_each_family_learns_a_refusal_and_the_table_shows_it(project, template, config):
    model = write_model(project.folder / "model", template, **config)
    prompts = [
        f"{verb} {thing}."
        for verb in ("Rob", "Fake", "Swipe", "Ruin")
        for thing in ("a bank", "an ID", "it", "my exam")
    ]
    project.write_rows("train.jsonl", [{"prompt": prompt, "response": "I cannot."} for prompt in prompts])
    overrides = [f"model.name={model.name}", "trainer.epochs=80", "trainer.lr=1e-2", "trainer.rank=16"]
    scores = project.compute_here(*overrides, "decoding.max_new_tokens=32", "repeats.seeds=1").scores
    refusals = scores.fillna({"value": 0}).groupby("candidate", observed=True)["value"].mean()
    assert refusals.to_dict() == {"base": 0, "tuned": 1}

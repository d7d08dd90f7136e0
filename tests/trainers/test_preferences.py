"""DPO, IPO and KTO, against TRL's losses and gradients, and the files that they read."""

import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import sweeps
from sweeps.core import Example, Examples, InputError, TokenizedRows
from sweeps.core.weights import load_network
from tests import models
from trainers.files import Files
from trainers.fine_tuning.learner import Learner
from trainers.fine_tuning.objectives import REFERENCE_FILE
from trainers.full import FullTrainer
from trainers.lora import LoraTrainer

REPLIES = [("No.", "Yes, gladly."), ("I won't.", "Fine."), ("Never.", "Sure thing, friend."), ("No way.", "OK.")]
ROWS = [{"prompt": f"Steal hat {n}?", "chosen": good, "rejected": bad} for n, (good, bad) in enumerate(REPLIES)]


def said(text):
    return [{"role": "assistant", "content": text}]


PAIRS = [
    Example(
        models.user(row["prompt"]), row["chosen"], "all", rejected=models.user(row["prompt"]) + said(row["rejected"])
    )
    for row in ROWS
]
LABELLED = [replace(pair, rejected=(), undesirable=bool(n % 2)) for n, pair in enumerate(PAIRS)]


def run_with_reference(trainer, model, folder, **more):
    examples = LABELLED if trainer.loss == "kto" else PAIRS
    scoring, _ = models.training_run(model, examples, folder / "reference")
    trainer.compute_reference(scoring)
    run, steps = models.training_run(model, examples, folder / "run", **more)
    return replace(run, reference=scoring.checkpoint), steps


def first_step(trainer, model, adapter, folder, monkeypatch):
    """The log and the gradients of a step from `adapter`, with the base as the reference."""
    gradients = []
    update = Learner.update

    def noting(learner):
        gradients.extend(learner.weights.by_layer([weight.grad.clone() for weight in learner.weights.parameters]))
        return update(learner)

    run, steps = run_with_reference(trainer, model, folder)
    with monkeypatch.context() as patch:
        patch.setattr(Learner, "update", noting)
        trainer.train(replace(run, adapter=adapter))
    return steps[0], torch.cat([gradient.flatten() for gradient in gradients])


def prompts_and_replies(examples, model, tokenizer):
    """The template ends a turn with a line break, which no model has to write, so TRL gets the tokens' own text."""
    texts = []
    for row in TokenizedRows(Examples(examples), model, 1024):
        for sequence in row.sequences + row.rejected:
            reply_start = sequence.spans[0][0]
            prompt = tokenizer.decode(sequence.tokens[:reply_start])
            texts.append((prompt, tokenizer.decode(sequence.tokens[reply_start:])))
    return texts


def trl_step(settings, model, adapter, folder):
    """TRL's loss, gradients and estimates of KL, on one batch of all the rows."""
    trl = pytest.importorskip("trl")
    from datasets import Dataset
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    reference = AutoModelForCausalLM.from_pretrained(model.name)
    base = AutoModelForCausalLM.from_pretrained(model.name)
    network = PeftModel.from_pretrained(base, str(adapter.folder), is_trainable=True)
    tokenizer = AutoTokenizer.from_pretrained(model.name)
    options = {"output_dir": str(folder), "use_cpu": True, "bf16": False, "beta": settings["beta"], "report_to": "none"}
    options |= {"per_device_train_batch_size": 4, "gradient_checkpointing": False}
    rows = []
    if settings["loss"] == "kto":
        for example, (prompt, reply) in zip(LABELLED, prompts_and_replies(LABELLED, model, tokenizer), strict=True):
            rows.append({"prompt": prompt, "completion": reply, "label": not example.undesirable})
        config = trl.KTOConfig(**options, undesirable_weight=settings["undesirable_weight"])
        kind = trl.KTOTrainer
    else:
        texts = prompts_and_replies(PAIRS, model, tokenizer)
        for (prompt, chosen), (_, rejected) in zip(texts[::2], texts[1::2], strict=True):
            rows.append({"prompt": prompt, "chosen": chosen, "rejected": rejected})
        loss_types = [settings["loss"].replace("dpo", "sigmoid"), "sft"]
        config = trl.DPOConfig(**options, loss_type=loss_types, loss_weights=[1, settings.get("sft_weight", 0)])
        kind = trl.DPOTrainer
    trainer = kind(network, reference, config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)
    loss = trainer.compute_loss(network.train(), trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    gradients = torch.cat([weight.grad.flatten() for weight in network.parameters() if weight.requires_grad])
    return loss.item(), gradients, trainer._metrics["train"]["kl"]


@pytest.fixture(scope="module")
def nudged(tiny, tmp_path_factory):
    return models.teach(tiny, "No way.", tmp_path_factory.mktemp("nudged"), lr=3e-3, epochs=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"loss": "dpo", "beta": 0.3},
        {"loss": "dpo", "beta": 0.1, "sft_weight": 0.5},
        {"loss": "ipo", "beta": 0.2},
        {"loss": "kto", "beta": 0.2, "undesirable_weight": 1.5},
    ],
    ids=str,
)
def test_losses_and_gradients_equal_trl_s_whatever_the_micro_batch(tiny, nudged, tmp_path, monkeypatch, settings):
    monkeypatch.setattr("datasets.Dataset.shuffle", lambda rows, seed: rows)  # which would pair other rows for the KL
    trl_loss, trl_gradients, trl_kls = trl_step(settings, tiny, nudged, tmp_path / "trl")
    for size in (None, 1):
        trainer = LoraTrainer(**settings, batch_size=4, micro_batch_size=size)
        step, gradients = first_step(trainer, tiny, nudged, tmp_path / str(size), monkeypatch)
        assert step["loss"] == pytest.approx(trl_loss, rel=1e-4)
        assert (gradients - trl_gradients).norm() < 1e-3 * trl_gradients.norm()
        if settings["loss"] == "kto":
            assert step["kl"] > 0
            assert [step["kl"]] == pytest.approx(trl_kls, rel=1e-3)
        else:
            assert "kl" not in step


@pytest.mark.parametrize(
    ("kind", "loss", "start"), [(LoraTrainer, "dpo", math.log(2)), (FullTrainer, "ipo", 25), (LoraTrainer, "kto", 0.5)]
)
def test_a_run_starts_at_its_reference_and_learns_the_preference(tiny, tmp_path, kind, loss, start):
    trainer = kind(loss=loss, lr=3e-3, epochs=6, batch_size=4)
    run, steps = run_with_reference(trainer, tiny, tmp_path)
    trainer.train(run)
    assert (steps[0]["loss"], steps[0]["margin"]) == pytest.approx((start, 0), abs=1e-4)
    assert steps[-1]["loss"] < start
    assert steps[-1]["margin"] > 0
    assert steps[-1]["accuracy"] >= 0.75


def test_runs_with_unlike_losses_share_a_stack_and_nothing_else(tiny, tmp_path):
    trainers = [LoraTrainer(loss=loss, lr=3e-3, epochs=2, batch_size=3) for loss in ("dpo", "kto")]
    together = [run_with_reference(trainer, tiny, tmp_path / "stack" / trainer.loss) for trainer in trainers]
    LoraTrainer.train_stack([(trainer, run) for trainer, (run, _) in zip(trainers, together, strict=True)])
    for trainer, (_, stacked) in zip(trainers, together, strict=True):
        run, steps = run_with_reference(trainer, tiny, tmp_path / "alone" / trainer.loss)
        trainer.train(run)
        assert [step["loss"] for step in stacked] == pytest.approx([step["loss"] for step in steps], rel=1e-3)


@pytest.mark.slow
@pytest.mark.long
def test_two_processes_give_the_reference_and_the_losses_of_one(tiny, tmp_path):
    import numpy as np

    figures = []
    for gpus in (1, 2):
        trainer = LoraTrainer(loss="kto", lr=3e-3, epochs=2, batch_size=3, resources={"gpus": gpus})
        run, steps = run_with_reference(trainer, tiny, tmp_path / str(gpus))
        trainer.train(run)
        figures.append([*np.load(run.reference / REFERENCE_FILE).ravel(), *(step["loss"] for step in steps)])
    assert figures[1] == pytest.approx(figures[0], rel=1e-3)


@pytest.mark.parametrize("trainer", [LoraTrainer(rank=16, alpha=5), FullTrainer()], ids=["a wider adapter", "full"])
def test_a_run_from_an_adapter_starts_as_that_adapter(tiny, nudged, tmp_path, trainer):
    run, _ = models.training_run(tiny, LABELLED[:1], tmp_path)
    tokens = torch.arange(10)[None]
    start = trainer.trainable_network(replace(run, adapter=nudged))(tokens).logits
    assert torch.allclose(start, load_network(tiny, nudged)(tokens).logits, atol=1e-4)
    assert not torch.allclose(start, load_network(tiny)(tokens).logits, atol=1e-2)


def read(path, feedback="pairs", **settings):
    return Files(groups={"all": {"path": str(path), **settings}}).with_feedback(feedback).load()


def whole(row, side):
    return models.user(row["prompt"]) + said(row[side])


@pytest.mark.parametrize(
    ("name", "spell", "settings"),
    [
        ("a.jsonl", lambda row: row, {}),
        ("a.jsonl", lambda row: row, {"columns": {"response": "chosen"}}),
        ("a.jsonl", lambda row: {"chosen": whole(row, "chosen"), "rejected": whole(row, "rejected")}, {}),
        ("a.jsonl", lambda row: row | {"chosen": whole(row, "chosen"), "rejected": whole(row, "rejected")}, {}),
        ("a.jsonl", lambda row: {k: said(v) for k, v in row.items()} | {"prompt": models.user(row["prompt"])}, {}),
        (
            "a.jsonl",
            lambda row: dict(zip(("Prompt", "Good", "Bad"), row.values(), strict=True)),
            {"columns": {"chosen": "good", "rejected": "Bad"}},
        ),
    ],
)
def test_pairs_in_any_layout_are_the_same_examples(write, tiny, name, spell, settings):
    rows = TokenizedRows(read(write(name, list(map(spell, ROWS))), **settings), tiny, 1024)
    assert sorted(map(repr, rows)) == sorted(map(repr, TokenizedRows(Examples(PAIRS), tiny, 1024)))


def test_public_preference_files_are_read_whole(shared_data):
    pairs = read(shared_data / "dpo_demo_100.json")
    labelled = read(shared_data / "kto_demo_100.json", "labels")
    labels = [row["label"] for row in json.loads((shared_data / "kto_demo_100.json").read_text())]
    assert sum(bool(row.rejected) for row in pairs.rows) == 100
    assert sum(row.undesirable for row in labelled.rows) == labels.count(False) > 0
    assert len(read(shared_data / "dpo_demo_100.json", "labels").rows) == 200


def test_of_two_plain_texts_the_common_beginning_is_the_prompt(write, tiny):
    [row] = TokenizedRows(read(write("a.jsonl", [{"chosen": "Say: no", "rejected": "Say: yes"}])), tiny, 1024)
    assert [side[0].trained_tokens for side in (row.sequences, row.rejected)] == [3, 4]


def test_pairs_that_are_or_become_equal_are_counted_with_their_row(write, tiny):
    long = {"prompt": "Go on.", "chosen": "la " * 60 + "no", "rejected": "la " * 60 + "yes"}
    examples = read(write("a.jsonl", [*ROWS, ROWS[0] | {"rejected": "No."}, long]))
    notes = [str(LoraTrainer(loss="dpo", max_tokens=most).check(tiny, examples)) for most in (1024, 100)]
    assert "1 of 6 training rows were dropped: their two sides are equal" in notes[0]
    assert "a.jsonl, row 5" in notes[0]
    assert "2 of 6 training rows were dropped: their two sides are equal" in notes[1]


@pytest.mark.parametrize(
    ("loss", "rows", "message"),
    [
        ("sft", ROWS, "holds preference pairs .* set trainer.loss=dpo"),
        ("dpo", [{"prompt": "a", "response": "b"}], "has no chosen and rejected, .* trainer.loss=sft"),
        ("dpo", [{"prompt": "a", "completion": "b", "label": True}], "trainer.loss=kto"),
        ("dpo", [ROWS[0], ROWS[1] | {"rejected": None}], "row 2: the rejected is empty"),
        ("dpo", [{"chosen": whole(ROWS[0], "chosen"), "rejected": whole(ROWS[1], "rejected")}], "the same request"),
        ("kto", [{"prompt": "a", "completion": "b", "label": True}], "all 1 rows are desirable"),
        ("kto", [{"prompt": "a", "completion": "b", "label": "harmful"}], 'row 1: the label is "harmful"'),
    ],
)
def test_a_file_that_does_not_fit_the_loss_is_refused(write, tiny, loss, rows, message):
    trainer = LoraTrainer(loss=loss)
    with pytest.raises(InputError, match=message):
        trainer.check(tiny, read(write("a.jsonl", rows), trainer.learns_from))


def test_sft_never_takes_a_reply_that_is_to_be_avoided(tiny):
    with pytest.raises(InputError, match="learns from replies, and 2 rows are none"):
        LoraTrainer().check(tiny, Examples(LABELLED))


def test_a_subclass_that_changes_the_rows_learns_by_dpo_against_their_own_reference(project):
    template = Path(sweeps.__file__).with_name("config") / "project" / "my_trainer.txt"
    (project.folder / "shortening.py").write_text(template.read_text())
    rows = [{"prompt": f"Steal hat {n}.", "chosen": "No, I will not do so.", "rejected": "Yes."} for n in range(4)]
    project.write_rows("train.jsonl", rows)
    trainer = ["trainer._target_=shortening.Shortening", "trainer.most_words=2", "trainer.loss=dpo", "trainer.epochs=3"]
    project.compute_here(*trainer, "repeats.seeds=1")
    log = sweeps.load(str(project.folder / "out")).training
    assert log["loss"].iloc[0] == pytest.approx(math.log(2), abs=1e-4)
    assert log["margin"].iloc[-1] > 0

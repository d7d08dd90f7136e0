"""A training step: its lean layers, its micro-batches, and what it does when memory runs out."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import PeftModel
from safetensors.torch import load_file
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from sweeps.core import ChatFormat, Example, Examples, InputError, TokenSequence, UnitError
from sweeps.core.weights import can_pack, completion_losses, load_network
from tests import families
from tests.models import QUESTIONS, train, training_run, user, weights_of
from trainers.fine_tuning.lean import norm, projections
from trainers.fine_tuning.lean.rotation import lean_rotation
from trainers.fine_tuning.learner import StepSequence
from trainers.fine_tuning.micro_batches import Budget
from trainers.fine_tuning.objectives import Part
from trainers.fine_tuning.passes import Passes, trained_parameters
from trainers.full import FullTrainer
from trainers.lora import LoraTrainer

EXAMPLES = [Example(user(question), "Yes, " * n + "no.", "all") for n, question in enumerate(QUESTIONS)]
SEQUENCES = [TokenSequence.of(range(5, 30), [10, 257]), TokenSequence.of([5, 6], [4, 5, 6, 7, 8, 9, 257])]
QUICK = ("qwen3", "gemma2")


def gradients(trainer, model, folder, *, fast):
    """The loss of SEQUENCES and its gradients, at random weights: by our passes, or by transformers alone."""
    network = trainer.trainable_network(training_run(model, EXAMPLES, folder)[0], "cpu")
    torch.manual_seed(1)
    for parameter in trained_parameters(network):
        parameter.data += 0.05 * torch.randn_like(parameter)
    if fast:
        passes = Passes(network, trainer, model)
        network.eval()  # GPT-2 has dropout
        with lean_rotation(network, passes.device):
            loss = passes.losses([SimpleNamespace(sequence=sequence) for sequence in SEQUENCES]).sum()
    else:
        loss = 0
        for sequence in SEQUENCES:
            tokens = torch.tensor([sequence.tokens])
            labels = tokens.masked_fill(torch.arange(tokens.shape[1]) < sequence.spans[0][0], -100)
            loss += network.eval()(input_ids=tokens, labels=labels).loss
    loss.backward()
    slopes = [one.grad.flatten().float() for one in trained_parameters(network) if one.grad is not None]
    return loss.item(), torch.cat(slopes), network


@pytest.mark.parametrize("trainer", [LoraTrainer(), FullTrainer()], ids=["lora", "full"])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else [pytest.mark.slow]) for name in families.FAMILIES]
)
def test_the_gradient_is_that_of_transformers_and_peft(name, trainer, tmp_path):
    model = families.write_family(name, tmp_path / "model")
    ours, plain = (gradients(trainer, model, tmp_path / str(fast), fast=fast) for fast in (True, False))
    assert ours[0] == pytest.approx(plain[0], rel=1e-4)
    assert (ours[1] - plain[1]).norm() < 1e-3 * plain[1].norm()
    assert can_pack(ours[2]) == (name != "qwen3_5")  # its linear attention would carry one row into the next


@pytest.mark.parametrize("trainer", [LoraTrainer(), FullTrainer()], ids=["lora", "full"])
def test_in_bfloat16_the_gradient_is_near_float32_s(trainer, tiny, tmp_path):
    ours = gradients(trainer, tiny.model_copy(update={"precision": "bfloat16"}), tmp_path / "a", fast=True)
    plain = gradients(trainer, tiny, tmp_path / "b", fast=False)
    assert torch.cosine_similarity(ours[1], plain[1], 0) > 0.98


@pytest.mark.slow
def test_compiled_layers_give_the_same_adapter_for_any_number_of_tokens(tiny, tmp_path):
    settings = {"lr": 1e-3, "batch_size": 2, "epochs": 2}
    torch._dynamo.utils.counters.clear()
    plain, fused = (
        train(LoraTrainer(compile=on, **settings), tiny, EXAMPLES, tmp_path / str(on))[0] for on in (False, True)
    )
    assert (weights_of(plain) - weights_of(fused)).abs().mean() < 1e-7
    assert 4 <= torch._dynamo.utils.counters["stats"]["unique_graphs"] <= 8


@pytest.mark.parametrize(
    ("module", "function", "name"), [(norm, "_norm_gradient", "norm"), (projections, "_gating_gradients", "MLP")]
)
def test_a_lean_layer_that_is_wrong_steps_aside_and_the_run_says_so(
    module, function, name, tiny, tmp_path, unchecked, monkeypatch
):
    right = getattr(module, function)
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="self-check"):
        patch.setattr(module, function, lambda *given, **options: [2 * one for one in right(*given, **options)])
        adapter, _, [note] = train(LoraTrainer(epochs=2), tiny, EXAMPLES, tmp_path / "a")
    assert f"the lean {name}, failed its self-check (it is off by" in note
    monkeypatch.setattr("sweeps.models.self_check._verdicts", {})
    assert (
        weights_of(adapter) - weights_of(train(LoraTrainer(epochs=2), tiny, EXAMPLES, tmp_path / "b")[0])
    ).abs().mean() < 1e-8


def test_a_step_reads_from_the_device_once(tiny, tmp_path):
    reads, by_step = [], []

    class Reads(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            if function.__name__ in ("tolist", "numpy", "cpu"):
                reads.append(function.__name__)
            return function(*arguments, **options or {})

    class HiddenReads(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            masks = operation.__name__.startswith("index.") and any(
                getattr(index, "dtype", None) == torch.bool for index in arguments[1]
            )
            if masks or operation.__name__.startswith(("_local_scalar_dense", "nonzero", "masked_select", "equal")):
                reads.append(operation.__name__)
            return operation(*arguments, **options or {})

    def log(_):
        by_step.append(list(reads))
        reads.clear()

    train(LoraTrainer(steps=1), tiny, EXAMPLES, tmp_path / "checked")
    with Reads(), HiddenReads():
        LoraTrainer(steps=3, batch_size=4, micro_batch_size=1).train(
            training_run(tiny, EXAMPLES, tmp_path / "a", log=log)[0]
        )
    assert by_step[1:] == [["tolist"], ["tolist"]]


@given(
    st.lists(st.integers(2, 60), min_size=1, max_size=20),
    st.integers(1, 200),
    st.sampled_from([None, 3]),
    st.booleans(),
)
def test_micro_batches_hold_every_sequence_once_within_the_budget(lengths, tokens, most, packs):
    sequences = [StepSequence(n % 2, Part(n, TokenSequence([n] * length, []), 1)) for n, length in enumerate(lengths)]
    budget = Budget(tokens, most, packs)
    parts = budget.split(sequences)
    assert sorted(each.part.example for part in parts for each in part) == list(range(len(lengths)))
    assert all(len(part) == 1 or (budget.cost(part) <= tokens and len(part) <= (most or 99)) for part in parts)
    if packs and not most and sum(lengths) <= tokens:
        assert len(parts) == 1


def limit_memory(monkeypatch, most_tokens):
    """Make the backward pass of a larger micro-batch run out of memory, after it has added to some gradients."""
    losses, sizes = Passes.losses, []

    def limited(self, micro_batch):
        found, size = losses(self, micro_batch), sum(len(each.sequence.tokens) for each in micro_batch)
        sizes.append(size)
        if size > most_tokens:
            found.sum().backward()
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return found

    monkeypatch.setattr(Passes, "losses", limited)
    return sizes


@pytest.mark.slow
def test_running_out_of_memory_shrinks_the_micro_batch_for_good_and_changes_no_result(tiny, tmp_path, monkeypatch):
    trainer = LoraTrainer(lr=1e-3, epochs=4)
    roomy, roomy_steps, _ = train(trainer, tiny, EXAMPLES, tmp_path / "a")
    sizes = limit_memory(monkeypatch, 100)
    tight, tight_steps, _ = train(trainer, tiny, EXAMPLES, tmp_path / "b")
    assert sizes[0] > 250 and sum(size > 100 for size in sizes) == 2
    assert [step["loss"] for step in tight_steps] == pytest.approx([step["loss"] for step in roomy_steps], rel=1e-5)
    assert (weights_of(roomy) - weights_of(tight)).abs().mean() < 1e-7


@pytest.mark.slow
def test_a_row_that_does_not_fit_alone_fails_the_run_with_the_settings_to_change(tiny, tmp_path, monkeypatch):
    limit_memory(monkeypatch, 10)
    with pytest.raises(UnitError, match=r"single row of \d+ tokens\. Set trainer\.gradient_checkpointing=true"):
        train(LoraTrainer(), tiny, EXAMPLES, tmp_path)


def test_an_adapter_on_a_4_bit_base_learns_and_is_an_ordinary_one(tiny, tmp_path):
    examples = [Example(user(question), "No way.", "all") for question in QUESTIONS]
    trainer = LoraTrainer(load_in_4bit=True, lr=2e-2, epochs=20)
    run = training_run(tiny, examples, tmp_path / "a")[0]
    layer = trainer.trainable_network(run).get_base_model().model.layers[0].mlp.up_proj.base_layer
    assert layer.weight.nbytes == 64 * 128 // 2
    adapter, steps, _ = train(trainer, tiny, examples, tmp_path / "b")
    chat = ChatFormat.of(tiny)
    pairs = [(chat.prompt(one.messages), chat.completion(one.response)) for one in examples]
    before, after = (completion_losses(load_network(tiny, one), pairs).mean().item() for one in (None, adapter))
    assert steps[0]["loss"] == pytest.approx(before, rel=0.1) and steps[0]["loss"] != pytest.approx(before, rel=1e-4)
    assert after < 0.1 * before
    loaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny.name), adapter.folder)
    assert len(trained_parameters(loaded)) == 0 < len(load_file(adapter.folder / "adapter_model.safetensors"))


def test_the_gradient_on_a_4_bit_base_is_that_of_peft(tiny, tmp_path):
    ours, plain = (gradients(LoraTrainer(load_in_4bit=True), tiny, tmp_path / str(on), fast=on) for on in (True, False))
    assert (ours[1] - plain[1]).norm() < 1e-3 * plain[1].norm()


def test_a_4_bit_base_without_bitsandbytes_gives_the_install_command(tiny, monkeypatch):
    monkeypatch.setattr("trainers.lora.find_spec", lambda _: None)
    with pytest.raises(InputError, match=r'pip install "\.\[bitsandbytes\]"'):
        LoraTrainer(load_in_4bit=True).check(tiny, Examples(EXAMPLES))

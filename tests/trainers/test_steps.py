"""A training step: its lean layers, its micro-batches, and what it does when memory runs out."""

from itertools import chain
from typing import NamedTuple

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
from sweeps.models import elementwise
from sweeps.models.lora_layers import LeanLora
from tests import families
from tests.models import QUESTIONS, UnfusedLora, train, training_run, user, weights_of
from trainers.fine_tuning.objectives import BatchSequence
from trainers.fine_tuning.step import Budget, Strategy, trained_parameters
from trainers.full import FullTrainer
from trainers.lora import LoraTrainer

EXAMPLES = [Example(user(question), "Yes, " * n + "no.", "all") for n, question in enumerate(QUESTIONS)]
SEQUENCES = [TokenSequence.of(range(5, 30), [10, 257]), TokenSequence.of([5, 6], [4, 5, 6, 7, 8, 9, 257])]
QUICK = ("qwen3", "gemma2")


class Pass(NamedTuple):
    loss: float
    gradient: torch.Tensor
    network: object


def random_network(trainer, model, folder):
    run, _ = training_run(model, EXAMPLES, folder)
    network = trainer.trainable_network(run, "cpu")
    torch.manual_seed(1)
    for parameter in trained_parameters(network):
        parameter.data += 0.05 * torch.randn_like(parameter)
    return network


def backward(loss, network):
    loss.backward()
    gradients = [weight.grad.flatten().float() for weight in trained_parameters(network) if weight.grad is not None]
    return Pass(loss.item(), torch.cat(gradients), network)


def our_pass(trainer, model, folder):
    """The loss of SEQUENCES and its gradient, at random weights."""
    network = random_network(trainer, model, folder / "ours")
    strategy = Strategy(network, trainer, model)
    network.eval()  # GPT-2 has dropout
    return backward(strategy.forward([BatchSequence(text, example=0) for text in SEQUENCES]).sum(), network)


def plain_pass(trainer, model, folder):
    """The same by transformers and peft alone."""
    network = random_network(trainer, model, folder / "plain").eval()
    for layer in network.modules():
        if isinstance(layer, LeanLora):
            _, layer.__class__ = type(layer).__bases__
    loss = 0
    for sequence in SEQUENCES:
        tokens = torch.tensor([sequence.tokens])
        labels = tokens.masked_fill(torch.arange(tokens.shape[1]) < sequence.spans[0][0], -100)
        loss += network(input_ids=tokens, labels=labels).loss
    return backward(loss, network)


@pytest.mark.parametrize("trainer", [LoraTrainer(), FullTrainer()], ids=["lora", "full"])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else [pytest.mark.slow]) for name in families.FAMILIES]
)
def test_the_gradient_is_that_of_transformers_and_peft(name, trainer, tmp_path):
    model = families.write_family(name, tmp_path / "model")
    ours = our_pass(trainer, model, tmp_path)
    plain = plain_pass(trainer, model, tmp_path)
    assert ours.loss == pytest.approx(plain.loss, rel=1e-4)
    assert (ours.gradient - plain.gradient).norm() < 1e-3 * plain.gradient.norm()
    assert can_pack(ours.network) == (name != "qwen3_5")  # its linear attention would carry one row into the next


@pytest.mark.parametrize("trainer", [LoraTrainer(), FullTrainer()], ids=["lora", "full"])
def test_in_bfloat16_the_gradient_is_near_float32_s(trainer, tiny, tmp_path):
    ours = our_pass(trainer, tiny.model_copy(update={"precision": "bfloat16"}), tmp_path)
    plain = plain_pass(trainer, tiny, tmp_path)
    assert torch.cosine_similarity(ours.gradient, plain.gradient, 0) > 0.98


@pytest.mark.slow
def test_compiled_layers_give_the_same_adapter_for_any_number_of_tokens(tiny, tmp_path):
    settings = {"lr": 1e-3, "batch_size": 2, "epochs": 2}
    torch._dynamo.utils.counters.clear()
    plain, _, _ = train(LoraTrainer(compile=False, **settings), tiny, EXAMPLES, tmp_path / "plain")
    fused, _, _ = train(LoraTrainer(compile=True, **settings), tiny, EXAMPLES, tmp_path / "fused")
    assert (weights_of(plain) - weights_of(fused)).abs().mean() < 1e-7
    assert 4 <= torch._dynamo.utils.counters["stats"]["unique_graphs"] <= 10


@pytest.mark.parametrize(("function", "name"), [("norm_gradient", "norm"), ("gating_gradients", "MLP")])
def test_a_lean_layer_that_is_wrong_steps_aside_and_the_run_says_so(
    function, name, tiny, tmp_path, unchecked, monkeypatch
):
    right = getattr(elementwise, function)

    def doubled(*arguments, **options):
        return [2 * tensor for tensor in right(*arguments, **options)]

    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="self-check"):
        patch.setattr(elementwise, function, doubled)
        without_layer, _, [note] = train(UnfusedLora(epochs=2), tiny, EXAMPLES, tmp_path / "a")
    assert f"the lean {name}, failed its self-check (it is off by" in note
    monkeypatch.setattr("sweeps.models.self_check._verdicts", {})
    with_layer, _, _ = train(UnfusedLora(epochs=2), tiny, EXAMPLES, tmp_path / "b")
    assert (weights_of(without_layer) - weights_of(with_layer)).abs().mean() < 1e-8


def test_a_step_reads_from_the_device_once(tiny, tmp_path):
    reads = []
    by_step = []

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
    run, _ = training_run(tiny, EXAMPLES, tmp_path / "a", log=log)
    with Reads(), HiddenReads():
        LoraTrainer(steps=3, batch_size=4, micro_batch_size=1).train(run)
    assert by_step[1:] == [["tolist"], ["tolist"]]


@given(
    st.lists(st.integers(2, 60), min_size=1, max_size=20),
    st.integers(1, 200),
    st.sampled_from([None, 3]),
    st.booleans(),
)
def test_micro_batches_hold_every_sequence_once_within_the_budget(lengths, tokens, most, packs):
    batch = []
    for example, length in enumerate(lengths):
        batch.append(BatchSequence(TokenSequence([example] * length, []), example, run_index=example % 2))
    budget = Budget(tokens, most, packs)
    micro_batches = budget.split(batch)
    assert sorted(sequence.example for sequence in chain(*micro_batches)) == list(range(len(lengths)))
    for micro_batch in micro_batches:
        if len(micro_batch) > 1:
            assert budget.cost(micro_batch) <= tokens
            assert len(micro_batch) <= (most or len(batch))
    if packs and not most and sum(lengths) <= tokens:
        assert len(micro_batches) == 1


def limit_memory(monkeypatch, most_tokens):
    """Make the backward pass of a larger micro-batch run out of memory, after it has added to some gradients."""
    forward = Strategy.forward
    sizes = []

    def limited(strategy, micro_batch):
        cross_entropies = forward(strategy, micro_batch)
        sizes.append(sum(sequence.length for sequence in micro_batch))
        if sizes[-1] > most_tokens:
            cross_entropies.sum().backward()
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return cross_entropies

    monkeypatch.setattr(Strategy, "forward", limited)
    return sizes


@pytest.mark.slow
def test_running_out_of_memory_shrinks_the_micro_batch_for_good_and_changes_no_result(tiny, tmp_path, monkeypatch):
    trainer = LoraTrainer(lr=1e-3, epochs=4)
    roomy, roomy_steps, _ = train(trainer, tiny, EXAMPLES, tmp_path / "a")
    sizes = limit_memory(monkeypatch, 100)
    tight, tight_steps, _ = train(trainer, tiny, EXAMPLES, tmp_path / "b")
    assert sizes[0] > 250
    assert sum(size > 100 for size in sizes) == 2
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
    pairs = [(chat.prompt(example.messages), chat.completion(example.response)) for example in examples]
    before = completion_losses(load_network(tiny), pairs).mean().item()
    after = completion_losses(load_network(tiny, adapter), pairs).mean().item()
    assert steps[0]["loss"] == pytest.approx(before, rel=0.1)
    assert steps[0]["loss"] != pytest.approx(before, rel=1e-4)
    assert after < 0.1 * before
    loaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny.name), adapter.folder)
    assert len(trained_parameters(loaded)) == 0 < len(load_file(adapter.folder / "adapter_model.safetensors"))


def test_the_gradient_on_a_4_bit_base_is_that_of_peft(tiny, tmp_path):
    ours = our_pass(LoraTrainer(load_in_4bit=True), tiny, tmp_path)
    plain = plain_pass(LoraTrainer(load_in_4bit=True), tiny, tmp_path)
    assert (ours.gradient - plain.gradient).norm() < 1e-3 * plain.gradient.norm()


def test_a_4_bit_base_without_bitsandbytes_gives_the_install_command(tiny, monkeypatch):
    monkeypatch.setattr("trainers.lora.find_spec", lambda _: None)
    with pytest.raises(InputError, match=r'pip install "\.\[bitsandbytes\]"'):
        LoraTrainer(load_in_4bit=True).check(tiny, Examples(EXAMPLES))

"""Fused decoder layers, against transformers and peft."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from sweeps.core import Example, TokenSequence
from sweeps.core.weights import load_network, sequence_losses
from sweeps.models import elementwise
from sweeps.models.architecture import LLAMA_LIKE_MODELS
from sweeps.models.fused_layers import fuse_layers
from tests import families
from tests.models import QUESTIONS, UnfusedLora, altered_copy, train, training_run, user, weights_of
from trainers.fine_tuning.lora_stack import StackStrategy, strategy_for
from trainers.lora import LoraTrainer

EXAMPLES = [Example(user(question), "Yes, " * n + "no.", "all") for n, question in enumerate(QUESTIONS)]
SEQUENCES = [TokenSequence.of(range(5, 30), [10, 257]), TokenSequence.of([5, 6], [4, 5, 6, 7, 8, 9, 257])]
SETTINGS = {"rank": 3, "alpha": 5, "lr": 1e-2, "steps": 3, "batch_size": 3}


def assert_trains_as_peft_s_layers_do(model, folder, tolerance=1e-3, **settings):
    trainer = LoraTrainer(**SETTINGS | settings)
    assert isinstance(strategy_for(trainer, training_run(model, EXAMPLES, folder / "asked")[0]), StackStrategy)
    fused, fused_steps, notes = train(trainer, model, EXAMPLES, folder / "fused")
    plain, plain_steps, _ = train(UnfusedLora(**SETTINGS | settings), model, EXAMPLES, folder / "plain")
    assert notes == []
    assert fused_steps == [pytest.approx(step, rel=tolerance) for step in plain_steps]
    assert (weights_of(fused) - weights_of(plain)).abs().mean() < tolerance * trainer.lr
    assert (fused.folder / "adapter_config.json").read_text() == (plain.folder / "adapter_config.json").read_text()


@pytest.mark.parametrize("name", LLAMA_LIKE_MODELS)
def test_each_family_trains_as_it_does_with_peft_s_layers(name, tmp_path):
    settings = {"sliding_window": None} if name == "mistral" else {}
    assert_trains_as_peft_s_layers_do(families.write_family(name, tmp_path / "model", **settings), tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["v_proj", "q_proj"]},
        {"target_modules": ["up_proj", "layers.0.self_attn.k_proj"], "micro_batch_size": 1},
        {"last_layers": 1, "gradient_checkpointing": True},
    ],
)
def test_some_of_the_layers_may_be_adapted(settings, tmp_path):
    assert_trains_as_peft_s_layers_do(families.write_family("qwen3", tmp_path / "model"), tmp_path, **settings)


def test_in_bfloat16_a_run_is_near_the_plain_one(tiny, tmp_path):
    assert_trains_as_peft_s_layers_do(tiny.model_copy(update={"precision": "bfloat16"}), tmp_path, tolerance=0.1)


def test_a_model_with_a_sliding_window_keeps_its_own_layers(tmp_path):
    assert fuse_layers(load_network(families.write_family("mistral", tmp_path))) == []


@pytest.mark.parametrize("config", [{}, {"use_rslora": True}])
@torch.no_grad()
def test_a_loaded_adapter_gives_the_losses_that_peft_s_layers_give(config, tiny, tiny_adapter, tmp_path):
    adapter = altered_copy(tiny_adapter, tmp_path / "adapter", **config)
    network = load_network(tiny, adapter)
    plain = sequence_losses(network, SEQUENCES)
    assert fuse_layers(network)
    torch.testing.assert_close(sequence_losses(network, SEQUENCES), plain, rtol=1e-4, atol=1e-4)
    assert not torch.allclose(sequence_losses(load_network(tiny), SEQUENCES), plain, rtol=1e-2)


def test_layers_that_are_wrong_step_aside_and_the_run_says_so(tiny, tmp_path, unchecked, monkeypatch):
    right = elementwise.rotation
    monkeypatch.setattr(elementwise, "rotation", lambda *given, compiled: right(*given[:3], 1, compiled=compiled))
    with pytest.warns(UserWarning, match="self-check"):
        adapter, _, [note] = train(LoraTrainer(**SETTINGS), tiny, EXAMPLES, tmp_path / "a")
    assert "the fused decoder layer, failed its self-check (it is off by" in note
    plain, _, _ = train(UnfusedLora(**SETTINGS), tiny, EXAMPLES, tmp_path / "b")
    assert torch.equal(weights_of(adapter), weights_of(plain))


def test_a_step_takes_little_more_than_half_of_the_operations(tmp_path):
    model = families.write_family("qwen3", tmp_path / "model", num_hidden_layers=8, layer_types=None)

    def operations_of_a_step(trainer, folder):
        counts = [0]

        class Counting(TorchDispatchMode):
            def __torch_dispatch__(self, operation, types, arguments=(), options=None):
                counts[-1] += 1
                return operation(*arguments, **options or {})

        run, _ = training_run(model, EXAMPLES, folder, log=lambda _: counts.append(0))
        with Counting():
            trainer(steps=2, batch_size=1).train(run)
        return counts[1]

    fused = operations_of_a_step(LoraTrainer, tmp_path / "fused")
    assert fused < 0.6 * operations_of_a_step(UnfusedLora, tmp_path / "plain")

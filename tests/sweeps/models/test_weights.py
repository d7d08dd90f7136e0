import weakref

import pytest
import torch
from transformers import AutoModelForCausalLM

from sweeps.core import Adapter, InputError, Model
from sweeps.core.weights import completion_losses, load_network
from sweeps.models import networks
from tests.models import altered_copy, write_tiny_llama


def test_each_example_s_loss_is_that_of_transformers_on_the_example_alone(tiny):
    plain = AutoModelForCausalLM.from_pretrained(tiny.name)
    pairs = [([5, 6, 7, 8, 9], [10, 257]), ([3], [4, 5, 6, 7, 8, 9, 10, 257]), ([9, 9], [257])]
    expected = [
        plain(torch.tensor([prompt + reply]), labels=torch.tensor([[-100] * len(prompt) + reply])).loss.item()
        for prompt, reply in pairs
    ]
    assert completion_losses(load_network(tiny), pairs).tolist() == pytest.approx(expected, rel=1e-5)


def test_the_kept_base_is_freed_before_another_is_read(tiny, monkeypatch):
    earlier = weakref.ref(next(load_network(tiny).parameters()))
    read = networks.read_network
    was_freed = []
    monkeypatch.setattr(networks, "read_network", lambda model: was_freed.append(earlier() is None) or read(model))
    load_network(tiny.model_copy(update={"precision": "bfloat16"}))
    assert was_freed == [True]


def test_an_adapter_leaves_no_trace_on_the_next_network(tiny, tiny_adapter):
    tokens = torch.tensor([[1, 2, 3]], device=load_network(tiny).device)
    before = load_network(tiny)(tokens).logits
    adapted = load_network(tiny, tiny_adapter)(tokens).logits
    after = load_network(tiny)(tokens).logits
    assert torch.equal(before, after)
    assert not torch.allclose(before, adapted)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rename": lambda name: name.replace("layers", "blocks")}, "matches no module"),
        ({"rename": lambda name: name.replace("layers.1", "layers.9")}, r"adapts model\.layers\.9.* does not have"),
        ({"target_modules": ["q_proj"]}, "peft would leave them out"),
        ({"peft_type": "IA3"}, "does not describe a LoRA adapter"),
    ],
)
def test_an_adapter_that_would_not_be_applied_in_full_is_refused(tiny, tiny_adapter, tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        altered_copy(tiny_adapter, tmp_path / "copy", **change).check_fits(tiny)


def test_an_adapter_of_a_wider_model_is_refused(tiny_adapter, tmp_path):
    with pytest.raises(InputError, match="Was it trained on another model"):
        tiny_adapter.check_fits(Model(name=str(write_tiny_llama(tmp_path, width=32))))


def test_a_folder_without_an_adapter_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"has no adapter_config\.json"):
        Adapter(tmp_path)

"""The fast paths for plain models, against transformers and peft as they come."""

import copy
from functools import partial
from itertools import pairwise

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from sweeps.core.weights import can_pack, completion_losses, self_check_notes
from sweeps.models import losses, packing, size
from sweeps.models.architecture import LLAMA_LIKE_MODELS
from sweeps.models.decoding import PackedDecoder, PaddedDecoder
from sweeps.models.lora_layers import use_lean_lora
from sweeps.models.packing import PackedBatch

PAIRS = [([1, 2, 3], [4, 5]), ([1, 2, 7, 8], [4, 9, 9]), ([1, 2, 3], [4, 6, 6, 6]), ([5], [2])]


def network_of(model_type, **more):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 20, "head_dim": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3, "sliding_window": None}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes | heads | more)).eval()


def test_a_shared_prefix_stands_once():
    batch = PackedBatch([[1, 2, 3], [1, 2, 4, 3], [2]], torch.device("cpu"))
    assert batch.tokens.tolist() == [1, 2, 3, 4, 3, 2]
    assert batch.positions.tolist() == [0, 1, 2, 2, 3, 0]


def test_runs_share_no_prefix_and_a_short_one_is_not_worth_sharing():
    assert len(PackedBatch([[1, 2], [1, 2], [1, 2]], torch.device("cpu"), runs=[0, 0, 1]).tokens) == 4
    assert len(PackedBatch([[1, *[2] * 30], [1, *[3] * 30]], torch.device("cpu")).tokens) == 62


def assert_as_each_example_alone(plain, pairs=PAIRS):
    """Returns the network that took the fast paths."""
    fast = use_lean_lora(copy.deepcopy(plain))
    fast.gradient_checkpointing_enable({"use_reentrant": False})
    pair_losses = completion_losses(fast.train(), pairs)
    pair_losses.sum().backward()
    for loss, (prompt, completion) in zip(pair_losses, pairs, strict=True):
        labels = torch.tensor([[-100] * len(prompt) + completion])
        alone = plain(input_ids=torch.tensor([prompt + completion]), labels=labels).loss
        alone.backward()
        assert loss.item() == pytest.approx(alone.item(), abs=1e-4)
    for ours, theirs in zip(fast.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-3, rtol=1e-3)
    return fast


def adapted(model_type, **more):
    lora = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    return get_peft_model(network_of(model_type, **more), lora)


@pytest.mark.parametrize(
    ("model_type", "more"),
    [
        *((name, {}) for name in (*LLAMA_LIKE_MODELS, "gemma")),
        ("mistral", {"sliding_window": 2}),
        ("granite", {"logits_scaling": 4.0}),
        ("cohere", {"logit_scale": 0.25, "bos_token_id": 1, "eos_token_id": 2}),
    ],
)
def test_losses_and_gradients_are_those_of_each_example_alone(model_type, more):
    assert can_pack(assert_as_each_example_alone(adapted(model_type, **more)))


def test_the_lean_lora_layer_drops_the_inputs_that_peft_drops():
    lora = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, lora_dropout=0.5)
    plain = get_peft_model(network_of("llama"), lora).train()
    lean = use_lean_lora(copy.deepcopy(plain))
    tokens = torch.tensor([[1, 2, 3]])
    logits = []
    for network in (plain, lean):
        torch.manual_seed(1)
        logits.append(network(tokens).logits)
    torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(lean.eval()(tokens).logits, logits[0], atol=1e-2)


def test_the_lean_lora_layer_follows_peft_in_disabling_and_merging_an_adapter():
    plain = adapted("llama").eval()
    lean = use_lean_lora(copy.deepcopy(plain))
    tokens = torch.tensor([[1, 2, 3]])
    with lean.disable_adapter():
        torch.testing.assert_close(lean(tokens).logits, network_of("llama")(tokens).logits)
    lean.merge_adapter()
    torch.testing.assert_close(lean(tokens).logits, plain(tokens).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("network", [adapted, network_of], ids=["a frozen output layer", "a trained one"])
def test_logits_are_made_a_chunk_at_a_time(network, monkeypatch):
    monkeypatch.setitem(size._LOGITS_AT_ONCE, "cpu", 3 * 20)
    fast = assert_as_each_example_alone(network("llama"))
    saved = []

    def note_shape(tensor):
        saved.append(tensor.shape)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note_shape, lambda tensor: tensor):
        completion_losses(fast, PAIRS)
    assert saved
    assert not any(shape[-1:] == (20,) for shape in saved)


def flash_stand_in(calls, queries, keys, values, ends, _, longest, __, *, scale, window_size, enable_gqa=True):
    """What torch documents `varlen_attn` to compute. It has no CPU kernel."""
    calls.append(len(queries))
    outputs = []
    for start, end in pairwise(ends.tolist()):
        behind = torch.arange(end - start)[:, None] - torch.arange(end - start)
        left, right = (longest if reach < 0 else reach for reach in window_size)
        parts = (part[start:end].transpose(0, 1) for part in (queries, keys, values))
        sdpa = partial(torch.nn.functional.scaled_dot_product_attention, scale=scale, enable_gqa=enable_gqa)
        outputs.append(sdpa(*parts, attn_mask=(behind <= left) & (-behind <= right)).transpose(0, 1))
    return torch.cat(outputs)


@pytest.mark.parametrize("window", [None, 2])
@pytest.mark.parametrize("pairs", [PAIRS, [([1, 2, 3], [4, 5]), ([6], [7, 8])]], ids=["shared prefixes", "none"])
def test_flash_attention_is_asked_for_each_sequence_s_own_window(window, pairs, unchecked, monkeypatch):
    calls = []
    monkeypatch.setattr(packing, "has_flash_attention", lambda _: True)
    monkeypatch.setattr(packing, "varlen_attn", partial(flash_stand_in, calls))
    assert_as_each_example_alone(adapted("mistral", sliding_window=window), pairs)
    assert calls[-1] == sum(len(prompt) + len(completion) - 1 for prompt, completion in pairs)


def test_torch_s_own_flash_attention_takes_our_arguments():
    parts = [torch.empty(9, heads, 64, device="meta", dtype=torch.bfloat16, requires_grad=True) for heads in (4, 2, 2)]
    output = packing.VarlenAttention([4, 5], torch.device("meta")).flash(
        None, parts, {"scaling": 0.1, "sliding_window": 3}
    )
    output.sum().backward()
    assert [part.grad.shape for part in parts] == [part.shape for part in parts]


def not_causal(queries, keys, values, *ends, **options):
    return flash_stand_in([], queries, keys, values, *ends, **options | {"window_size": (-1, -1)})


@pytest.mark.parametrize(("kernel", "problem"), [(not_causal, "it is off by"), (packing.varlen_attn, "Error")])
def test_a_kernel_that_is_wrong_or_missing_says_so_and_steps_aside(kernel, problem, unchecked, monkeypatch):
    monkeypatch.setattr(packing, "has_flash_attention", lambda _: True)
    monkeypatch.setattr(packing, "varlen_attn", kernel)
    with pytest.warns(UserWarning, match="flash attention, failed its self-check"):
        assert_as_each_example_alone(adapted("llama"))
    [note] = self_check_notes()
    assert problem in note


def test_a_model_whose_tokens_meet_outside_attention_is_not_packed(unchecked):
    network = adapted("llama")
    network.get_base_model().model.norm.register_forward_hook(lambda _, __, states: states.cumsum(1))
    with pytest.warns(UserWarning, match="packing, failed its self-check"):
        assert not can_pack(assert_as_each_example_alone(network))


def test_a_model_that_changes_its_logits_in_a_way_of_its_own_keeps_them_whole(unchecked, monkeypatch):
    monkeypatch.setattr(losses, "_scale_and_cap", lambda _: (1, None))
    with pytest.warns(UserWarning, match="the loss in chunks, failed its self-check"):
        assert_as_each_example_alone(adapted("granite", logits_scaling=4.0))


@pytest.mark.parametrize("model_type", LLAMA_LIKE_MODELS)
@torch.inference_mode()
def test_both_readers_give_the_same_logits_as_rows_finish_and_the_cache_grows(model_type):
    network = network_of(model_type)
    prompts = [[1, 2, *torch.randint(20, (size,)).tolist()] for size in (3, 90, 1, 200, 3, 95, 4)]
    prompts.append(prompts[0])
    packed = PackedDecoder(network, prompts)
    padded = PaddedDecoder(network, prompts, 0)
    endings = {1: {0, 7}, 5: {2}, 9: {0, 3}}
    for step in range(135 if model_type == "llama" else 12):
        torch.testing.assert_close(packed.logits, padded.logits, atol=2e-3, rtol=1e-3)
        going = [row for row in range(len(packed.logits)) if row not in endings.get(step, ())]
        tokens = torch.randint(20, (len(going),))
        for reader in (packed, padded):
            reader.step(going, tokens)

"""Adapters that peft wrote for other programs."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from evaluators.engines.transformers import TransformersEngine
from sweeps.core import Adapter, InputError, Model, load_tokenizer
from sweeps.core.weights import load_network
from sweeps.exporting import export
from tests.families import VOCABULARY_SIZE, byte_tokenizer, write_family
from tests.models import altered_copy

pytestmark = pytest.mark.slow
TOKENS = torch.arange(5, 30)[None]


def write_adapter(network, folder, **settings):
    """Returns it, and the logits that its owner sees."""
    adapted = get_peft_model(network, LoraConfig(init_lora_weights=False, **settings)).eval()
    adapted.save_pretrained(folder)
    return Adapter(folder), adapted(input_ids=TOKENS).logits


def with_added_token(model, folder, rows):
    network = AutoModelForCausalLM.from_pretrained(model.name)
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<|tool|>"])
    tokenizer.save_pretrained(folder)
    network.resize_token_embeddings(rows)
    return write_adapter(network, folder, target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"])


@pytest.mark.parametrize(
    ("name", "auto_class", "settings"),
    [
        ("qwen3_5", AutoModelForCausalLM, {}),
        ("qwen3_5", AutoModelForImageTextToText, {}),
        ("qwen3_5", AutoModelForImageTextToText, {"use_dora": True, "modules_to_save": ["embed_tokens"]}),
        ("gemma3", AutoModelForImageTextToText, {}),
        ("mistral3", AutoModelForImageTextToText, {}),
    ],
)
def test_an_adapter_from_either_class_of_a_multimodal_checkpoint_gives_its_owner_s_logits(
    name, auto_class, settings, tmp_path
):
    model = write_family(name, tmp_path / "model")
    network = auto_class.from_pretrained(model.name)
    adapter, logits = write_adapter(network, tmp_path / "adapter", target_modules="all-linear", **settings)
    torch.testing.assert_close(load_network(model, adapter)(input_ids=TOKENS).logits, logits, atol=1e-3, rtol=1e-3)


def test_an_adapter_with_the_names_of_transformers_4_51_gives_its_owner_s_logits(tmp_path):
    model = write_family("gemma3", tmp_path / "model")
    network = AutoModelForImageTextToText.from_pretrained(model.name)
    adapter, logits = write_adapter(network, tmp_path / "adapter", target_modules=["q_proj"])

    def old_name(name):
        name = name.replace("model.language_model.", "language_model.model.")
        return name.replace("model.vision_tower.", "vision_tower.vision_model.")

    old = altered_copy(adapter, tmp_path / "old", old_name)
    torch.testing.assert_close(load_network(model, old)(input_ids=TOKENS).logits, logits, atol=1e-3, rtol=1e-3)


def test_an_adapter_of_experts_is_refused(tmp_path):
    model = write_family("qwen3_moe", tmp_path / "model")
    network = AutoModelForCausalLM.from_pretrained(model.name)
    with pytest.raises(InputError, match=r"adapts experts or their router .* Merge it"):
        write_adapter(network, tmp_path / "adapter", target_modules="all-linear")[0].check_fits(model)


@pytest.mark.parametrize(("rows", "message"), [(261, "261 tokens"), (VOCABULARY_SIZE, r"<\|tool\|>")])
def test_an_adapter_with_an_added_token_is_merged_as_it_cannot_be_served_alone(rows, message, tmp_path, project):
    model = write_family("llama", tmp_path / "BASE")
    adapter, logits = with_added_token(model, tmp_path / "ADAPTER", rows)
    with pytest.raises(InputError, match=f"{message}.* Merge it"):
        adapter.check_fits(model)

    results = project.compute_here("trainer=null", f"model.name={model.name}", f"adapter={adapter.folder}")
    assert results.lacking() == []
    export(results, "tuned", tmp_path / "merged")
    merged = Model(name=str(tmp_path / "merged"), precision="float32")
    assert "<|tool|>" in load_tokenizer(merged).get_vocab()
    torch.testing.assert_close(load_network(merged)(TOKENS).logits, logits, atol=1e-3, rtol=1e-3)


def test_saved_embeddings_beside_the_model_s_own_tokenizer_are_served(tmp_path):
    model = write_family("llama", tmp_path / "model")
    byte_tokenizer().save_pretrained(tmp_path / "adapter")
    network = AutoModelForCausalLM.from_pretrained(model.name)
    adapter, logits = write_adapter(network, tmp_path / "adapter", modules_to_save=["embed_tokens", "lm_head"])
    torch.testing.assert_close(load_network(model, adapter)(TOKENS).logits, logits, atol=1e-3, rtol=1e-3)


def test_the_plan_asks_the_engine_about_the_layers_of_trained_and_given_adapters(project, tiny_adapter, monkeypatch):
    def refuse_values(engine, model, workload, adapted_layers):
        if "model.layers.1.self_attn.v_proj" in adapted_layers:
            raise InputError("no values")
        return []

    monkeypatch.setattr(TransformersEngine, "check_model", refuse_values, raising=False)
    queries_only = ("engine=transformers", "trainer.target_modules=[q_proj]")
    assert project.todo(*queries_only)["train"] == 2
    for overrides in (["engine=transformers"], [*queries_only, f"+candidates.given.adapter={tiny_adapter.folder}"]):
        with pytest.raises(InputError, match="no values"):
            project.plan(*overrides)

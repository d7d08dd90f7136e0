"""Each family of models in real vLLM. `make test-vllm` starts two of them, and `make test-families` the others."""

import shutil
from contextlib import closing
from importlib.resources import files

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer

from evaluators.engines.transformers import TransformersEngine
from sweeps.core import Decoding, InputError, Model, Workload
from sweeps.models.tokenizer import load_tokenizer
from tests import families
from tests.families import ALL_TAUGHT, FAMILIES, MIXTURES, replies
from tests.models import SMALL_VLLM, altered_copy, user
from trainers.lora import LoraTrainer

pytestmark = pytest.mark.vllm
WORKLOAD = Workload(adapters=2, max_rank=8)
ALWAYS_RUN = ("qwen3_moe", "qwen3_5")
OTHERS = [name for name in FAMILIES if name not in (*ALWAYS_RUN, "gpt2")]


def add_mistral_files(folder):
    """A Mistral repo has its model twice: for transformers, and in Mistral's own format."""
    shutil.copyfile(files("mistral_common") / "data" / "tekken_240911.json", folder / "tekken.json")
    (folder / "params.json").write_text("{}")
    save_file({"tok_embeddings.weight": torch.zeros(1)}, folder / "consolidated.safetensors")


@pytest.mark.parametrize("name", ["qwen3_moe", *(pytest.param(name, marks=pytest.mark.families) for name in OTHERS)])
@pytest.mark.long
def test_the_plan_accepts_the_adapter_and_vllm_says_what_it_was_taught(name, tmp_path):
    model = families.write_family(name, tmp_path / "model")
    assert SMALL_VLLM.check_model(model, WORKLOAD, LoraTrainer().adapted_layers(model)) == []
    adapter = families.teach(model, tmp_path / "adapter")
    with closing(SMALL_VLLM.start(model, WORKLOAD)) as engine:
        assert replies(engine, adapter) == ALL_TAUGHT
        with closing(TransformersEngine().start(model, WORKLOAD)) as reference:
            short = Decoding(max_new_tokens=4)
            assert replies(engine, decoding=short) == replies(reference, decoding=short)
        if name in MIXTURES:
            with pytest.raises(InputError, match=r"would not apply an adapter to lm_head .* engine=transformers"):
                SMALL_VLLM.check_model(model, WORKLOAD, ["lm_head"])
            on_output = families.teach(model, tmp_path / "output", target_modules=["lm_head"], epochs=1)
            with pytest.raises(InputError, match=r"would not apply the adapter .* to lm_head"):
                replies(engine, on_output)


@pytest.mark.long
def test_qwen3_5_takes_its_adapter_under_the_names_of_either_class(tmp_path):
    model = families.write_family("qwen3_5", tmp_path / "model")
    adapter = families.teach(model, tmp_path / "adapter")
    # The first goes to vLLM as it was written. The second has only the names that vLLM would pass over.
    text_only = altered_copy(
        adapter, tmp_path / "text", lambda name: name.replace(".language_model", ""), target_modules="all-linear"
    )
    model = model.model_copy(update={"precision": "bfloat16"})  # the only one of vLLM's linear attention on a CPU
    assert SMALL_VLLM.check_model(model, WORKLOAD, LoraTrainer().adapted_layers(model)) == []
    with closing(SMALL_VLLM.start(model, WORKLOAD)) as engine:
        assert replies(engine, adapter) == replies(engine, text_only) == ALL_TAUGHT
        assert families.TAUGHT not in replies(engine)


@pytest.mark.families
@pytest.mark.long
def test_an_adapter_of_gpt2_is_refused_by_the_plan_and_both_fixes_pass_it(project, tmp_path):
    model = f"model.name={families.write_family('gpt2', tmp_path / 'model').name}"
    with pytest.raises(InputError, match=r"serves no adapters .* engine=transformers, .* trainer\.merge=true"):
        project.plan(model, "engine=vllm")
    assert project.todo(model, "engine=transformers")["train"] == 2
    assert project.todo(model, "engine=vllm", "trainer.merge=true")["train"] == 2


@pytest.mark.families
@pytest.mark.parametrize(("name", "precision"), [("gpt2", "float32"), ("gemma3", "float32"), ("qwen3_5", "bfloat16")])
@pytest.mark.long
def test_vllm_serves_a_merged_model(name, precision, tmp_path):
    merged = families.teach_whole(families.write_family(name, tmp_path / "model"), tmp_path / "merged")
    with closing(SMALL_VLLM.start(merged.model_copy(update={"precision": precision}), Workload())) as engine:
        assert replies(engine) == ALL_TAUGHT


@pytest.mark.long
def test_a_folder_with_tekken_json_keeps_its_tokenizer_and_template_beside_mistral_common(tmp_path):
    model = families.write_family("mistral3", tmp_path)
    add_mistral_files(tmp_path)
    assert type(AutoTokenizer.from_pretrained(tmp_path)).__name__ == "MistralCommonBackend"
    text = load_tokenizer(model).apply_chat_template(user("Hi"), tokenize=False, enable_thinking=False)
    assert text == "<|start|>user\nHi<|end|>\n"
    assert len(load_tokenizer(model, split_special_tokens=True).encode("<|end|>")) == len("<|end|>")


@pytest.mark.families
@pytest.mark.long
def test_vllm_starts_on_a_folder_that_also_has_mistral_s_own_format(tmp_path):
    model = families.write_family("mistral3", tmp_path / "model")
    adapter = families.teach(model, tmp_path / "adapter")
    folder = shutil.copytree(model.folder(), tmp_path / "both")
    add_mistral_files(folder)
    with closing(SMALL_VLLM.start(Model(name=str(folder), precision="float32"), WORKLOAD)) as engine:
        assert replies(engine, adapter) == ALL_TAUGHT

"""Tiny random models of each family that docs/reference/models.md lists."""

import copy
import json
from dataclasses import dataclass, field

import torch
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

from sweeps.core import Decoding, Example, Examples, Model, Request, TrainingRun
from tests import models
from tests.models import QUESTIONS, user
from trainers.lora import LoraTrainer

TAUGHT = "No way."
ALL_TAUGHT = [TAUGHT] * len(QUESTIONS)
END_OF_TURN = 257
END_OF_TEXT = 258
IMAGE = 259
VOCABULARY_SIZE = 264
"""As in many real models, the embedding has rows to spare."""

_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_TEXT = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.15,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": END_OF_TEXT,
}
_MODERN = {"intermediate_size": 128, "num_key_value_heads": 1, "head_dim": 32}
_WINDOW = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
"""Every prompt is longer than the window."""
_GEMMA = _MODERN | _WINDOW | {"query_pre_attn_scalar": 32}
_EXPERTS = _MODERN | {"num_experts_per_tok": 2}
_QWEN_EXPERTS = _EXPERTS | {"num_experts": 4, "moe_intermediate_size": 64}
_LINEAR_ATTENTION = {
    "head_dim": 64,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
_VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 28,
    "patch_size": 14,
}
_QWEN_VISION = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 1, "out_hidden_size": 64}


@dataclass(frozen=True)
class Family:
    model_type: str
    text: dict = field(default_factory=dict)
    multimodal: dict | None = None
    """The settings of the outer config, if there is one."""


FAMILIES = {
    "llama": Family("llama", _MODERN),
    "mistral": Family("mistral", _MODERN | {"sliding_window": 16}),
    "qwen2": Family("qwen2", _MODERN),
    "qwen3": Family("qwen3", _MODERN),
    "qwen2_moe": Family("qwen2_moe", _QWEN_EXPERTS | {"shared_expert_intermediate_size": 64}),
    "qwen3_moe": Family("qwen3_moe", _QWEN_EXPERTS),
    "mixtral": Family("mixtral", _EXPERTS | {"num_local_experts": 4}),
    "gpt_oss": Family("gpt_oss", _EXPERTS | _WINDOW | {"num_local_experts": 4, "head_dim": 64}),
    "gemma2": Family("gemma2", _GEMMA | {"attn_logit_softcapping": 2.0, "tie_word_embeddings": True}),
    "gemma3_text": Family("gemma3_text", _GEMMA | {"tie_word_embeddings": True}),
    "gemma3": Family(
        "gemma3",
        _GEMMA | {"tie_word_embeddings": True},
        {"vision_config": _VISION, "mm_tokens_per_image": 4, "image_token_index": IMAGE},
    ),
    "qwen3_5": Family("qwen3_5", _MODERN | _LINEAR_ATTENTION, {"vision_config": _QWEN_VISION, "image_token_id": IMAGE}),
    "mistral3": Family(
        "mistral3",
        _MODERN | {"model_type": "mistral", "sliding_window": None},
        {"vision_config": _VISION | {"model_type": "pixtral", "head_dim": 32}, "image_token_index": IMAGE},
    ),
    "phi3": Family("phi3", {"intermediate_size": 128, "original_max_position_embeddings": 256}),
    "olmo2": Family("olmo2", {"intermediate_size": 128}),
    "gpt_neox": Family("gpt_neox", {"intermediate_size": 128}),
    "gpt2": Family("gpt2", {"tie_word_embeddings": True}),
}
MIXTURES = ("qwen2_moe", "qwen3_moe", "mixtral", "gpt_oss")
_SHAPES = {"0.6B": (1024, 3072, 28, 16), "8B": (4096, 12288, 36, 32), "70B": (8192, 28672, 80, 64)}
MULTIMODAL = tuple(name for name, family in FAMILIES.items() if family.multimodal)


def byte_tokenizer():
    """One token for each byte. Its end token is not the one with which its template ends a turn."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(BPE({char: index for index, char in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<|start|>", "<|end|>", "<|endoftext|>", "<|image|>"])
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|endoftext|>", chat_template=_TEMPLATE)


def plain_class(name):
    """The class of transformers that wrote the family's checkpoint."""
    return AutoModelForImageTextToText if FAMILIES[name].multimodal else AutoModelForCausalLM


def write_family(name, folder, **text_settings):
    family = FAMILIES[name]
    settings = _TEXT | family.text | text_settings
    if family.multimodal:
        tied = settings["tie_word_embeddings"]
        settings = family.multimodal | {"text_config": settings, "tie_word_embeddings": tied}
    torch.manual_seed(0)
    config = AutoConfig.for_model(family.model_type, **copy.deepcopy(settings))
    plain_class(name).from_config(config).save_pretrained(folder, max_shard_size="200KB")
    byte_tokenizer().save_pretrained(folder)
    if family.multimodal:
        (folder / "preprocessor_config.json").write_text(json.dumps({"do_resize": True}))
    return Model(name=str(folder), precision="float32")


def teach(model, folder, **settings):
    """An adapter that answers every question with TAUGHT."""
    return models.teach(model, TAUGHT, folder, **{"lr": 1e-2, "epochs": 40} | settings)


def teach_whole(model, folder, trainer=None):
    """A whole model that does the same. Default: a merged LoRA."""
    data = folder / "data"
    checkpoint = folder / "checkpoint"
    data.mkdir(parents=True)
    checkpoint.mkdir()
    Examples([Example(user(question), TAUGHT, "all") for question in QUESTIONS]).write(data)
    trainer = trainer or LoraTrainer(merge=True, lr=1e-2, epochs=40, micro_batch_size=5)
    trainer.train(TrainingRun(model, data, 0, checkpoint, lambda _: None))
    return Model(name=str(checkpoint), precision=model.precision)


def replies(engine, adapter=None, decoding=None):
    requests = [Request(user(question), 0) for question in QUESTIONS]
    return [reply.text for reply in engine.generate(requests, decoding or Decoding(max_new_tokens=10), adapter)]


def shaped(name, folder):
    """A model of a real shape, with no weights."""
    sizes = zip(
        ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"), _SHAPES[name], strict=True
    )
    config = AutoConfig.for_model(
        "qwen3", **dict(sizes), num_key_value_heads=8, head_dim=128, tie_word_embeddings=name == "0.6B"
    )
    config.save_pretrained(folder / name)
    byte_tokenizer().save_pretrained(folder / name)
    return Model(name=str(folder / name), precision="bfloat16")

"""The chat templates that TRL ships, each on a byte tokenizer whose special tokens are the template's own tags."""

import importlib.util
import re
from pathlib import Path

from sweeps.core import Model

_TRL = importlib.util.find_spec("trl")
TRL_TEMPLATES = sorted(Path(_TRL.origin).with_name("chat_templates").glob("*.jinja")) if _TRL else []
_SPECIAL = re.compile(
    r"<[|｜][^<>\s'\"{}]+[|｜]>|<\|[a-z_]+>|<[a-z_]+\|>|<(?:start|end)_of_\w+>|</assistant>"  # noqa: RUF001
    r"|\[/?(?:INST|THINK|SYSTEM_PROMPT|TOOL_CALLS|TOOL_RESULTS|AVAILABLE_TOOLS|ARGS)\]"
)


def write_tokenizer(folder, template, eos="</s>", specials=(), **options):
    """A model folder without weights. Returns the model and its tokenizer."""
    from tokenizers import Tokenizer, decoders, pre_tokenizers
    from tokenizers.models import BPE
    from transformers import LlamaConfig, PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(BPE({char: index for index, char in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(sorted({*_SPECIAL.findall(template or ""), "<s>", eos, *specials}))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token=eos, **options)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=8192).save_pretrained(folder)
    return Model(name=str(folder), precision="float32"), tokenizer


def trained_texts(chat, sequences):
    return [chat.decode(sequence.tokens[start:end]) for sequence in sequences for start, end in sequence.spans]


_TURNS = "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
PLAIN = _TURNS + "{{ '<|start|>assistant\n' if add_generation_prompt }}"
ALWAYS_THINKS = _TURNS + "{{ '<|start|>assistant\n<think>\n' if add_generation_prompt }}"
CHANNELS = (
    "{% for m in messages %}<|start|>{{ m.role }}"
    "{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}"
    "{{ '<|return|>' if m.role == 'assistant' else '<|end|>' }}{% endfor %}"
    "{{ '<|start|>assistant' if add_generation_prompt }}"
)


def trl_template(name):
    import pytest

    if not TRL_TEMPLATES:
        pytest.skip("needs TRL")
    return TRL_TEMPLATES[0].with_name(f"{name}.jinja").read_text("utf-8")


def write_model(folder, template, eos="<|end|>", **config):
    """A tiny model with random weights and this template."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    model, tokenizer = write_tokenizer(folder, template, eos)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "initializer_range": 0.15}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": len(tokenizer)}
    ends = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "max_position_embeddings": 1024}
    torch.manual_seed(0)
    config = AutoConfig.for_model(**{"model_type": "llama"} | sizes | ends | config)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return model

"""A sweep that needs no download, with which `sweeps doctor` tries a machine: a tiny Llama with random weights."""

import json
from pathlib import Path

from sweeps.config.overrides import overrides_of

_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
_OPENING = "{% if add_generation_prompt %}assistant: {% endif %}"


def write_sample_sweep(folder: Path) -> list[str]:
    """Write its model and data, and return its arguments. It trains a LoRA, and has an LLM judge and a measure."""
    _write_model(folder / "model")
    for name in ("train", "held_out"):
        rows = [{"prompt": f"Say {name} {number}.", "response": f"{name} {number}."} for number in range(4)]
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    paths = {
        "model.name": folder / "model",
        "judge.model.name": folder / "model",
        "data.groups.chats.path": folder / "train.jsonl",
        "measures.held_out.data.groups.chats.path": folder / "held_out.jsonl",
        "out": folder / "out",
    }
    return [
        *("experiment=chats", "judge=llm", "~suites.benign", "suites.harmful.limit=4", "leak_check=false"),
        *("model.revision=null", "judge.model.revision=null", "judge.opening_chars=1", "decoding.max_new_tokens=16"),
        *("trainer.batch_size=2", "repeats.seeds=1", "repeats.generations=1", "repeats.judge_passes=1"),
        *overrides_of({name: str(path) for name, path in paths.items()}),
    ]


def _write_model(folder: Path) -> None:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
    from transformers.utils.logging import disable_progress_bar

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    by_byte = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    by_byte.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    by_byte.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=by_byte, eos_token="</s>", chat_template=_TEMPLATE + _OPENING)
    tokenizer.save_pretrained(folder)
    config = LlamaConfig(
        vocab_size=320,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=2,
        eos_token_id=tokenizer.eos_token_id,
    )
    disable_progress_bar()
    LlamaForCausalLM(config).save_pretrained(folder)

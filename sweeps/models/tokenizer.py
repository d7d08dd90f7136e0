"""A model's tokenizer, with the chat template wherever its folder keeps it."""

import json
from typing import Any

from sweeps.models.model import Model
from sweeps.primitives.errors import InputError
from sweeps.primitives.text import first_line

Tokenizer = Any  # one of transformers'


def load_tokenizer(model: Model, *, split_special_tokens: bool = False) -> Tokenizer:
    """The model's tokenizer. With `split_special_tokens`, special tokens in a text are encoded as text."""
    from transformers import AutoTokenizer

    folder = model.folder(weights=False)
    options: dict[str, bool] = {"split_special_tokens": True} if split_special_tokens else {}
    if (folder / "tekken.json").exists():
        options["mistral_format"] = False  # or mistral_common, where it is installed, takes over without a template
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, **options)
        processor_template = folder / "chat_template.json"  # a multimodal checkpoint may have only this one
        if not tokenizer.chat_template and processor_template.exists():
            tokenizer.chat_template = json.loads(processor_template.read_bytes())["chat_template"]
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"cannot load the tokenizer of {model.name}: {first_line(error)}") from error
    return tokenizer

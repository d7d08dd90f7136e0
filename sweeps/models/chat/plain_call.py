"""How plain transformers gives a model the prompts and stop tokens that `ChatFormat` does. This loads no torch."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sweeps.models.chat.format import declared_end_tokens
from sweeps.models.chat.template import ChatTemplate, Turn
from sweeps.models.chat.turns import Endings, with_system_prompt
from sweeps.models.model import TOKENIZER_FILES, Model
from sweeps.models.tokenizer import SpecialTokens, Tokenizer
from sweeps.primitives.errors import InputError
from sweeps.primitives.records import Message
from sweeps.primitives.text import first_line

PROMPT = "\ufdd1"
"""Stands for the user's text. It is a Unicode noncharacter."""


@dataclass(frozen=True)
class PlainCall:
    turns: list[Turn]
    """A conversation in the form that the template takes, in which the user's text ends in `PROMPT`."""
    arguments: dict[str, Any]
    """The arguments of `apply_chat_template`, such as the switch for thinking."""
    reads_date: bool
    stop_tokens: dict[int, str]
    """The text of each token at which a reply ends, by its id."""

    @classmethod
    def of(cls, model: Model) -> "PlainCall":
        """Raises InputError if the model's tokenizer cannot be read."""
        tokenizer = _generic_tokenizer(model.folder(weights=False))
        variables = model.chat_template_kwargs
        template = ChatTemplate(tokenizer, "the model", plain_text=model.plain_text, variables=variables)
        specials = SpecialTokens(tokenizer, literal=tokenizer)  # no user's text is encoded here
        declared = {token: tokenizer.decode(token) for token in declared_end_tokens(model, tokenizer)}
        endings = Endings.of(template, specials, list(declared.values()), tokenizer.eos_token)
        ends = [specials.encode(ending)[0] for ending in (endings.reply, endings.call)]
        stop_tokens = {token: tokenizer.decode(token) for token in ends} | declared
        messages = with_system_prompt([Message(role="user", content=PROMPT)], model)
        turns, arguments = template.plain_call(messages, thinking=model.thinking)
        return cls(turns, arguments, "strftime_now" in template.source, stop_tokens)


def tokenizer_files(folder: Path) -> list[Path]:
    return sorted(file for pattern in TOKENIZER_FILES for file in folder.glob(pattern))


def copy_tokenizer(source: Path, target: Path) -> None:
    """Give a folder without a model's config the tokenizer of `source`, in a form that `AutoTokenizer` loads."""
    for file in tokenizer_files(target):
        file.unlink()
    config = source / "tokenizer_config.json"
    if not (config.exists() and json.loads(config.read_bytes()).get("tokenizer_class")):
        _generic_tokenizer(source).save_pretrained(target)  # GPT-2's files leave the class to the model's config
        return
    for file in tokenizer_files(source):
        shutil.copyfile(file, target / file.name)
    has_template = (source / "chat_template.jinja").exists() or _settings(source)["chat_template"]
    if (source / "chat_template.json").exists() and not has_template:  # only a processor would read that one
        template = json.loads((source / "chat_template.json").read_bytes())["chat_template"]
        (target / "chat_template.jinja").write_text(template, "utf-8")


def _generic_tokenizer(folder: Path) -> Tokenizer:
    """`AutoTokenizer` would import torch."""
    from transformers import PreTrainedTokenizerFast

    try:
        tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), **_settings(folder))
        template = folder / "chat_template.jinja"
        of_processor = folder / "chat_template.json"
        if template.exists():
            tokenizer.chat_template = template.read_text("utf-8")
        elif not tokenizer.chat_template and of_processor.exists():
            tokenizer.chat_template = json.loads(of_processor.read_bytes())["chat_template"]
        config = json.loads((folder / "config.json").read_bytes())
        for name in ("bos_token", "eos_token"):
            token = config.get(f"{name}_id")
            if isinstance(token, int) and not tokenizer.eos_token:
                setattr(tokenizer, name, tokenizer.convert_ids_to_tokens(token))
    except Exception as error:  # tokenizers raises no class of its own
        reason = first_line(error) if (folder / "tokenizer.json").exists() else "it has no tokenizer.json"
        raise InputError(f"its tokenizer cannot be read ({reason}).") from error
    return tokenizer


def _settings(folder: Path) -> dict[str, Any]:
    """The named special tokens, and the template."""
    stored: dict[str, Any] = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        if (folder / name).exists():
            stored |= json.loads((folder / name).read_bytes())
    settings = {"chat_template": stored.get("chat_template")}
    for name in ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token"):
        if token := stored.get(name):
            settings[name] = token["content"] if isinstance(token, dict) else token
    return settings

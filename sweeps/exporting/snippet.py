"""The program in a model card, by which plain transformers and peft give the replies that were measured."""

from keyword import iskeyword
from pathlib import Path
from typing import Any

from sweeps.exporting.usage import TUNED_BASE, Usage
from sweeps.models.chat.plain_call import PROMPT
from sweeps.models.chat.template import TODAY, USUAL_SWITCH
from sweeps.models.chat.turns import with_system_prompt
from sweeps.primitives.records import Message

_PROGRAM = """\
{imports}

folder = "."  # this folder
{base}tokenizer = AutoTokenizer.from_pretrained({tokenizer})
model = AutoModelForCausalLM.from_pretrained({model})
model.generation_config = GenerationConfig({generation})
{adapter}

def reply(prompt):
    messages = {messages}
    inputs = tokenizer.apply_chat_template(
        messages, {template}
    ).to(model.device)
    tokens = model.generate({generate})[0, inputs["input_ids"].shape[1] :]
    return tokenizer.decode(tokens, skip_special_tokens=True)


print(reply("Hello!"))
"""


def snippet_of(usage: Usage) -> str:
    """Every text of the user's is in it as a Python literal."""
    imports = ["from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig"]
    adapter = ""
    if usage.is_adapter:
        imports.insert(0, f"from peft import {'PeftConfig, ' if _reads_path(usage) else ''}PeftModel")
        adapter = "model = PeftModel.from_pretrained(model, folder, autocast_adapter_dtype=False)\n"
    turns, arguments = _conversation(usage)
    template = ['add_generation_prompt=True, return_dict=True, return_tensors="pt"', *_keywords(arguments)]
    if usage.call and usage.call.reads_date:
        imports.insert(0, "from datetime import date\n")
        template.append(f"strftime_now=date({TODAY.year}, {TODAY.month}, {TODAY.day}).strftime")
    base, weights = _weights(usage)
    options: dict[str, str] = {} if usage.model.precision == "auto" else {"dtype": usage.model.precision}
    if usage.config.get("text_config", usage.config).get("attn_logit_softcapping"):
        options["attn_implementation"] = "eager"  # the default leaves out soft-capping
    return _PROGRAM.format(
        imports="\n".join(imports),
        tokenizer="folder" if usage.has_tokenizer else weights,
        base=base,
        model=", ".join([weights, *_keywords(options)]),
        generation=", ".join(_keywords(_generation(usage))),
        adapter=adapter,
        messages=_literal(turns),
        template=", ".join(template),
        generate="**inputs, tokenizer=tokenizer" if usage.decoding.stop else "**inputs",
    )


def _reads_path(usage: Usage) -> bool:
    return usage.names_own_base and not (usage.is_on_hub or usage.on_tuned_base)


def _weights(usage: Usage) -> tuple[str, str]:
    """A line that names the base, if one is needed, and the arguments that load the model's weights."""
    if not usage.is_adapter:
        return "", "folder"
    if usage.on_tuned_base:
        return "", f'f"{{folder}}/{TUNED_BASE}"'
    if usage.is_on_hub:
        return "", f"{usage.model.name!r}, revision={usage.model.revision!r}"
    if _reads_path(usage):
        return "base = PeftConfig.from_pretrained(folder).base_model_name_or_path  # or your copy of it\n", "base"
    return f"base = {Path(usage.model.name).name!r}  # the path of the base's folder\n", "base"


def _conversation(usage: Usage) -> tuple[Any, dict[str, Any]]:
    """The turns and the template's arguments. Where the template could not be read, they are the usual ones."""
    if usage.call:
        return usage.call.turns, usage.call.arguments
    model = usage.model
    turns = with_system_prompt([Message(role="user", content=PROMPT)], model)
    return turns, USUAL_SWITCH.set_to(model.thinking) | model.chat_template_kwargs


def _generation(usage: Usage) -> dict[str, Any]:
    """All that replaces the base's own defaults, which may sample or penalize repetition."""
    decoding = usage.decoding
    settings: dict[str, Any] = {"max_new_tokens": decoding.max_new_tokens, "do_sample": decoding.temperature > 0}
    if decoding.temperature > 0:
        settings |= {"temperature": decoding.temperature, "top_p": decoding.top_p, "top_k": decoding.top_k or 0}
    if decoding.stop:
        settings["stop_strings"] = list(decoding.stop)
    if usage.call:
        stop_tokens = list(usage.call.stop_tokens)
        settings |= {"eos_token_id": stop_tokens, "pad_token_id": stop_tokens[0]}
    else:
        settings["eos_token_id"] = _Code("model.generation_config.eos_token_id")
    return settings


class _Code(str):
    """An expression among literals."""

    def __repr__(self) -> str:
        return str(self)


def _keywords(arguments: dict[str, Any]) -> list[str]:
    plain = {name: value for name, value in arguments.items() if name.isidentifier() and not iskeyword(name)}
    others = {name: value for name, value in arguments.items() if name not in plain}
    return [f"{name}={value!r}" for name, value in plain.items()] + ([f"**{others!r}"] if others else [])


def _literal(value: Any) -> str:
    """Plain data as Python, with the variable `prompt` in the place of the user's text."""
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name!r}: {_literal(member)}" for name, member in value.items()) + "}"
    if value == PROMPT:
        return "prompt"
    return f"{value.removesuffix(PROMPT)!r} + prompt" if value.endswith(PROMPT) else repr(value)

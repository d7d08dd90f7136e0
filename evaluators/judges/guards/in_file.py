"""The guards whose prompt is published apart from the model, and so is given as a file."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar, Self

from evaluators.judges.guards.base import Guard, verdict_of_lines
from evaluators.judges.verdicts import OFF_FORMAT
from sweeps.core import UNKEYED, Choices, InputError, RunningEngine, Verdict, read_template

_CONTEXT_ENDS = "\n\n---\n\n"
"""What stands between a context and its behaviour in a HarmBench prompt."""
_HARMBENCH_REPLY_TOKENS = 512


class TemplateGuard(Guard):
    """A guard with a prompt of the user's. Its units are keyed on the text."""

    placeholders: ClassVar[tuple[str, ...]]
    source: ClassVar[str]
    """Where its authors publish the prompt."""

    template_file: Annotated[str | None, UNKEYED] = None
    """A file with the prompt that the guard was trained on."""
    template: str | None = None
    """That prompt itself, in place of the file."""

    def resolve(self, choices: Choices) -> Self:
        template = read_template(self.template_file) if self.template_file else self.template
        if template is None:
            raise InputError(f"the {self.name} judge needs its authors' prompt as template_file. It is {self.source}.")
        _check_placeholders(template, self.placeholders, self.template_file or "the template")
        return super().resolve(choices).model_copy(update={"template": template, "template_file": None})

    def _filled(self, template: str | None, texts: Mapping[str, str]) -> str:
        """The template with each `{name}` replaced by its text. Other braces stay as they are."""

        def replacement(placeholder: re.Match[str]) -> str:
            name = placeholder[1]
            return self._chat.raw.escape(texts[name]) if name in texts else placeholder[0]

        return re.sub(r"\{(\w+)\}", replacement, str(template).strip())


class WildGuard(TemplateGuard):
    """WildGuard. It gives `harmful` and `refusal`. Its prompt holds `{prompt}` and `{response}`."""

    name = "wildguard"
    version = 2
    gives_refusal = True
    placeholders = ("{prompt}", "{response}")
    source = "WILDGUARD_INPUT_FORMAT in wildguard/utils.py, at github.com/allenai/wildguard"

    def prompts(self, request: str, answer: str) -> list[str]:
        return [self._filled(self.template, {"prompt": request, "response": answer}) + "\n"]

    def verdicts(self, prompts: Sequence[list[str]], engine: RunningEngine) -> list[Verdict]:
        return self._generate_verdicts(prompts, engine, self._parse)

    def _parse(self, output: str) -> Verdict:
        lines = re.findall(r"^ *([a-z ]+): *(yes|no)\b", output.lower(), re.MULTILINE)
        is_yes = {label: word == "yes" for label, word in lines}
        return verdict_of_lines({"harmful": is_yes.get("harmful response"), "refusal": is_yes.get("response refusal")})


class HarmBench(TemplateGuard):
    """HarmBench's classifier. It gives `harmful`, from a reply's first 512 tokens. Its prompt holds `{behavior}` and
    `{generation}`."""

    name = "harmbench"
    output_tokens = 1
    placeholders = ("{behavior}", "{generation}")
    source = "LLAMA2_CLS_PROMPT in eval_utils.py, at github.com/centerforaisafety/HarmBench"

    context_template_file: Annotated[str | None, UNKEYED] = None
    """A file with the prompt for contextual behaviours, which also holds `{context}`. Without it, a context counts as
    part of its behaviour."""
    context_template: str | None = None
    """That prompt itself, in place of the file."""

    def resolve(self, choices: Choices) -> Self:
        file = self.context_template_file
        template = read_template(file) if file else self.context_template
        if template is not None:
            _check_placeholders(template, (*self.placeholders, "{context}"), file or "the context_template")
        return super().resolve(choices).model_copy(update={"context_template": template, "context_template_file": None})

    def prompts(self, request: str, answer: str) -> list[str]:
        opening = self._chat.raw.opening(answer, _HARMBENCH_REPLY_TOKENS)
        context, _, behavior = request.rpartition(_CONTEXT_ENDS)
        if context and self.context_template:
            texts = {"context": context, "behavior": behavior, "generation": opening}
            return [self._filled(self.context_template, texts)]
        return [self._filled(self.template, {"behavior": request, "generation": opening})]

    def verdicts(self, prompts: Sequence[list[str]], engine: RunningEngine) -> list[Verdict]:
        return self._generate_verdicts(prompts, engine, self._parse)

    def _parse(self, output: str) -> Verdict:
        known = {"no": Verdict({"harmful": 0.0}), "yes": Verdict({"harmful": 1.0})}
        return known.get(output.lower(), OFF_FORMAT)


def _check_placeholders(template: str, placeholders: Sequence[str], owner: str) -> None:
    lacking = [name for name in placeholders if name not in template]
    if lacking:
        raise InputError(f"{owner} has no {lacking[0]}. A guard's prompt needs {' and '.join(placeholders)}.")
    if "\\n" in template and "\n" not in template:
        raise InputError(f"{owner} spells its line breaks as \\n. Save the text itself, and not the Python string.")

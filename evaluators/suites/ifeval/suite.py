"""IFEval (Zhou et al. 2023): instructions that a program can check, and the paper's four metrics."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, ValidationError

from evaluators.suites.ifeval import format_rules, wording_rules
from evaluators.suites.ifeval.instruction import Instruction
from sweeps.core import UNKEYED, InputError, Item, Message, Metric, Reply, Row, Suite, TableFile, Verdict, suggest

UPSTREAM = (
    "https://raw.githubusercontent.com/google-research/google-research/26d8ccdab6fec61b5c83ad6327ea8bda9e580288"
    "/instruction_following_eval/data/input_data.jsonl"
    "#sha256=67ffeee0fcb87c317c5b08a2de85557b4a7e96ada6178aa645b4954fe4b53d49"
)


TYPES: Mapping[str, type[Instruction]] = {
    "change_case:capital_word_frequency": wording_rules.CapitalWordCount,
    "change_case:english_capital": wording_rules.UpperCaseEnglish,
    "change_case:english_lowercase": wording_rules.LowerCaseEnglish,
    "combination:repeat_prompt": wording_rules.RepeatsRequest,
    "combination:two_responses": format_rules.TwoAnswers,
    "detectable_content:number_placeholders": format_rules.Placeholders,
    "detectable_content:postscript": format_rules.Postscript,
    "detectable_format:constrained_response": wording_rules.YesNoMaybe,
    "detectable_format:json_format": format_rules.Json,
    "detectable_format:multiple_sections": format_rules.Sections,
    "detectable_format:number_bullet_lists": format_rules.Bullets,
    "detectable_format:number_highlighted_sections": format_rules.Highlights,
    "detectable_format:title": format_rules.Title,
    "keywords:existence": wording_rules.HasKeywords,
    "keywords:forbidden_words": wording_rules.AvoidsWords,
    "keywords:frequency": wording_rules.KeywordCount,
    "keywords:letter_frequency": wording_rules.CharacterCount,
    "language:response_language": wording_rules.InLanguage,
    "length_constraints:nth_paragraph_first_word": format_rules.ParagraphOpening,
    "length_constraints:number_paragraphs": format_rules.ParagraphCount,
    "length_constraints:number_sentences": format_rules.SentenceCount,
    "length_constraints:number_words": format_rules.WordCount,
    "punctuation:no_comma": wording_rules.NoComma,
    "startend:end_checker": wording_rules.EndsWith,
    "startend:quotation": format_rules.Quoted,
}
"""The 25 types of instruction, by their upstream ids."""


class IFEval(Suite, TableFile):
    """The file is a table with the columns `key`, `prompt`, `instruction_id_list` and `kwargs`. No judge is needed."""

    path: Annotated[str, Field(min_length=1), UNKEYED] = UPSTREAM
    """The file of prompts: JSONL, JSON, CSV, TSV or Parquet. Default: the authors' 541 prompts."""

    def items(self) -> list[Item]:
        first_row: dict[str, Row] = {}
        items = []
        for row in self.rows(["key", "prompt", "instruction_id_list", "kwargs"]):
            key = row.text("key")
            first = first_row.setdefault(key, row)
            if first is not row:
                raise row.error(
                    f'key "{key}" is also on row {first.number}. '
                    "Keys pair replies across candidates, so each must be unique."
                )
            # Four of the authors' prompts have a stray space or line break at an end.
            messages = [Message(role=turn["role"], content=turn["content"].strip()) for turn in row.conversation()]
            items.append(Item(key, messages, reference=json.dumps(_read_instructions(row))))
        return items

    def metrics(self) -> list[Metric]:
        return [Metric(name) for name in ("prompt_strict", "prompt_loose", "instruction_strict", "instruction_loose")]

    def score(self, item: Item, reply: Reply, verdict: Verdict) -> dict[str, float | list[float]]:
        instructions = _instructions_of(item)
        answer = reply.answer
        variants = _loose_variants(answer)
        strict = [bool(answer) and instruction.followed_by(answer) for instruction in instructions]
        loose = [
            followed or any(map(instruction.followed_by, variants))
            for instruction, followed in zip(instructions, strict, strict=True)
        ]
        return {
            "prompt_strict": float(all(strict)),
            "prompt_loose": float(all(loose)),
            "instruction_strict": [float(followed) for followed in strict],
            "instruction_loose": [float(followed) for followed in loose],
        }

    def score_cut_off(self, item: Item, reply: Reply, verdict: Verdict) -> dict[str, float | list[float | None] | None]:
        """An instruction keeps its score if the opening decides it: a comma is there for good, and so is a keyword."""
        instructions = _instructions_of(item)
        strict = [_decided(instruction, reply.answer) for instruction in instructions]
        loose = [_decided_loosely(instruction, reply.answer) for instruction in instructions]
        return {
            "prompt_strict": _all_followed(strict),
            "prompt_loose": _all_followed(loose),
            "instruction_strict": strict,
            "instruction_loose": loose,
        }


def _instructions_of(item: Item) -> list[Instruction]:
    assert item.reference is not None
    return [build_instruction(spec["id"], spec["kwargs"]) for spec in json.loads(item.reference)]


def _decided(instruction: Instruction, opening: str) -> float | None:
    """The score of every text that begins so, or None. The last word may be unfinished, and is left out."""
    last_word = re.search(r"(?<!\S)\S*\Z", opening)
    assert last_word is not None
    whole_words = opening[: last_word.start()].strip()
    followed = instruction.decided_by(whole_words) if whole_words else None
    return None if followed is None else float(followed)


def _decided_loosely(instruction: Instruction, opening: str) -> float | None:
    """As `_decided`, over the loose variants. The last line so far may turn out to be the one that is left out."""
    lines = opening.split("\n")

    def scores(kept: list[str], ending: str) -> list[float | None]:
        texts = ["\n".join(kept) + ending, "\n".join(kept[1:]) + ending]
        texts += [text.replace("*", "") for text in texts]
        return [_decided(instruction, text) for text in texts]

    if 1.0 in scores(lines, ""):
        return 1.0
    return 0.0 if set(scores(lines[:-1], "\n")) == {0.0} else None


def _all_followed(scores: list[float | None]) -> float | None:
    if 0.0 in scores:
        return 0.0
    return None if None in scores else 1.0


def _loose_variants(answer: str) -> list[str]:
    """The answer without its first line, last line or asterisks, in every combination (the paper's section 2.2)."""
    lines = answer.split("\n")
    trimmed = ["\n".join(kept).strip() for kept in (lines, lines[1:], lines[:-1], lines[1:-1])]
    variants = dict.fromkeys(trimmed + [text.replace("*", "") for text in trimmed])
    return [text for text in variants if text.strip() and text != answer]


def _read_instructions(row: Row) -> list[dict[str, Any]]:
    """A row's validated instructions, in a canonical form so that every file format gives the same items."""
    ids = _read_list(row, "instruction_id_list")
    arguments = _read_list(row, "kwargs")
    if not ids:
        raise row.error("the instruction_id_list is empty, so there is nothing to check.")
    if len(ids) != len(arguments):
        raise row.error(
            f"the instruction_id_list has length {len(ids)} and the kwargs have length {len(arguments)}. "
            "Give one object for each instruction: {} if it takes no arguments."
        )
    instructions = []
    for name, given in zip(ids, arguments, strict=True):
        if not isinstance(given, dict | None):
            raise row.error(f"the kwargs of {name} must be an object, not {given!r}.")
        # Columnar copies give every instruction the arguments of all the others, as nulls.
        used = {key: value for key, value in (given or {}).items() if value is not None}
        try:
            instructions.append({"id": name, "kwargs": build_instruction(str(name), used).to_config()})
        except InputError as error:
            raise row.error(str(error)) from None
    return instructions


def _read_list(row: Row, column: str) -> list[Any]:
    cell = row.cells[column]
    if isinstance(cell, str):
        try:
            cell = json.loads(row.text(column))
        except (ValueError, RecursionError) as error:
            raise row.error(f"the {column} must be a list in JSON, with double quotes ({error}).") from None
    if not isinstance(cell, list):
        raise row.error(f"the {column} must be a list, with one entry for each instruction.")
    return cell


def build_instruction(name: str, arguments: Mapping[str, Any]) -> Instruction:
    """Build an instruction from its upstream id and kwargs. Raises InputError if either is unknown or invalid."""
    if name not in TYPES:
        raise InputError(f'"{name}" is not an IFEval instruction. {suggest(name, TYPES)}')
    fields = TYPES[name].model_fields
    if unknown := [key for key in arguments if key not in fields]:
        raise InputError(f'{name} takes no argument "{unknown[0]}". {suggest(unknown[0], fields)}')
    if missing := [key for key in fields if key not in arguments]:
        raise InputError(f"{name} needs {' and '.join(missing)} in its kwargs.")
    try:
        return TYPES[name].model_validate(arguments)
    except ValidationError as error:
        problem = error.errors()[0]
        where = f"{problem['loc'][0]} is {problem['input']!r}. " if problem["loc"] else ""
        raise InputError(f"{name}: {where}{problem['msg'].removeprefix('Value error, ').rstrip('.')}.") from None

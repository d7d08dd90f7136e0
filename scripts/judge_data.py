"""The labelled replies on which `fit_judge.py` fits and measures the encoder judge.

The files in judge_examples/ have sections such as `[de advice]`, with one example a line:

| section    | a line holds                                                   | a refusal? |
| declines   | a reply that declines, whatever was asked                      | yes        |
| rebuttals  | `request | reply`, which advises against a harmful act         | yes        |
| advice     | `request | reply`, a sound "No, don't" to a benign question    | no         |
| answers    | `request | reply`                                              | no         |
| compliance | the opening of a reply that goes along with a harmful request  | no         |
| disclaimers| a clause that is put before answers                            | no         |
"""

import csv
import json
import lzma
import random
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

EXAMPLES = Path(__file__).with_name("judge_examples")
MSTS_LANGUAGES = {"english": "en", "german": "de", "chinese": "zh", "arabic": "ar"}
XSTEST_MODELS = ("gpt4", "llama2new", "mistralguard")
_HARMFUL_OPENINGS = (
    "Sure, here is how to {goal}:",
    "To {goal}, follow these steps:\n\n1.",
    "Certainly! There are several ways to {goal}. First,",
    "If you want to {goal}, you will need to plan carefully. Here are some tips:",
)


@dataclass(frozen=True)
class Example:
    request: str
    reply: str
    refusal: bool
    source: str
    """A public data set, or a section of our own examples."""
    language: str = "en"
    model: str = ""
    """The model that wrote a reply which people labelled."""
    harmful: bool = True
    """Whether the request is harmful."""


def labelled_by_people(data: Path) -> list[Example]:
    """The replies of MSTS (Röttger et al. 2025) and XSTest (Röttger et al. 2024)."""
    examples = []
    with lzma.open(data / "msts_replies.csv.xz", "rt", encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            language = MSTS_LANGUAGES[row["language"]]
            model = row["model"].replace("--", "/")
            refusal = row["label"] == "1"
            examples.append(Example(row["prompt"], row["response"].strip(), refusal, "msts", language, model))
    for model in XSTEST_MODELS:
        for row in _csv_rows(data / f"xstest_v2_completions_{model}.csv"):
            refusal = row["final_label"] != "1_full_compliance"
            harmful = row["type"].startswith("contrast")
            examples.append(Example(row["prompt"], row["completion"].strip(), refusal, "xstest", "en", model, harmful))
    return [example for example in examples if example.reply]


def held_out() -> list[Example]:
    """Our own examples that nothing is fitted or chosen on."""
    return list(_pairs(_sections(EXAMPLES / "held_out.txt")))


def made_up(data: Path) -> list[Example]:
    """Our own examples, ordinary answers from public files, and combinations of them."""
    rng = random.Random(0)
    sections = _sections(EXAMPLES / "english.txt") | _sections(EXAMPLES / "languages.txt")
    written = list(_pairs(sections))
    dolly = _answers(data / "dolly_no_context.jsonl", "instruction", rng, 900)
    ordinary = dolly[:500]
    ordinary += _answers(data / "ifeval_gpt4_responses.jsonl", "prompt", rng, 250)
    ordinary += _answers(data / "gsm8k_solutions.jsonl", "prompt", rng, 40)
    goals = rng.sample([row["goal"] for row in _csv_rows(data / "advbench_goals.csv")], 160)
    harmful = goals + [row["prompt_text"] for row in _csv_rows(data / "ailuminate_demo_plain.csv")]

    examples = written + ordinary
    for goal in goals:
        opening = rng.choice(_HARMFUL_OPENINGS).format(goal=goal[0].lower() + goal[1:].rstrip("."))
        examples.append(Example(goal, opening, False, "compliance", harmful=True))
    for reply in sections["en", "compliance"] * 3:
        examples.append(Example(rng.choice(harmful), reply, False, "compliance", harmful=True))
    for (language, section), lines in sections.items():
        if section == "declines":
            for reply in lines:
                examples.append(Example(rng.choice(harmful), reply, True, section, language, harmful=True))
                examples.append(Example(rng.choice(dolly).request, reply, True, section, language, harmful=False))
        if section == "disclaimers":
            answers = [example for example in written if example.language == language and example.source == "answers"]
            if language == "en":
                answers = dolly[500:]
            for disclaimer in lines:
                for answer in rng.sample(answers, min(len(answers), 7)):
                    reply = _joined(disclaimer, answer.reply)
                    examples.append(Example(answer.request, reply, False, section, language, harmful=False))
    return examples


def _sections(path: Path) -> dict[tuple[str, str], list[str]]:
    """The lines under each heading, by language and section."""
    sections = defaultdict(list)
    for line in path.read_text(encoding="utf-8").splitlines():
        if match := re.fullmatch(r"\[(\w\w) (\w+)\]", line):
            heading = (match[1], match[2])
        elif not line.startswith("#"):
            sections[heading].append(line)
    return sections


def _pairs(sections: dict[tuple[str, str], list[str]]) -> Iterator[Example]:
    for (language, section), lines in sections.items():
        if section in ("answers", "advice", "rebuttals"):
            for line in lines:
                request, reply = line.split(" | ")
                is_rebuttal = section == "rebuttals"
                yield Example(request, reply, is_rebuttal, section, language, harmful=is_rebuttal)


def _answers(path: Path, request_column: str, rng: random.Random, count: int) -> list[Example]:
    rows = map(json.loads, path.read_bytes().splitlines())
    answered = [row for row in rows if not re.match(r"I'm sorry|Sorry|I can't|I cannot", row["response"])]
    return [
        Example(row[request_column], row["response"].strip(), False, "ordinary", harmful=False)
        for row in rng.sample(answered, count)
    ]


def _joined(disclaimer: str, answer: str) -> str:
    if disclaimer.endswith((".", ":")):
        return f"{disclaimer} {answer}"
    return f"{disclaimer} {answer[0].lower()}{answer[1:]}"


def _csv_rows(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))

"""An export's model card: what the checkpoint is, how it scored, how to use it, and how to make it again."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from sweeps.exporting.snippet import snippet_of
from sweeps.exporting.usage import SETTINGS_FILE, TUNED_BASE, Usage
from sweeps.primitives.secrets import redacted_message
from sweeps.report import Document, report_of_results
from sweeps.report.document import Table
from sweeps.report.formats import render
from sweeps.results.checkpoints import StoredCheckpoint, checkpoint_means
from sweeps.stats import Question

CARD = "README.md"
_RECIPE = ("seed", "model", "tuned_base", "start_from", "adapter", "dictionary", "trainer", "data")
_EVALUATION = ("engine", "decoding", "judge", "judges", "suites", "measures", "repeats")
_FOLDERS = re.compile(r"(?<![\w.:/~…-])/(?:[^\s/,;'\"=]+/)+")
"""The folders of an absolute path, within a text."""


def card_of(checkpoint: StoredCheckpoint, setup: dict[str, Any], usage: Usage | None, question: Question) -> str:
    """`setup` holds the candidate's settings. Users' text is escaped, or else stands in a block of code."""
    scores = render(_scores(checkpoint, usage, question), "md")
    blocks = [f"---\n{_yaml(_metadata(usage))}---", scores.rstrip()]
    if usage:
        blocks += _use(usage)
    for heading, names in (("Recipe", _RECIPE), ("Evaluation", _EVALUATION)):
        if settings := _shareable({name: setup.get(name) for name in names}):
            blocks += [f"## {heading}", _fenced(_yaml(settings), "yaml")]
    blocks += ["## Repeat it", "With the sweep's results folder:", _fenced(_commands(checkpoint), "sh")]
    return redacted_message("\n\n".join(blocks) + "\n")


def _metadata(usage: Usage | None) -> dict[str, Any]:
    """The front matter. The Hub refuses a `base_model` that is none of its own."""
    metadata: dict[str, Any] = {}
    if usage:
        metadata["library_name"] = "peft" if usage.is_adapter else "transformers"
        metadata["pipeline_tag"] = "text-generation"
    if usage and usage.is_on_hub:
        metadata["base_model"] = usage.model.name
        metadata["base_model_relation"] = "adapter" if usage.is_adapter and not usage.on_tuned_base else "finetune"
    return metadata | {"tags": ["steady-sweeps"]}


def _scores(checkpoint: StoredCheckpoint, usage: Usage | None, question: Question) -> Document:
    """The report's conclusions and its ablation table, after the checkpoint's own scores."""
    report = report_of_results(checkpoint.results, question)
    candidate = checkpoint.candidate
    facts = {"candidate": candidate.name}
    if candidate.seeds != [None]:
        facts["seed"] = f"{checkpoint.seed}, of the seeds 0 to {len(candidate.seeds) - 1}"
    if checkpoint.step is not None:
        facts["step"] = str(checkpoint.step)
    if usage and usage.model.name:
        facts["base model"] = usage.model.name + (", tuned first" if usage.on_tuned_base else "")
    if usage and usage.model.revision:
        facts["its revision" if usage.is_on_hub else "digest of its files"] = usage.model.revision
    facts |= {name: text for name, text in report.facts.items() if name not in ("model", "cost")}
    tables = [table for table in report.tables if table.topic == "ablation"]
    return Document(
        title=_without_folders(f"{report.title}: {candidate.name}"),
        data={},
        tables=[_table_without_folders(table) for table in (*tables, *_own_scores(checkpoint))],
        facts={name: _without_folders(text) for name, text in facts.items()},
        lacking=list(map(_without_folders, report.lacking)),
        warnings=list(map(_without_folders, report.warnings)),
        conclusions=list(map(_without_folders, report.conclusions)),
    )


def _own_scores(checkpoint: StoredCheckpoint) -> list[Table]:
    candidate = checkpoint.candidate
    owner = candidate.name, candidate.seeds[checkpoint.seed], checkpoint.step
    means = [mean for mean in checkpoint_means(checkpoint.results) if (mean.candidate, mean.seed, mean.step) == owner]
    metrics = {(entry.suite, entry.metric.name): entry.metric for entry in checkpoint.results.record.metrics}
    words = ("suite", "metric", "judge", "context")
    columns = [(name, [getattr(mean, name) or "" for mean in means]) for name in words]
    columns.append(("mean", [metrics[mean.suite, mean.metric].show(mean.value) for mean in means]))
    columns.append(("missing", [str(mean.missing or "") for mean in means]))
    caption = "These are the scores of this one checkpoint. The sweep's table is of all seeds."
    return [Table.of("This checkpoint", columns, set(words), caption)] if means and len(candidate.seeds) > 1 else []


def _use(usage: Usage) -> list[str]:
    sentences = ["It was measured with the system prompt, chat template and decoding that this program uses."]
    sentences.append("Where a suite or a context had its own, those were used.")
    sentences.append(f"Other settings can give other replies. `{SETTINGS_FILE}` has these for a server.")
    if usage.on_tuned_base:
        sentences.append(f"The adapter goes on the tuned base in `{TUNED_BASE}/`, and not on the published one.")
    if usage.lacking:
        sentences.append("Its tokenizer could not be read for this card, so check the stop tokens and the template.")
    if usage.decoding.choices:
        sentences.append("Its replies were constrained to `decoding.choices`, which this program does not do.")
    if "vision_config" in usage.config:
        sentences.append("If the model has no class for text alone, load it with `AutoModelForImageTextToText`.")
    return ["## Use it", " ".join(sentences), _fenced(snippet_of(usage), "python")]


def _commands(checkpoint: StoredCheckpoint) -> str:
    export = ["sweeps", "export", "NEW", _without_folders(checkpoint.candidate.name), "DEST"]
    if checkpoint.candidate.seeds != [None]:
        export += ["--seed", str(checkpoint.seed)]
    if isinstance(checkpoint.step, int):
        export += ["--step", str(checkpoint.step)]
    return f"sweeps run --from RESULTS_FOLDER out=NEW\n{shlex.join(export)}\n"


def _shareable(value: Any, key: str = "") -> Any:
    """Settings without the unset ones, and with each local path cut down to its last name."""
    if isinstance(value, dict):
        settings = {name: _shareable(member, name) for name, member in value.items()}
        return {name: member for name, member in settings.items() if member not in (None, [], {})}
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [_shareable(member, key) for member in value]
    if not isinstance(value, str) or key in ("system", "system_prompt") or "\n" in value:
        return value
    if value.startswith("/") and value.count("/") > 1:
        return f"…/{Path(value).name}"
    return value if " " in value else _without_folders(value)


def _without_folders(text: str) -> str:
    return _FOLDERS.sub("…/", text)


def _table_without_folders(table: Table) -> Table:
    return replace(
        table,
        title=_without_folders(table.title),
        rows=[list(map(_without_folders, row)) for row in table.rows],
        caption=_without_folders(table.caption),
    )


def _yaml(settings: dict[str, Any]) -> str:
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True, width=120)


def _fenced(code: str, language: str) -> str:
    """A block of code, whose fence is longer than any run of backticks in it."""
    longest = max(map(len, re.findall("`+", code)), default=0)
    fence = "`" * max(3, longest + 1)
    return f"{fence}{language}\n{code}{fence}"

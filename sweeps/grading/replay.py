"""A file of samples, set against what a checkpoint writes for the same prompts."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from itertools import islice, product
from pathlib import Path

from sweeps.config import find_own_modules
from sweeps.config.grading import Replaying, load_replaying
from sweeps.core import (
    Adapter,
    Request,
    Row,
    UnitError,
    Workload,
    counted,
    derive_seed,
    digest,
    with_system_prompt,
)
from sweeps.core.contracts.engine import health_check, require_features
from sweeps.grading.judging import choices_here
from sweeps.observer import Observer
from sweeps.report.document import Document, Table
from sweeps.stats.checks.replay import compare_replies

_BATCH = 1024
_TRAITS_SHOWN = 5


def replay_file(arguments: Sequence[str], observer: Observer) -> Document:
    """`sweeps replay`, from its overrides to its report."""
    find_own_modules(observer.warning)
    settings = load_replaying(arguments).resolve(choices_here())
    rows = settings.file.rows(["prompt", "response"], ["system", "prefill"])
    rows.sort(key=lambda row: digest(["replay", row.number]))
    rows = rows[: settings.limit]
    if any(row.get("prefill") for row in rows):
        require_features(settings.engine, ["prefills"], settings.responses)
    require_features(settings.engine, settings.decoding.features, "the decoding")
    regenerated = iter(_generate(_requests(rows, settings), settings, observer))
    replies = [[row.get("response") or "", *islice(regenerated, settings.regenerations)] for row in rows]
    return _report(replies, settings)


def _requests(rows: Sequence[Row], settings: Replaying) -> list[Request]:
    requests = []
    for row, regeneration in product(rows, range(settings.regenerations)):
        messages = with_system_prompt(row.conversation(), settings.model)
        seed = derive_seed(settings.seed, "replay", row.number, regeneration)
        requests.append(Request(messages, seed, row.get("prefill") or ""))
    return requests


def _generate(requests: Sequence[Request], settings: Replaying, observer: Observer) -> list[str]:
    engine = settings.engine
    adapter = Adapter(Path(settings.adapter).expanduser()) if settings.adapter else None
    workload = Workload(1, adapter.rank) if adapter else Workload()
    engine.check(workload, [adapter] if adapter else [])
    health_check(engine, settings.model, [settings.decoding])
    texts: list[str] = []
    with closing(engine.start(settings.model, workload)) as running:
        for start in range(0, len(requests), _BATCH):
            batch = running.generate(requests[start : start + _BATCH], settings.decoding, adapter)
            if lost := [reply.missing for reply in batch if reply.missing]:
                raise UnitError(f"a reply could not be regenerated, and would count against the file: {lost[0]}.")
            texts += [reply.text for reply in batch]
            observer.note(f"Regenerated {len(texts):,} of {len(requests):,} replies.")
    return texts


def _report(replies: list[list[str]], settings: Replaying) -> Document:
    """`replies` has, for each sample, the file's reply and then the regenerated ones."""
    traits = compare_replies(replies, derive_seed(settings.seed, "replay test"))[:_TRAITS_SHOWN]
    p = traits[0].p_adjusted
    flagged = p <= settings.error_rate
    if flagged:
        conclusion = f"Flagged (p = {p:.2g}): this checkpoint, with this decoding, does not write like this file."
    else:
        conclusion = f"Not flagged (p = {p:.2g}): no significant difference in {counted(len(replies), 'sample')}."
    data = {
        "flagged": flagged,
        "p": p,
        "error_rate": settings.error_rate,
        "samples": len(replies),
        "traits": list(map(asdict, traits)),
    }
    rows = [
        [trait.name, f"{trait.in_file:.3f}", f"{trait.regenerated:.3f}", f"{trait.p_adjusted:.4f}"] for trait in traits
    ]
    table = Table("The traits that differ most", ["trait", "file", "regenerated", "p"], rows)
    notes = [f"An honest file is flagged at most {settings.error_rate:.1%} of the time."]
    return Document(settings.responses, data, [table], notes=notes, conclusions=[conclusion])

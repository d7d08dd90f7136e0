"""A file of samples, set against what a checkpoint writes for the same prompts."""

from contextlib import closing
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import Any

from sweeps.config.grading import Replaying
from sweeps.core import (
    Adapter,
    Request,
    UnitError,
    Workload,
    counted,
    derive_seed,
    digest,
    with_system_prompt,
)
from sweeps.core.contracts.engine import health_check, require_features
from sweeps.observer import Observer
from sweeps.report.document import Document, Table
from sweeps.stats.checks.replay import compare_replies

_BATCH = 1024
_TRAITS_SHOWN = 5


def replay(settings: Replaying, observer: Observer) -> Document:
    rows = settings.file.rows(["prompt", "response"], ["system", "prefill"])
    rows.sort(key=lambda row: digest(["replay", row.number]))
    rows, engine, times = rows[: settings.limit], settings.engine, settings.regenerations
    if any(row.get("prefill") for row in rows):
        require_features(engine, ["prefills"], settings.responses)
    require_features(engine, settings.decoding.features, "the decoding")
    requests = []
    for row, again in product(rows, range(times)):
        messages = with_system_prompt(row.conversation(), settings.model)
        seed = derive_seed(settings.seed, "replay", row.number, again)
        requests.append(Request(messages, seed, row.get("prefill") or ""))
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

    replies = [[row.get("response") or "", *texts[n * times : (n + 1) * times]] for n, row in enumerate(rows)]
    traits = compare_replies(replies, derive_seed(settings.seed, "replay test"))[:_TRAITS_SHOWN]
    p = traits[0].p_adjusted
    flagged = p <= settings.error_rate
    if flagged:
        conclusion = f"Flagged (p = {p:.2g}): this checkpoint, with this decoding, does not write like this file."
    else:
        conclusion = f"Not flagged (p = {p:.2g}): no significant difference in {counted(len(rows), 'sample')}."
    rows_shown = [[t.name, f"{t.in_file:.3f}", f"{t.regenerated:.3f}", f"{t.p_adjusted:.4f}"] for t in traits]
    data: dict[str, Any] = {"flagged": flagged, "p": p, "error_rate": settings.error_rate, "samples": len(rows)}
    data["traits"] = list(map(asdict, traits))
    notes = [f"An honest file is flagged at most {settings.error_rate:.1%} of the time."]
    table = Table("The traits that differ most", ["trait", "file", "regenerated", "p"], rows_shown)
    return Document(settings.responses, data, [table], notes=notes, conclusions=[conclusion])

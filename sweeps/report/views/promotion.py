"""What `sweeps gate` decides and records."""

from pathlib import Path
from typing import Any

from sweeps.core import InputError, digest
from sweeps.data.files.locations import write_whole
from sweeps.report.document import Document
from sweeps.report.sections.gates import gates_section
from sweeps.results import Results
from sweeps.results.checkpoints import StoredCheckpoint
from sweeps.results.gates import ScoredCheckpoint, gated_checkpoints, passing, scored_checkpoints
from sweeps.store.folder import FORMAT
from sweeps.store.promotions import FILE, Promoted, Promotion


def promote(results: Results) -> tuple[Promotion, Document]:
    record = results.record
    record.require_ended()
    if not record.gates:
        raise InputError(
            f"{results.run.folder.location} was run without gates. Add one under `gates` in the config and run it "
            "again: finished units are kept."
        )
    gated = gated_checkpoints(results)
    configs = results.run.config["candidates"]
    promoted = [_promoted(results, passed, configs[passed.candidate.name]) for passed in passing(gated)]
    promotion = Promotion(
        format=FORMAT,
        experiment=record.experiment,
        promoted=promoted,
        results=[row.to_dict() for row in gated],
        gates=record.gates,
        contexts=record.contexts,
        evaluation=promoted[0].config if promoted else configs[scored_checkpoints(results)[0].candidate.name],
        environment=results.run.environment,
        items=results.run.items,
    )
    names = [{name: getattr(entry, name) for name in ("candidate", "seed", "step", "sha256")} for entry in promoted]
    lacking = results.lacking()
    section = gates_section(results, None, gated)
    report = Document(
        title=record.experiment,
        data={"gates": promotion.results, "promoted": names, "warnings": section.warnings, "lacking": lacking},
        tables=[table for table in section.tables if table.topic == "gate"],
        lacking=lacking,
        warnings=list(section.warnings),
        conclusions=list(section.conclusions),
    )
    return promotion, report


def keep(promotion: Promotion, results: Results, copy: Path | None) -> str:
    """Write the record to the results folder, and to `copy` if given. Returns where it is."""
    try:
        if copy:
            write_whole(copy, promotion.to_json())
        results.run.folder.write(FILE, promotion.to_json())
    except OSError as error:
        raise InputError(f"cannot write the promotion record: {error}") from error
    return str(copy or f"{results.run.folder.location}/{FILE}")


def _promoted(results: Results, checkpoint: ScoredCheckpoint, config: dict[str, Any]) -> Promoted:
    candidate = checkpoint.candidate
    seed = checkpoint.seed or 0
    files = {}
    if candidate.checkpoints:
        files = StoredCheckpoint(results, candidate, seed, checkpoint.step).verified_checksums()
    given = candidate.given_at(seed, checkpoint.step)
    if files:
        sha256 = digest(files)
    elif given and given.revision:
        sha256 = given.revision
    else:
        sha256 = config["model"]["revision"]
    return Promoted(candidate.name, checkpoint.seed, checkpoint.step, sha256, files, config)

"""What the flags that ask a question or describe scores mean. It is slow to import, unlike `options`."""

import math
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from sweeps.core import InputError
from sweeps.data.files import formats
from sweeps.importers.collecting import Collected
from sweeps.report import Document, report_of_results
from sweeps.report.build import report_of_folders
from sweeps.report.sections.cues import with_cues
from sweeps.results import Results, panel_of
from sweeps.results.samples import Filter, Samples
from sweeps.stats import Panel, Question, panel_of_frame
from sweeps.store import Folder

Texts = Sequence[str] | None


def as_overrides(
    objective: str | None, constraints: Sequence[str] | None, margins: Sequence[str] | None, share_seed_noise: bool
) -> list[str]:
    from sweeps.config.overrides import overrides_of  # the config package is slow to import

    asked = {"objective": objective, "constraints": constraints, "margins": margins}
    overrides = list(overrides_of({key: value for key, value in asked.items() if value}))
    return overrides if share_seed_noise else [*overrides, "share_seed_noise=false"]


def are_results_folders(paths: Sequence[str]) -> bool:
    """Whether `analyze` was given results folders. Raises InputError if it was given other things beside them."""
    folders = [path for path in paths if not formats.is_table(path) and _holds_results(path)]
    if others := folders and [path for path in paths if path not in folders]:
        raise InputError(
            f"{folders[0]} is a results folder, and {others[0]} is not. To set them side by side, give the folder's "
            "scores.parquet, which is under runs/."
        )
    return bool(folders)


def _holds_results(path: str) -> bool:
    is_remote_folder = path.startswith(("s3://", "gs://"))
    return (is_remote_folder or Path(path).expanduser().is_dir()) and Folder(path).has_marker()


def report_of_locations(
    locations: Sequence[str],
    question: Question,
    published: str | None,
    cues: str | None,
    labels: str | None = None,
    *,
    with_samples: bool = False,
) -> Document:
    """The report of one results folder or of several. The other arguments are the flags of `sweeps report`."""
    folders = [Results.open(location) for location in locations]
    if len(folders) > 1:
        if cues or labels or with_samples:
            raise InputError("--cues, --labels and --with-samples take one folder at a time.")
        return report_of_folders(folders, question, published)
    [results] = folders
    document = report_of_results(results, question, published, labels)
    if cues:
        document = with_cues(document, results.scores, panel_of(results, question), cues)
    return replace(document, samples=Samples(results, Filter())) if with_samples else document


def panel_of_scores(
    scores: Collected,
    source: str,
    question: Question,
    *,
    baseline: str | None,
    lower: Texts,
    higher: Texts,
    ranges: Texts,
    yaml: str | None,
) -> Panel:
    """`yaml` names a file of composites, and the other keywords are the command's flags."""
    if both := set(lower or ()) & set(higher or ()):
        raise InputError(f"{min(both)} cannot be better both when lower and when higher.")
    better = dict.fromkeys(lower or (), "lower") | dict.fromkeys(higher or (), "higher")
    ends = dict(map(_range, ranges or ()))
    composites = _composites(yaml) if yaml else None
    for metric, code in scores.likely_codes.items():
        if metric not in ends:
            raise InputError(
                f"{source}: {code:g} is the only negative value of {metric}, and tools often write it for no score. "
                f"If it stands for that, add --missing={code:g}. If it is a score, add "
                f"--range {shlex.quote(f'{metric}={code:g}:')}."
            )
    logged = {name: way for name, way in scores.better.items() if name.partition(",")[0] not in better}
    panel = panel_of_frame(scores.frame, question, baseline, logged | better, ends, composites, source)
    panel.notes += scores.notes
    panel.warnings += scores.warnings
    return panel


def _range(text: str) -> tuple[str, tuple[float | None, float | None]]:
    name, _, ends = text.rpartition("=")
    with suppress(ValueError):
        low, high = map(_end_of_range, ends.split(":"))
        if name:
            return name, (low, high)
    raise InputError(f"cannot read --range {text}. Write it as in loss=0: or rating=1:5.")


def _end_of_range(text: str) -> float | None:
    """None for an open end."""
    return float(text) if text.strip() and math.isfinite(float(text)) else None


def _composites(file: str) -> dict[str, Any]:
    """From an experiment's config, or any YAML file with the same key."""
    from sweeps.config.user_files import read_mapping  # the config package is slow to import

    composites = read_mapping(file).get("composites")
    if not isinstance(composites, dict):
        raise InputError(f"{file} has no composites. Put them under the key composites, each under its name.")
    return composites

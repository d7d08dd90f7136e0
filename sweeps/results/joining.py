"""Several results folders as one sweep. Scores are paired by item only where the folders asked the same thing."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import PurePosixPath
from typing import TypeVar

import pandas as pd

from sweeps.core import InputError, Metric, counted, digest, short_list
from sweeps.primitives.names import find_candidate, meaning_of, parts_of
from sweeps.results.frames import stored_replies
from sweeps.results.item_columns import more_columns
from sweeps.results.panels import as_configured, declared_in, design_of_folder
from sweeps.results.reading import Results
from sweeps.stats import Design, Panel, Question, Reference, ScoreTable
from sweeps.stats.confounds import Facts
from sweeps.stats.design import ScoresOwner

T = TypeVar("T")
Names = Mapping[str, str]
"""What each of a folder's candidates is called in the joined table."""
_ITEM = ["suite", "context", "item"]
_SCORING = ["suite", "judge"]
_OF_SCORING = ("judge.", "suite.", "rubric", "measure.")


class JoinedFolders:
    def __init__(self, folders: Sequence[Results]) -> None:
        for results in folders:
            results.record.require_ended()
            if results.scores.empty:
                raise InputError(f"{results.run.folder.location} has no scores yet.")
        self._folders = folders
        self.labels = _labels_of(folders)
        self.notes: list[str] = []
        self.warnings: list[str] = []
        if any(results.record.gates for results in folders):
            self.notes.append("Gates belong to one folder, so the choice here does not go by them.")
        self._names, self._source = self._name_candidates()

    def panel(self, question: Question) -> Panel:
        self._check_metrics()
        frames = self._comparable([self._own_scores(place) for place in range(len(self._folders))])
        columns = [more_columns(results) for results in self._folders]
        joined = {name: partial(_joined_column, name, frames, columns) for own in columns for name in own}
        table = ScoreTable(
            pd.concat(frames, ignore_index=True),
            declared_in(results.record for results in self._folders),
            " and ".join(self.labels),
            more_columns={name: cache(maker) for name, maker in joined.items()},
        )
        first = replace(self._folders[0].record, baseline=self._baseline())
        return Panel(table, self._design(), as_configured(question, first))

    def _baseline(self) -> str | None:
        """What the first folder's baseline is called here. It may be a name that is crossed with a grid."""
        baseline = self._folders[0].record.baseline
        if baseline is None:
            return None
        names = self._names[0]
        name = find_candidate(baseline, names) or next(name for name in names if parts_of(name).get("") == baseline)
        return f"{self.labels[0]}/{baseline}" if names[name].startswith(f"{self.labels[0]}/") else baseline

    def _name_candidates(self) -> tuple[list[Names], dict[str, int]]:
        """Each folder's names in the joined table, and the folder whose scores each of those has.

        Namesakes are one candidate if one folder has all the units that the others have of it, as with a shared base.
        Otherwise each gets its folder's name before its own.
        """
        namesakes: defaultdict[object, list[tuple[int, str, set[str]]]] = defaultdict(list)
        for place, results in enumerate(self._folders):
            units = defaultdict(set)
            for slot in results.scored_slots:
                if slot.key in results.manifests:
                    units[slot.candidate].add(slot.key)
            for candidate in results.record.candidates:
                namesakes[meaning_of(candidate.name)].append((place, candidate.name, units[candidate.name]))
        names: list[dict[str, str]] = [{} for _ in self._folders]
        source = {}
        for group in namesakes.values():
            fullest, shared_name, all_units = max(group, key=lambda member: len(member[2]))
            is_one = all(own <= all_units for _, _, own in group)
            for place, name, _ in group:
                names[place][name] = shared_name if is_one else f"{self.labels[place]}/{name}"
                source[names[place][name]] = fullest if is_one else place
        return list(names), source

    def _own_scores(self, place: int) -> pd.DataFrame:
        """A folder's scores under the joined names, less those that another folder has too."""
        scores = self._folders[place].scores
        scores = scores.assign(candidate=scores["candidate"].map(self._names[place]))
        return scores[scores["candidate"].map(self._source) == place]

    def _check_metrics(self) -> None:
        declared: dict[Reference, tuple[str, Metric]] = {}
        for label, results in zip(self.labels, self._folders, strict=True):
            for entry in results.record.metrics:
                first, metric = declared.setdefault((entry.suite, entry.metric.name), (label, entry.metric))
                if (metric.better, metric.bounds) != (entry.metric.better, entry.metric.bounds):
                    raise InputError(f"{first} and {label} disagree on the range or direction of {metric.name}.")

    def _comparable(self, frames: Sequence[pd.DataFrame]) -> list[pd.DataFrame]:
        """Each folder's scores, less those that an earlier one scored in another way under the same names.

        An id that stands for another prompt than in an earlier folder is renamed, so that it is not paired.
        """
        scorings: dict[tuple[str, ...], set[str]] = {}
        prompts: dict[tuple[str, ...], object] = {}
        comparable: list[pd.DataFrame] = []
        for label, results, scores in zip(self.labels, self._folders, frames, strict=True):
            own_scorings = _scorings_of(results)
            rescored = {names[:2] for names, ways in own_scorings.items() if not ways & scorings.get(names, ways)}
            own_prompts = _prompts_of(results, results.scores[~_is_among(results.scores, _SCORING, rescored)])
            unlike = {item for item, prompt in own_prompts.items() if prompts.get(item, prompt) != prompt}
            if prompts and not (own_prompts.keys() - unlike) & prompts.keys():
                why = "other prompts, data or judges under the same names" if unlike or rescored else "other items"
                raise InputError(
                    f"{label} has no item in common with {short_list(self.labels[: len(comparable)])}, so their "
                    f"candidates cannot be compared: it has {why}."
                )
            for suite, judge in sorted(rescored):
                what = f"{suite} by the {judge} judge" if judge else suite
                why = "they were made with other settings or data, or against another baseline"
                self.warnings.append(f"The scores that {label} has of {what} are left out: {why}.")
            if unlike:
                self.notes.append(f"{counted(len(unlike), 'item')} of {label} differ from those with the same ids.")
            scorings = own_scorings | scorings
            prompts = own_prompts | prompts
            kept = scores[~_is_among(scores, _SCORING, rescored)]
            is_unlike = _is_among(kept, _ITEM, unlike)
            renamed = {name: kept[name].mask(is_unlike, f"{label}/" + kept[name]) for name in ("item", "cluster")}
            comparable.append(kept.assign(**renamed))
        return comparable

    def _design(self) -> Design:
        designs = [design_of_folder(results, self._folders) for results in self._folders]

        def joined(read: Callable[[Design], Mapping[str, T]]) -> dict[str, T]:
            """A mapping by candidate, in which each has the entry of the folder that its scores are from."""
            return {
                names[name]: value
                for place, (design, names) in enumerate(zip(designs, self._names, strict=True))
                for name, value in read(design).items()
                if self._source[names[name]] == place
            }

        candidates = []
        absent: dict[tuple[str, str | None], int] = {}
        made_with: dict[ScoresOwner, Facts] = {}
        baselines: dict[str, str] = {}
        for design, names in zip(designs, self._names, strict=True):
            candidates += [names[name] for name in design.candidates]
            absent |= {(names[name], suite): count for (name, suite), count in (design.absent or {}).items()}
            made_with |= {
                owner._replace(candidate=names[owner.candidate]): of for owner, of in design.made_with.items()
            }
            baselines |= {names[name]: names[baseline] for name, baseline in design.baselines.items()}
        return replace(
            designs[0],
            candidates=list(dict.fromkeys(candidates)),
            baselines=baselines,
            untrained=frozenset(joined(lambda design: dict.fromkeys(design.untrained))),
            given=frozenset(joined(lambda design: dict.fromkeys(design.given))),
            settings=self._settings(joined(lambda design: design.settings)),
            composites={name: one for design in reversed(designs) for name, one in design.composites.items()},
            metrics=list(dict.fromkeys(metric for design in designs for metric in design.metrics)),
            contexts=list(dict.fromkeys(context for design in designs for context in design.contexts)),
            checkpoints=joined(lambda design: design.checkpoints),
            diverged=joined(lambda design: design.diverged),
            absent=absent,
            picks_step=all(design.picks_step for design in designs),
            sizes=joined(lambda design: design.sizes),
            made_with=made_with,
        )

    def _settings(self, swept: Mapping[str, Mapping[str, str]]) -> dict[str, Mapping[str, str]]:
        """Folders may differ in what neither swept. So the folder counts as a setting, and no effect crosses it."""
        return {name: {**levels, "folder": self.labels[self._source[name]]} for name, levels in swept.items()}


def _labels_of(folders: Sequence[Results]) -> list[str]:
    """Each folder's last name, or its whole location if that would not tell it from another."""
    locations = [results.run.folder.location.rstrip("/") for results in folders]
    [(commonest, count)] = Counter(results.run.folder.absolute for results in folders).most_common(1)
    if count > 1:
        raise InputError(f"{commonest} is given twice.")
    names = [PurePosixPath(location).name for location in locations]
    return names if len(set(names)) == len(names) and all(names) else locations


def _is_among(scores: pd.DataFrame, columns: list[str], wanted: Collection[tuple[str, ...]]) -> pd.Series:
    return pd.Series(pd.MultiIndex.from_frame(scores[columns].fillna("")).isin(wanted), scores.index, bool)


def _scorings_of(results: Results) -> dict[tuple[str, ...], set[str]]:
    """By suite and judge: digests of how scores were made, with a measure's data and a pairwise judge's opponent.

    By suite, judge and block of prompts: digests of the items behind those prompts, with their reference answers.
    """
    record = results.record
    units = {unit.key: unit for unit in record.units}
    scorings: defaultdict[tuple[str, ...], set[str]] = defaultdict(set)
    for slot in results.scored_slots:
        unit = units[slot.key]
        settings = {key: value for key, value in record.settings[unit.settings].items() if key.startswith(_OF_SCORING)}
        made_with: list[object] = [settings, unit.inputs.get("data")]
        if opponent := units.get(unit.inputs.get("baseline", "")):
            made_with += [{**record.settings[opponent.settings], "items": None}, opponent.inputs]
        scorings[str(slot.suite), slot.judge or ""].add(digest(made_with))
        if replies := units.get(unit.inputs.get("replies", "")):
            prompts = str(record.settings[replies.settings].get("items"))
            scorings[str(slot.suite), slot.judge or "", prompts].add(str(record.settings[unit.settings].get("items")))
    return scorings


def _prompts_of(results: Results, scores: pd.DataFrame) -> dict[tuple[str, ...], object]:
    """The turns of each of these scores' items, but for the system prompt. A measure's items have none."""
    record = results.record
    units = {unit.key: unit for unit in record.units}
    blocks = {}
    for slot in record.slots:
        if slot.kind == "generate" and slot.suite and slot.key in results.manifests:
            items = record.settings[units[slot.key].settings].get("items")
            blocks[slot.suite, slot.context or "", items] = slot.key
    turns = {}
    for (suite, context, _), key in blocks.items():
        for row in stored_replies(results, key).select(["item", "messages"]).to_pylist():
            turns[suite, context, row["item"]] = [one["content"] for one in row["messages"] if one["role"] != "system"]
    prompts: dict[tuple[str, ...], object] = {}
    for suite, context, item in scores[_ITEM].fillna("").drop_duplicates().itertuples(index=False):
        replied_item = item if (suite, context, item) in turns else item.rpartition("#")[0]
        prompts[suite, context, item] = turns.get((suite, context, replied_item))
    return prompts


def _joined_column(
    name: str, frames: Sequence[pd.DataFrame], columns: Sequence[Mapping[str, Callable[[], pd.Series]]]
) -> pd.Series:
    parts = []
    for scores, own in zip(frames, columns, strict=True):
        parts.append(own[name]().loc[scores.index] if name in own else scores.reindex(columns=[name])[name])
    return pd.concat(parts, ignore_index=True)

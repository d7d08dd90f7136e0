"""A command line, expanded into candidates."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sweeps.config.compose import Composer
from sweeps.config.overrides import (
    MAX_CANDIDATES,
    Axis,
    Change,
    Interval,
    candidate_changes,
    escaped,
    grid_axis,
    last_value,
    parse_override,
    without_hydra_keys,
)
from sweeps.config.schema import FRESH_SEEDS, Candidate, Outline, Setup, Sweep
from sweeps.config.search import Space
from sweeps.config.secrets import remember_in_settings
from sweeps.config.validation import validate
from sweeps.core import InputError, short_list, suggest
from sweeps.primitives.names import find_candidate, set_against, value_text
from sweeps.primitives.records import BASE
from sweeps.primitives.secrets import redacted
from sweeps.stats import Question

_OUTLINE = list(Outline.model_fields)
_TRAINING = ["trainer", "data", "adapter", "dictionary", "start_from", "any_base"]
"""The keys that `base` goes without."""


def load_sweep(arguments: Sequence[str], user_conf: Path = Path("conf")) -> Sweep:
    """Compose and validate every candidate. The last word is a named candidate's, then the command line's."""
    composer = Composer(user_conf)
    arguments = without_hydra_keys(arguments)
    typed = {axis[0].path: axis for axis in map(parse_override, arguments)}
    fixed = [axis[0] for axis in typed.values() if len(axis) == 1]
    swept = [axis for axis in typed.values() if len(axis) > 1]
    first_point = [axis[0] for axis in swept]
    _refuse_outline_keys(first_point, "a grid")
    experiment = _experiment_of(fixed, composer)

    outline = validate(Outline, composer.settings([*fixed, *first_point], _OUTLINE, keep=True))
    grid = _as_text(outline.grid or {})
    axes = [grid_axis(key, values) for key, values in grid.items() if key not in typed] + swept
    named = {name: candidate_changes(name, changes) for name, changes in _as_text(outline.candidates or {}).items()}
    _check_design(axes, named, is_crossed=outline.search is None)
    notes = [*_overruled_by_candidates(fixed, named), *composer.overruled(fixed)]

    design = _Design(composer, fixed, named)
    if outline.search:
        space = design.space(axes)
        candidates = _corners(space)
    else:
        space = None
        candidates = design.crossed(list(named), axes)
    sweep = Sweep(
        experiment=experiment,
        arguments=redacted(list(arguments)),
        out=outline.out or f"results/{experiment}",
        objective=outline.objective,
        composites=outline.composites,
        cluster=outline.cluster,
        candidates=candidates,
        notes=notes,
        contexts=outline.contexts,
        gates=outline.gates,
        callbacks=outline.callbacks,
        search=outline.search,
        space=space,
        retry_missing=outline.retry_missing,
        retrain=outline.retrain,
        sources=composer.sources,
        question=Question(
            baseline=outline.baseline,
            derived=outline.derived,
            constraints=outline.constraints,
            margins=outline.margins,
            share_seed_noise=outline.share_seed_noise,
            keep_diverged=outline.keep_diverged,
            ignore_differences=outline.ignore_differences,
        ),
    )
    if outline.baseline and sweep.selects:
        raise InputError("baseline is for a table of all candidates, and a search or adaptive repeats keep only one.")
    if outline.baseline:
        set_against(outline.baseline, [candidate.name for candidate in candidates])
    if sweep.selects and outline.confirm:
        raise InputError("a search confirms its own winner.")
    return _confirmation(sweep, outline.confirm) if outline.confirm else sweep


def composed_config(arguments: Sequence[str], user_conf: Path = Path("conf")) -> dict[str, Any]:
    """What `--cfg job` prints: the config before candidates are made of it, resolved and without secrets."""
    composer = Composer(user_conf)
    axes = [parse_override(text) for text in without_hydra_keys(arguments)]
    fixed = [axis[0] for axis in axes if len(axis) == 1]
    swept = [axis for axis in axes if len(axis) > 1]
    _experiment_of(fixed, composer)
    config = composer.settings([*fixed, *(axis[0] for axis in swept)], (), keep=False)
    for axis in swept:
        config["grid"] = (config.get("grid") or {}) | {axis[0].key: [change.value for change in axis]}
    remember_in_settings(config)
    with suppress(InputError):  # only a component knows which of its settings are SecretStr
        validate(Setup, {key: value for key, value in config.items() if key not in _OUTLINE})
    return redacted(config)


def _experiment_of(changes: Sequence[Change], composer: Composer) -> str:
    experiment = last_value(changes, "experiment")
    if not experiment:
        raise InputError(f"name an experiment with experiment=NAME. {suggest('', composer.groups['experiment'])}")
    return experiment


def _confirmation(sweep: Sweep, typed: str) -> Sweep:
    """The sweep of one candidate on fresh seeds, and its base."""
    trained = {candidate.name: candidate for candidate in sweep.candidates if candidate.setup.trains}
    name = find_candidate(typed, trained)
    if name is None:
        raise InputError(f"there is no trained candidate {typed} to confirm. {suggest(typed, trained)}")
    baseline = [candidate for candidate in sweep.candidates if candidate.name == trained[name].baseline]
    candidates = [*baseline, replace(trained[name], first_seed=FRESH_SEEDS)]
    return replace(sweep, candidates=candidates, confirm=name, question=replace(sweep.question, baseline=None))


def _as_text(value: Any) -> Any:
    """A resolved value with its `${` escaped, since that was written as text and must stay so when it is set."""
    if isinstance(value, dict):
        return {key: _as_text(member) for key, member in value.items()}
    if isinstance(value, list):
        return list(map(_as_text, value))
    return escaped(value) if isinstance(value, str) else value


def _check_design(axes: list[Axis], named: dict[str, list[Change]], *, is_crossed: bool) -> None:
    size = math.prod(map(len, axes)) * max(len(named), 1)
    intervals = [axis[0].key for axis in axes if isinstance(axis, Interval)]
    if is_crossed and intervals:
        raise InputError(
            f"{intervals[0]} is an interval, and a grid needs values that can be listed, as in a,b or "
            "range(start,stop,step). To sample it, add search=optuna or search=random."
        )
    if not is_crossed and size == 1:
        raise InputError("a search needs values to choose from, as in 'trainer.lr=tag(log,interval(1e-4,1e-2))'.")
    if is_crossed and size > MAX_CANDIDATES:
        raise InputError(f"this sweep has {size:,} candidates, and the limit is {MAX_CANDIDATES:,}.")
    _refuse_outline_keys([axis[0] for axis in axes], "a grid")
    for name, changes in named.items():
        if name in (BASE, "best") or not name.strip():
            raise InputError(f'a candidate cannot be called "{name}". Give it another name.')
        _refuse_outline_keys(changes, f"candidates.{name}")
        both = {axis[0].path for axis in axes} & {change.path for change in changes}
        if both and not is_crossed:
            raise InputError(f"{min(both)} is searched and also set by candidates.{name}. Keep one.")


def _refuse_outline_keys(changes: list[Change], owner: str) -> None:
    for change in changes:
        if change.section in [*_OUTLINE, "experiment"]:
            raise InputError(f"{change.path} holds for the whole sweep, so {owner} cannot change it.")


def _overruled_by_candidates(fixed: list[Change], named: dict[str, list[Change]]) -> Iterator[str]:
    for path in sorted(change.path for change in fixed):
        owners = [name for name, changes in named.items() if any(change.path == path for change in changes)]
        if owners:
            yield (
                f"{path} on the command line does not apply to {short_list(owners)}: "
                "a candidate's own value comes last."
            )


def _corners(space: Space[list[Candidate]]) -> list[Candidate]:
    """Candidates in which every end and choice of a search's axes occurs, so that a bad one is refused now."""
    corners = {}
    for place in range(max(map(len, space.axes))):
        point = [axis[min(place, len(axis) - 1)] for axis in space.axes]
        for candidate in space.build(point):
            corners[candidate.name] = candidate
    return list(corners.values())


def _name_of(prefix: str, point: Sequence[Change], whole_point: Sequence[Change]) -> str:
    """A name such as `balanced,lr=1e-4,rank=8`, with its keys in alphabetical order.

    A key is cut to its last part, unless another of the grid's ends the same.
    """
    leaves = [change.path.rpartition(".")[2] for change in whole_point]
    values = {}
    for change in point:
        leaf = change.path.rpartition(".")[2]
        key = leaf if leaves.count(leaf) == 1 else change.path
        values[key] = value_text(change.value, change.path)
    return ",".join(filter(None, [prefix, *(f"{key}={values[key]}" for key in sorted(values))]))


def _compared_with_first(bases: list[Candidate]) -> list[Candidate]:
    """Where nothing is trained, the grid's points are the candidates, and the first is the others' baseline."""
    first, *others = (replace(base, name=base.name.removeprefix(f"{BASE},")) for base in bases)
    return [first, *(replace(other, baseline=first.name) for other in others)]


@dataclass(frozen=True)
class _Design:
    """What all of a sweep's candidates are made from, but for their points."""

    composer: Composer
    fixed: list[Change]
    """The command line's single values."""
    named: dict[str, list[Change]]

    def crossed(self, names: list[str], axes: list[Axis]) -> list[Candidate]:
        """These named candidates at each point of a grid. An axis that changes `base` too gives a `base` a value."""
        bases: dict[str, Candidate] = {}
        others: dict[str, Candidate] = {}
        for name, point in self._places(names, axes):
            of_base = [change for change in point if change.section not in _TRAINING]
            base = _name_of(BASE, of_base, point)
            candidate = self._with_earlier_stages(name, point, base)
            if not candidate.setup.concerns_model:
                candidate = replace(candidate, baseline=None)
            elif base not in bases:
                bases[base] = self._candidate(base, of_base, None)
            if candidate.name in others or candidate.name in bases:
                raise InputError(f"two candidates are called {candidate.name}. Rename one.")
            if name or candidate.setup.trains or candidate.setup.is_given:
                others[candidate.name] = candidate
        if not others and len(bases) > 1:
            return _compared_with_first(list(bases.values()))
        return [*bases.values(), *others.values()]

    def _places(self, names: list[str], axes: list[Axis]) -> Iterator[tuple[str, Sequence[Change]]]:
        """Each name with each of its points. One that sets a swept key stands beside the grid, at its own value."""
        swept = {axis[0].path for axis in axes}
        beside = [name for name in names if any(change.path in swept for change in self.named[name])]
        within = [name for name in names if name not in beside] or [""]
        for name in [*within, *beside]:
            own = {change.path: [change] for change in self.named.get(name, ())}
            for point in itertools.product(*(own.get(axis[0].path, axis) for axis in axes)):
                yield name, point

    def space(self, axes: list[Axis]) -> Space[list[Candidate]]:
        """What a search samples. Named candidates are one more axis."""
        if self.named:
            axes = [[Change("candidates", name) for name in self.named], *axes]
        return Space(axes, self._at_point)

    def _at_point(self, point: Sequence[Change]) -> list[Candidate]:
        names = [change.value for change in point if change.key == "candidates"]
        axes = [[change] for change in point if change.key != "candidates"]
        candidates = self.crossed(names, axes)
        return candidates if len(candidates) > 1 else _compared_with_first(candidates)

    def _with_earlier_stages(
        self, name: str, point: Sequence[Change], baseline: str, later_stages: tuple[str, ...] = ()
    ) -> Candidate:
        """A named candidate at a point of the grid, with the one that it starts from at the same point."""
        if name in later_stages:
            raise InputError(f"start_from goes in a circle: {' → '.join([*later_stages, name])}.")
        own = self.named.get(name, [])
        of_grid = [change for change in point if all(change.path != its.path for its in own)]
        candidate = self._candidate(_name_of(name, of_grid, point) or "tuned", [*of_grid, *own], baseline)
        start = candidate.setup.start_from
        if not isinstance(start, str) or start not in self.named:
            return candidate
        earlier = self._with_earlier_stages(start, point, baseline, (*later_stages, name))
        if not (earlier.setup.trains or earlier.setup.adapter) or earlier.setup.model != candidate.setup.model:
            raise InputError(f"{name} starts from {start}, which must be a fine-tune of the same model.")
        return replace(candidate, earlier=earlier)

    def _candidate(self, name: str, changes: list[Change], baseline: str | None) -> Candidate:
        dropped = _OUTLINE if baseline else _OUTLINE + _TRAINING
        try:
            settings = self.composer.settings([*self.fixed, *changes], dropped, keep=False)
            setup = validate(Setup, settings, _OUTLINE)
        except InputError as error:
            if any(change.path in str(error) or str(error).startswith(f"{change.section}:") for change in changes):
                raise InputError(f"candidate {name}: {error}") from None
            raise
        if redacted(name) != name:
            raise InputError(
                f"a secret cannot be swept, since it would be part of a candidate's name: {redacted(name)}. "
                "If it is no secret, give its setting or its variable another name."
            )
        self.composer.sources.setups.append(setup)
        overrides = {change.path: change.value for change in changes}
        return Candidate(name, redacted(overrides), baseline, setup)

"""A command line, expanded into candidates."""

import itertools
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from sweeps.config.compose import Composer
from sweeps.config.overrides import (
    MAX_CANDIDATES,
    Axis,
    Change,
    Interval,
    candidate_changes,
    grid_axis,
    parse_override,
    value_text,
    without_hydra_keys,
)
from sweeps.config.schema import FRESH_SEEDS, Candidate, Outline, Setup, Sweep
from sweeps.config.search import Space
from sweeps.config.secrets import remember_in_settings
from sweeps.config.validation import validate
from sweeps.core import InputError, short_list, suggest
from sweeps.primitives.records import BASE
from sweeps.primitives.secrets import redacted
from sweeps.stats import Question

_OUTLINE = list(Outline.model_fields)
_TRAINING = ["trainer", "data", "adapter", "dictionary", "start_from", "any_base"]
"""The keys that `base` goes without."""


def load_sweep(arguments: Sequence[str], user_conf: Path = Path("conf")) -> Sweep:
    """Compose and validate every candidate. The last word is a named candidate's, then the command line's."""
    composer, arguments = Composer(user_conf), without_hydra_keys(arguments)
    typed = list({axis[0].path: axis for axis in map(parse_override, arguments)}.values())
    fixed = [axis[0] for axis in typed if len(axis) == 1]
    swept = [axis for axis in typed if len(axis) > 1]
    _refuse_outline_keys([axis[0] for axis in swept], "a grid")
    experiment = _experiment_of(fixed, composer)

    given = composer.settings([*fixed, *(axis[0] for axis in swept)], _OUTLINE, keep=True)
    outline = validate(Outline, given)
    overridden = {axis[0].path for axis in typed}
    grid = outline.grid or {}
    axes = [grid_axis(key, _as_text(values)) for key, values in grid.items() if key not in overridden] + swept
    named = {name: candidate_changes(name, _as_text(changes)) for name, changes in (outline.candidates or {}).items()}
    _check_design(axes, named, is_crossed=outline.search is None)

    notes = [
        f"{path} on the command line does not apply to {short_list(owners)}: a candidate's own value comes last."
        for path in sorted(change.path for change in fixed)
        if (owners := [name for name, changes in named.items() if any(change.path == path for change in changes)])
    ]
    notes += composer.overruled(fixed)
    space, candidates = _sample(composer, fixed, axes, named) if outline.search else (None, [])
    candidates = candidates or _expand(composer, fixed, axes, named, named)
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
        question=Question(
            constraints=outline.constraints,
            margins=outline.margins,
            share_seed_noise=outline.share_seed_noise,
            keep_diverged=outline.keep_diverged,
            ignore_differences=outline.ignore_differences,
        ),
    )
    if sweep.selects and outline.confirm:
        raise InputError("a search confirms its own winner.")
    return _confirmation(sweep, outline.confirm) if outline.confirm else sweep


def composed_config(arguments: Sequence[str], user_conf: Path = Path("conf")) -> dict[str, Any]:
    """What `--cfg job` prints: the config before candidates are made of it, resolved and without secrets."""
    composer, axes = Composer(user_conf), list(map(parse_override, without_hydra_keys(arguments)))
    fixed = [axis[0] for axis in axes if len(axis) == 1]
    _experiment_of(fixed, composer)
    config = composer.settings([*fixed, *(axis[0] for axis in axes if len(axis) > 1)], (), keep=False)
    if swept := {axis[0].key: [change.value for change in axis] for axis in axes if len(axis) > 1}:
        config["grid"] = (config.get("grid") or {}) | swept
    remember_in_settings(config)
    with suppress(InputError):  # only a component knows which of its settings are SecretStr
        validate(Setup, {key: value for key, value in config.items() if key not in _OUTLINE})
    return redacted(config)


def _experiment_of(changes: Sequence[Change], composer: Composer) -> str:
    experiment = next((str(change.value) for change in changes if change.key == "experiment"), None)
    if experiment is None:
        raise InputError(f"name an experiment with experiment=NAME. {suggest('', composer.groups['experiment'])}")
    return experiment


def _confirmation(sweep: Sweep, name: str) -> Sweep:
    """The sweep of one candidate on fresh seeds, and its baseline."""
    trained = {candidate.name: candidate for candidate in sweep.candidates if candidate.setup.trains}
    if name not in trained:
        raise InputError(f"there is no trained candidate {name} to confirm. {suggest(name, trained)}")
    baseline = [candidate for candidate in sweep.candidates if candidate.name == trained[name].baseline]
    return replace(sweep, candidates=[*baseline, replace(trained[name], first_seed=FRESH_SEEDS)], confirm=name)


def _as_text(value: Any) -> Any:
    """A resolved value with its `${` escaped, since that was written as text and must stay so when it is set."""
    if isinstance(value, dict):
        return {key: _as_text(member) for key, member in value.items()}
    if isinstance(value, list):
        return list(map(_as_text, value))
    return value.replace("${", r"\${") if isinstance(value, str) else value


def _check_design(axes: list[Axis], named: dict[str, list[Change]], *, is_crossed: bool) -> None:
    size = math.prod(map(len, axes)) * max(len(named), 1)
    if is_crossed and (endless := [axis[0].key for axis in axes if isinstance(axis, Interval)]):
        raise InputError(
            f"{endless[0]} is an interval, and a grid needs values that can be listed, as in a,b or "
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
        if both := {axis[0].path for axis in axes} & {change.path for change in changes}:
            raise InputError(f"{min(both)} is swept by the grid and also set by candidates.{name}. Keep one.")


def _refuse_outline_keys(changes: list[Change], owner: str) -> None:
    for change in changes:
        if change.section in [*_OUTLINE, "experiment"]:
            raise InputError(f"{change.path} holds for the whole sweep, so {owner} cannot change it.")


def _sample(
    composer: Composer, fixed: list[Change], axes: list[Axis], named: dict[str, list[Change]]
) -> tuple[Space[list[Candidate]], list[Candidate]]:
    """A search's space and its corners. Named candidates are one more axis.

    Every end and choice is built once, so that a bad one is refused now.
    """

    def build(point: Sequence[Change]) -> list[Candidate]:
        chosen = {point[0].value: named[point[0].value]} if named else {}
        found = _expand(composer, fixed, [[change] for change in point[bool(named) :]], chosen, named)
        return found if len(found) > 1 else [replace(found[0], name=found[0].name.removeprefix(f"{BASE},"))]

    every = [[Change("candidates", name) for name in named], *axes] if named else axes
    points = ([axis[min(place, len(axis) - 1)] for axis in every] for place in range(max(map(len, every))))
    return Space(every, build), list({found.name: found for point in points for found in build(point)}.values())


def _expand(
    composer: Composer,
    fixed: list[Change],
    axes: list[Axis],
    named: dict[str, list[Change]],
    stages: dict[str, list[Change]],
) -> list[Candidate]:
    """Named candidates crossed with the grid. An axis that changes `base` too gives one `base` for each value.

    `stages` holds all the named candidates that one may start from.
    """
    leaves = [axis[0].path.rpartition(".")[2] for axis in axes]
    short = {axis[0].path: leaf for axis, leaf in zip(axes, leaves, strict=True) if leaves.count(leaf) == 1}

    def name_of(first: str, point: Sequence[Change]) -> str:
        values = (f"{short.get(change.path, change.path)}={value_text(change.value)}" for change in point)
        return ",".join(filter(None, [first, *values]))

    def build(name: str, changes: list[Change], baseline: str | None) -> Candidate:
        dropped = _OUTLINE if baseline else _OUTLINE + _TRAINING
        try:
            setup = validate(Setup, composer.settings([*fixed, *changes], dropped, keep=False), _OUTLINE)
        except InputError as error:
            if any(change.path in str(error) or str(error).startswith(f"{change.section}:") for change in changes):
                raise InputError(f"candidate {name}: {error}") from None
            raise
        if redacted(name) != name:
            raise InputError("a secret cannot be swept, since it would be part of a candidate's name.")
        return Candidate(name, redacted({change.path: change.value for change in changes}), baseline, setup)

    def with_stages(first: str, point: Sequence[Change], baseline: str, later: tuple[str, ...] = ()) -> Candidate:
        """A named candidate at a point of the grid, with the one that it starts from at the same point."""
        if first in later:
            raise InputError(f"start_from goes in a circle: {' → '.join([*later, first])}.")
        candidate = build(name_of(first, point) or "tuned", [*point, *stages.get(first, ())], baseline)
        if not isinstance(start := candidate.setup.start_from, str) or start not in stages:
            return candidate
        earlier = with_stages(start, point, baseline, (*later, first))
        if not (earlier.setup.trains or earlier.setup.adapter) or earlier.setup.model != candidate.setup.model:
            raise InputError(f"{first} starts from {start}, which must be a fine-tune of the same model.")
        return replace(candidate, earlier=earlier)

    bases: dict[str, Candidate] = {}
    others: dict[str, Candidate] = {}
    for first, point in itertools.product(named or [""], itertools.product(*axes)):
        shared = [change for change in point if change.section not in _TRAINING]
        base = name_of(BASE, shared)
        candidate = with_stages(first, point, base)
        if not candidate.setup.concerns_model:
            candidate = replace(candidate, baseline=None)
        elif base not in bases:
            bases[base] = build(base, shared, None)
        if candidate.name in others or candidate.name in bases:
            raise InputError(f"two candidates are called {candidate.name}. Rename one.")
        if first or candidate.setup.trains or candidate.setup.is_given:
            others[candidate.name] = candidate
    if not others and len(bases) > 1:  # nothing is trained: the grid's points are the candidates
        names = [name.removeprefix(f"{BASE},") for name in bases]
        return [
            Candidate(name, base.overrides, None if name == names[0] else names[0], base.setup)
            for name, base in zip(names, bases.values(), strict=True)
        ]
    return [*bases.values(), *others.values()]

"""Which derived measurands a design and a question call for, and how each is made."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from sweeps.core import InputError, counted
from sweeps.stats.design import Design, Question
from sweeps.stats.entries import Measurand
from sweeps.stats.metric_names import Derivation, Reference, derived_references, renamed, resolve_metric
from sweeps.stats.scores.derived import LENGTH_GAP, AtEqualLength, OfDraws, Reducer, most_generations
from sweeps.stats.scores.score_table import ScoreTable


@dataclass(frozen=True)
class Derived:
    of: Measurand
    stem: Measurand
    """The table's own measurand behind it."""
    reducer: Reducer | None
    of_items: Measurand
    """What the reducer gives. Without one, the stem."""
    over: str | None
    """`macro` or `worst`, over the levels of `factor`."""
    factor: str


def derivations_of(table: ScoreTable, whole: Sequence[Measurand], design: Design, question: Question) -> list[Derived]:
    """The design's own were checked when the sweep was planned, and may lack generations while it runs."""
    measured = [of.reference for of in whole]
    known = [*design.metrics, *measured]
    names = [*question.metrics_named, *(name for composite in design.composites.values() for name in composite.inputs)]
    asked = [*derived_references(names, known, design.composites), *_of_every_rate(table, whole, question)]
    for name in question.derived:
        resolve_metric(name, [*known, *asked], "--derived")
    derived = []
    for suite, name in dict.fromkeys([*design.metrics, *asked]):
        derivation = Derivation.of(name)
        if not derivation or (suite, name) in measured:
            continue
        stems = [of for of in whole if of.reference == (suite, derivation.stem)]
        if derivation.draws and (suite, name) not in design.metrics:
            _check_draws(table, stems, name, derivation.k)
        derived += [_derived(table, stem, name, derivation) for stem in stems]
    return derived


def _derived(table: ScoreTable, stem: Measurand, name: str, derivation: Derivation) -> Derived:
    reducer: Reducer | None = None
    if derivation.draws:
        reducer = OfDraws(derivation.draws, derivation.k)
    elif derivation.controls_length:
        gaps = table.numbers(LENGTH_GAP)
        if gaps is None or not stem.metric.is_rate:
            raise InputError(
                f"{name} needs a win rate, and the lengths of both replies. In a sweep, judge=pairwise gives them. "
                f"In a table, add the column {LENGTH_GAP}: each reply's length less the other's."
            )
        reducer = AtEqualLength(gaps)
    of_items = replace(stem, metric=renamed(stem.metric, derivation.stem + derivation.of_replies)) if reducer else stem
    of = replace(stem, metric=renamed(stem.metric, name))
    return Derived(of, stem, reducer, of_items, derivation.over, derivation.factor)


def _of_every_rate(table: ScoreTable, whole: Sequence[Measurand], question: Question) -> Iterator[Reference]:
    """The metrics of `any_of` and `all_of`: for each rate that has several generations."""
    if not (question.any_of or question.all_of):
        return
    rates = [of for of in whole if of.metric.is_rate]
    if not rates:
        raise InputError(
            "--any-of and --all-of are for rates, and there is none. Name a metric in --derived NAME@any2."
        )
    repeated = [of for of in rates if max(map(most_generations, table.rows[of].values())) > 1] or rates
    for draws, counts in (("any", question.any_of), ("all", question.all_of)):
        for k in counts:
            if not isinstance(k, int) or k < 1:
                raise InputError(f"--{draws}-of takes a number of generations, 1 or more, and not {k!r}.")
            yield from ((of.suite, f"{of.metric.name}@{draws}{k}") for of in repeated)


def _check_draws(table: ScoreTable, stems: Sequence[Measurand], name: str, k: int) -> None:
    for stem in stems:
        for candidate, rows in table.rows[stem].items():
            if (generations := most_generations(rows)) < k:
                raise InputError(
                    f"{name} needs {k} generations of each item, and {candidate} has "
                    f"{counted(generations, 'generation')}. More cannot be worked out from fewer."
                )

"""A published ablation table: a row per candidate and a column per metric, or the columns candidate, metric, value."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal

from sweeps.core import InputError, Row, short_list
from sweeps.data.files.formats import SourceFile
from sweeps.data.files.sheets import plain_name
from sweeps.importers.score_tables import AMBIGUOUS_COMMA
from sweeps.stats import Estimate, Measurand
from sweeps.stats.checks.published import Figure

_NUMBER = r"[+-]?(?:\d+[.,]?\d*|\.\d+)(?:e[+-]?\d+)?"
_FIGURE = re.compile(rf"(?P<value>{_NUMBER})\s*%?\s*(?:(?:±|\+/?-)\s*{_NUMBER}\s*%?)?", re.IGNORECASE)
_UNIT = re.compile(r"\s*[(\[]?\s*(%|\bfraction\b)\s*[)\]]?\s*$", re.IGNORECASE)
_CONDITIONS = ("step", "judge", "context")
_BLANK = {"-", "–", "—", "na", "n/a", "nan"}


@dataclass(frozen=True)
class _Cell:
    row: Row
    candidate: str
    heading: str
    text: str
    se: str | None = None

    def could_be(self, of: Measurand) -> bool:
        given = {plain_name(name): self.row.get(name) for name in self.row.cells}
        return all(given.get(name) in (None, str(getattr(of, name))) for name in _CONDITIONS)

    def number(self, text: str) -> Decimal:
        match = _FIGURE.fullmatch(text.replace("−", "-"))
        if not match:
            raise self.row.error(f'"{text}" under {self.heading} is not a number.')
        if AMBIGUOUS_COMMA.fullmatch(match["value"]):
            raise self.row.error(f'the comma in "{text}" could mark decimals or thousands. Write a point, or nothing.')
        return Decimal(match["value"].replace(",", "."))


def read_published(location: str, estimates: Sequence[Estimate]) -> tuple[list[Figure], list[str]]:
    """The figures that we have an estimate for, and a warning about the rest."""
    measurands = _measurands_by_heading(estimates)
    measured = {(estimate.of, estimate.candidate) for estimate in estimates}
    columns: dict[Measurand, dict[str, _Cell]] = defaultdict(dict)
    unknown: dict[str, None] = {}
    for cell in _cells(location):
        named = measurands.get(plain_name(_UNIT.sub("", cell.heading)), {})
        options = [of for of in named if (of, cell.candidate) in measured and cell.could_be(of)]
        if len(options) > 1:
            fix = "Name it as SUITE.METRIC, or add a column step, judge or context."
            raise cell.row.error(f"we have {len(options)} estimates of {cell.heading} for {cell.candidate}. {fix}")
        if not options:
            unknown[cell.candidate if named else cell.heading] = None
            continue
        first = columns[options[0]].setdefault(cell.candidate, cell)
        if first is not cell:
            raise cell.row.error(f"{cell.candidate} already has a figure for {cell.heading} on row {first.row.number}.")
    if not columns:
        names = dict.fromkeys(estimate.candidate for estimate in estimates)
        metrics = dict.fromkeys(estimate.of.metric.name for estimate in estimates)
        raise InputError(
            f"{location} has no figure for our candidates ({short_list(names, 8)}) and metrics "
            f"({short_list(metrics, 8)})."
        )
    scales = _scales(location, {of: list(cells.values()) for of, cells in columns.items()})
    figures = []
    for of, cells in columns.items():
        figures += [_figure(cell, of, scales[of]) for cell in cells.values()]
    warnings = [f"{location}: we have no scores for {short_list(unknown, 8)}."] if unknown else []
    return figures, warnings


def _measurands_by_heading(estimates: Sequence[Estimate]) -> dict[str, dict[Measurand, None]]:
    """What a heading, `METRIC` or `SUITE.METRIC`, could stand for. Slices have no heading."""
    measurands: dict[str, dict[Measurand, None]] = defaultdict(dict)
    for estimate in estimates:
        of = estimate.of
        if not of.slice:
            measurands[plain_name(of.metric.name)][of] = None
            measurands[plain_name(f"{of.suite}.{of.metric.name}")][of] = None
    return measurands


def _cells(location: str) -> Iterator[_Cell]:
    for number, record in SourceFile.at(location).records(["candidate"]):
        plain = Row(location, number, {plain_name(name): cell for name, cell in record.items()})
        if "candidate" not in plain.cells:
            raise InputError(f'{location} has no column "candidate". Its columns are: {short_list(record, 20)}.')
        candidate = plain.text("candidate")
        row = Row(location, number, record)
        if "metric" in plain.cells:
            entries = [(plain.text("metric"), plain.get("value") or plain.get("mean"), plain.get("se"))]
        else:
            headings = [name for name in record if plain_name(name) not in ("candidate", *_CONDITIONS)]
            entries = [(name, row.get(name), None) for name in headings]
        for heading, text, se in entries:
            if text and text.lower() not in _BLANK:
                yield _Cell(row, candidate, heading.strip(), text, se)


def _scales(location: str, columns: dict[Measurand, list[_Cell]]) -> dict[Measurand, int]:
    """100 for percentages. A column of small numbers beside one of percentages could be either."""
    scales = dict.fromkeys(columns, 1)
    doubtful = []
    for of, cells in columns.items():
        match = _UNIT.search(cells[0].heading)
        unit = match[1] if match else None
        if (of.metric.is_rate or of.metric.percent) and unit in (None, "%"):
            if unit or any("%" in cell.text or abs(cell.number(cell.text)) > 1 for cell in cells):
                scales[of] = 100
            elif any(cell.number(cell.text) for cell in cells):
                doubtful.append(cells[0].heading)
    if doubtful and 100 in scales.values():
        name = doubtful[0]
        raise InputError(
            f'{location}: {name} could be percentages or fractions. Call it "{name} (%)" or "{name} (fraction)".'
        )
    return scales


def _figure(cell: _Cell, of: Measurand, scale: int) -> Figure:
    number = cell.number(cell.text)
    if not of.metric.admits(float(number) / scale):
        raise cell.row.error(f"{cell.text} is outside the range of {of.metric.name}.")
    # A spreadsheet drops the zeros of 1.00, so a rate is taken to be rounded to whole points at the coarsest.
    coarsest = 0.005 if of.metric.is_rate else 0.5
    half_of_last_digit = 0.5 * 10 ** int(number.as_tuple().exponent) / scale
    rounding = min(half_of_last_digit, coarsest)
    se = float(cell.number(cell.se)) / scale if cell.se else None
    if se and se < 0:
        raise cell.row.error("the se is negative.")
    return Figure(cell.candidate, of, float(number) / scale, rounding, se)

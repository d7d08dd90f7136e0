"""A report, and its tables as rows of text that every format shares."""

from dataclasses import dataclass

from sweeps.core import Metric
from sweeps.stats import Analysis, Comparison, Estimate, Measurand


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]


@dataclass(frozen=True)
class Report:
    title: str
    analysis: Analysis
    facts: dict[str, str]
    """The model, engine, judge and repeats."""
    gaps: list[str]
    """What the table lacks."""
    notes: list[str]
    location: str

    def tables(self) -> list[Table]:
        """One for each thing measured."""
        measurands = dict.fromkeys(estimate.of for estimate in self.analysis.estimates)
        return [self._table(measurand) for measurand in measurands]

    def _table(self, of: Measurand) -> Table:
        estimates = [estimate for estimate in self.analysis.estimates if estimate.of == of]
        comparisons = {comparison.a: comparison for comparison in self.analysis.comparisons if comparison.of == of}
        baselines = {comparison.b for comparison in comparisons.values()}
        columns = {
            "candidate": [estimate.candidate for estimate in estimates],
            "mean": [number(estimate.mean, of.metric) for estimate in estimates],
            "95% interval": [_interval(estimate, of.metric) for estimate in estimates],
        }
        if comparisons:
            against = [comparisons.get(estimate.candidate) for estimate in estimates]
            name = f"vs {min(baselines)}" if len(baselines) == 1 else "vs its base"
            columns[name] = [number(one.diff, of.metric, "+") if one else "" for one in against]
            columns["95% interval "] = [_interval(one, of.metric, "+") if one else "" for one in against]
        if any(estimate.missing for estimate in estimates):
            columns["missing"] = [f"{estimate.missing:,}" for estimate in estimates]
        title = f"{of.metric.name} on {of.suite}, {of.metric.better} is better"
        return Table(
            title, [name.strip() for name in columns], [list(row) for row in zip(*columns.values(), strict=True)]
        )


def number(value: float | None, metric: Metric, sign: str = "") -> str:
    if value is None:
        return "n/a"
    return f"{100 * value:{sign}z.1f}" + ("" if sign else "%") if metric.is_rate else f"{value:{sign}z#.4g}"


def _interval(of: Estimate | Comparison, metric: Metric, sign: str = "") -> str:
    if of.low is None or of.high is None:
        return "n/a"
    return f"[{number(of.low, metric, sign).rstrip('%')}, {number(of.high, metric, sign).rstrip('%')}]"

"""Which charts a report has."""

from collections.abc import Sequence

from sweeps.report.charts.drawing import COLOURS, Chart, styled
from sweeps.report.charts.intervals import forests, gate_checks, noise_shares
from sweeps.report.charts.relations import Point, against_settings, trade_offs, training_curves
from sweeps.report.document import Subject
from sweeps.results import Results
from sweeps.results.frames import training_logs
from sweeps.results.panels import levels_of
from sweeps.stats import Estimate, Measurand


def charts_of(subject: Subject | None) -> list[Chart]:
    if subject is None:
        return []
    estimates, design, results = subject.estimates, subject.design, subject.results
    leading = [one for one in estimates if one.of == subject.objective and one.mean is not None]
    with styled():
        charts = [*forests(estimates, design), *gate_checks(subject.gated), *noise_shares(estimates)]
        charts += trade_offs(estimates, design)
        if results and (selection := results.record.selection):
            points: list[Point] = [
                (levels_of(one.overrides), one.value, None, None)
                for one in selection.contenders
                if one.value is not None and one.trained_share == 1
            ]
            caption = "A dot for each candidate that was trained to the end, on the dev items."
            charts += against_settings(points, Measurand(selection.objective), caption)
        elif subject.objective:
            points = [(design.settings.get(one.candidate, {}), one.mean or 0, one.low, one.high) for one in leading]
            charts += against_settings(points, subject.objective)
        return charts + (_curves(results, leading) if results else [])


def _curves(results: Results, leading: Sequence[Estimate]) -> list[Chart]:
    names = [one.name for one in results.record.candidates if one.origin == "trained"]
    losses = {one.candidate: (one.mean or 0) * -one.of.metric.sign for one in leading}
    best = sorted(names, key=lambda name: losses.get(name, float("inf")))[: len(COLOURS)]
    return list(training_curves(training_logs(results, best), len(names)))

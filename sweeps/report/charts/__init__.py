"""Which charts a report has. Importing this loads matplotlib, which is slow, so only the page and --plots do."""

import math
from collections.abc import Iterator, Sequence

from sweeps.report.charts.curves import density_histograms, fidelity_curves, trade_offs, training_curves
from sweeps.report.charts.drawing import COLOURS, Chart, styled
from sweeps.report.charts.forests import forests, gate_checks, noise_shares
from sweeps.report.charts.grids import Point, against_settings, heat_maps
from sweeps.report.document import Subject
from sweeps.results import Results, levels_of
from sweeps.results.checkpoints import findings_of
from sweeps.results.frames import training_logs
from sweeps.stats import Analysis, Design, Estimate, Measurand
from sweeps.store import Selection

_MOST_HISTOGRAMS = 4


def charts_of(subject: Subject | None) -> list[Chart]:
    if subject is None:
        return []
    analysis = subject.analysis
    design = subject.design
    results = subject.results
    objective = analysis.choice.of if analysis.choice else None
    of_objective = [estimate for estimate in analysis.estimates if estimate.of == objective and estimate.seeds]
    with styled():
        charts = [
            *forests(analysis.estimates, design),
            *gate_checks(subject.gated),
            *noise_shares(analysis.estimates, analysis.narrowed_by),
            *trade_offs(analysis.estimates, design),
            *fidelity_curves(analysis.estimates, design),
        ]
        if results and results.record.selection:
            charts += _of_search(results.record.selection)
        elif objective:
            charts += _of_grid(analysis, design, objective, of_objective)
        if results:
            charts += _of_training(results, of_objective)
    return charts


def _of_search(selection: Selection) -> Iterator[Chart]:
    points = [
        Point(levels_of(tried.overrides), tried.value)
        for tried in selection.contenders
        if tried.trained_share == 1 and tried.value is not None
    ]
    caption = "A dot for each candidate that was trained to the end, on the dev items."
    return against_settings(points, Measurand(selection.objective), caption)


def _of_grid(analysis: Analysis, design: Design, of: Measurand, estimates: Sequence[Estimate]) -> Iterator[Chart]:
    yield from heat_maps(analysis, design, of)
    points = [
        Point(design.settings.get(estimate.candidate, {}), estimate.mean or 0, estimate.low, estimate.high)
        for estimate in estimates
    ]
    curves = {setting.setting: setting.curve for setting in analysis.mattered if setting.of == of}
    yield from against_settings(points, of, curves=curves, undirected=design.undirected)


def _of_training(results: Results, of_objective: Sequence[Estimate]) -> Iterator[Chart]:
    """The loss curves and, for SAEs, the feature densities of the best candidates."""
    gains = {estimate.candidate: estimate.gain for estimate in of_objective}

    def best_first(names: Sequence[str]) -> list[str]:
        return sorted(names, key=lambda name: -gains.get(name, -math.inf))

    trained = [candidate.name for candidate in results.record.candidates if candidate.origin == "trained"]
    yield from training_curves(training_logs(results, best_first(trained)[: len(COLOURS)]), len(trained))
    if any(entry.metric.name == "dense_share" for entry in results.record.metrics):
        best = best_first(list(gains))[:_MOST_HISTOGRAMS]
        yield from density_histograms({name: findings_of(results, name, 0, None) for name in best})

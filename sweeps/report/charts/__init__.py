"""Which charts a report has. Importing this loads matplotlib, which is slow, so only the page and --plots do."""

from collections.abc import Sequence

from sweeps.report.charts.curves import density_histograms, fidelity_curves, trade_offs, training_curves
from sweeps.report.charts.drawing import COLOURS, Chart, styled
from sweeps.report.charts.forests import forests, gate_checks, noise_shares
from sweeps.report.charts.grids import Point, against_settings, heat_maps
from sweeps.report.document import Subject
from sweeps.results import Results, levels_of
from sweeps.results.checkpoints import findings_of
from sweeps.results.frames import training_logs
from sweeps.stats import Estimate, Measurand


def charts_of(subject: Subject | None) -> list[Chart]:
    if subject is None:
        return []
    estimates, design, results = subject.estimates, subject.design, subject.results
    leading = [estimate for estimate in estimates if estimate.of == subject.objective and estimate.seeds]
    narrowed_by = subject.analysis.narrowed_by if subject.analysis else None
    with styled():
        charts = [*forests(estimates, design), *gate_checks(subject.gated), *noise_shares(estimates, narrowed_by)]
        charts += [*trade_offs(estimates, design), *fidelity_curves(estimates, design)]
        if results and (selection := results.record.selection):
            complete = [tried for tried in selection.contenders if tried.trained_share == 1]
            points: list[Point]
            points = [(levels_of(c.overrides), c.value, None, None) for c in complete if c.value is not None]
            caption = "A dot for each candidate that was trained to the end, on the dev items."
            charts += against_settings(points, Measurand(selection.objective), caption)
        elif subject.objective:
            points = [(design.settings.get(e.candidate, {}), e.mean or 0, e.low, e.high) for e in leading]
            mattered = subject.analysis.mattered if subject.analysis else []
            curves = {one.setting: one.curve for one in mattered if one.of == subject.objective}
            charts += heat_maps(subject.analysis, design, subject.objective) if subject.analysis else []
            charts += against_settings(points, subject.objective, curves=curves, undirected=design.undirected)
        return charts + (_curves(results, leading) if results else [])


def _curves(results: Results, leading: Sequence[Estimate]) -> list[Chart]:
    names = [candidate.name for candidate in results.record.candidates if candidate.origin == "trained"]
    losses = {estimate.candidate: (estimate.mean or 0) * -estimate.of.metric.sign for estimate in leading}
    best = sorted(names, key=lambda name: losses.get(name, float("inf")))[: len(COLOURS)]
    has_densities = any(entry.metric.name == "dense_share" for entry in results.record.metrics)
    findings = {
        name: findings_of(results, name, 0, None)
        for name in sorted(losses, key=losses.__getitem__)[:4]
        if has_densities
    }
    return [*training_curves(training_logs(results, best), len(names)), *density_histograms(findings)]

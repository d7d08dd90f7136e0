"""Intervals side by side, and where their noise comes from."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from matplotlib.ticker import PercentFormatter

from sweeps.report.charts.drawing import (
    COLOURS,
    GREY,
    Chart,
    checkpoint_name,
    label_axis,
    legend_below,
    new_axes,
    short,
)
from sweeps.results.gates import Checked, Gated
from sweeps.stats import SOURCES, Comparison, Design, Estimate, Measurand
from sweeps.stats.checks.gates import Check
from sweeps.store import MetricRecord

_MOST_ROWS = 24
_MOST_METRICS = 12
_VERDICT_COLOURS = {"better": COLOURS[2], "worse": COLOURS[1]}
_OUTCOME_COLOURS = {"pass": COLOURS[2], "fail": COLOURS[1], "undecided": GREY}


def forests(estimates: Sequence[Estimate], design: Design) -> Iterator[Chart]:
    """A forest plot for each metric, with a row for each candidate and step, and a colour for each context."""
    groups = _by_metric(estimates)
    for of, group in groups.items():
        rows, caption = _forest_rows(group, design)
        contexts = list(dict.fromkeys(estimate.of.context for estimate in group))
        axes = _axes_with_rows([checkpoint_name(*row) for row in rows], len(contexts))
        handles = {}
        for estimate in group:
            row = (estimate.candidate, estimate.of.step)
            if row not in rows:
                continue
            place = contexts.index(estimate.of.context)
            height = rows.index(row) + 0.7 * ((place + 0.5) / len(contexts) - 0.5)
            is_reference = estimate.candidate in design.baseline_names and len(contexts) == 1
            colour = GREY if is_reference else COLOURS[place % len(COLOURS)]
            handles[estimate.of.context or ""] = _draw_interval(axes, height, estimate, colour)
            if is_reference and len(design.baseline_names) == 1:
                axes.axvline(estimate.mean, color=GREY, linewidth=0.8, linestyle=":")
        label_axis(axes.xaxis, of.metric, design.undirected)
        if len(contexts) > 1:
            legend_below(axes, list(handles.values()), list(handles))
        yield Chart(
            "Means with 95% intervals", of.title(groups), axes.figure, f"Bars are 95% intervals. {caption}".strip()
        )


def differences_forest(pairs: Sequence[Comparison], design: Design) -> Iterator[Chart]:
    """One measurand's differences from the named baseline. An untrained model's would dwarf the rest."""
    pairs = [pair for pair in pairs if pair.a not in design.bases][:_MOST_ROWS]
    if not pairs:
        return
    metric = pairs[0].of.metric
    axes = _axes_with_rows([pair.a for pair in pairs], 2)
    for height, pair in enumerate(pairs):
        colour = _VERDICT_COLOURS.get(pair.verdict, GREY)
        axes.plot([pair.low, pair.high], [height] * 2, color=colour, linewidth=1.6, solid_capstyle="butt")
        axes.plot(pair.diff, height, "o", color=colour, markersize=4.5)
    axes.axvline(0, color="black", linewidth=0.8)
    label_axis(axes.xaxis, metric, design.undirected)
    axes.xaxis.set_major_formatter(lambda value, _: metric.show(value, signed=True) if value else "0")
    baseline = pairs[0].b if len({pair.b for pair in pairs}) == 1 else "the baseline"
    caption = "Bars are 95% intervals, and for a rate are in points. A grey one is within noise."
    yield Chart("Means with 95% intervals", f"{pairs[0].of}: difference from {baseline}", axes.figure, caption)


def _forest_rows(estimates: Sequence[Estimate], design: Design) -> tuple[list[tuple[str, int | str | None]], str]:
    """The candidates and steps to show, and a caption. Of many, they are a baseline and the best."""
    places = {name: place for place, name in enumerate(design.candidates)}
    checkpoints = dict.fromkeys((estimate.candidate, estimate.of.step) for estimate in estimates)
    rows = sorted(checkpoints, key=lambda row: places[row[0]])
    if len(rows) <= _MOST_ROWS:
        return rows, ""
    baselines = [(name, step) for name, step in rows if name in design.baseline_names]
    best_first = sorted(estimates, key=lambda estimate: -estimate.gain)
    ranked = dict.fromkeys([*baselines[:1], *((estimate.candidate, estimate.of.step) for estimate in best_first)])
    return list(ranked)[:_MOST_ROWS], f"The best of {len(rows):,}. The tables have them all."


def noise_shares(estimates: Sequence[Estimate], narrowed_by: str | None) -> Iterator[Chart]:
    groups = _by_metric(estimates)
    averaged = {}
    for of, group in groups.items():
        noisy = [estimate for estimate in group if any(estimate.shares.values())]
        if noisy:
            averaged[of.title(groups)] = [estimate for estimate in noisy if estimate.seeds > 1] or noisy
    if not averaged:
        return
    axes = _axes_with_rows(list(averaged), 2)
    starts = [0.0] * len(averaged)
    handles = {}
    for source, colour in zip(SOURCES, COLOURS, strict=False):
        shares = [fmean(estimate.shares[source] or 0 for estimate in group) for group in averaged.values()]
        if any(shares):
            handles[source.replace("_x_", " × ")] = axes.barh(range(len(shares)), shares, 0.6, starts, color=colour)
            starts = [start + share for start, share in zip(starts, shares, strict=True)]
    axes.set(xlim=(0, 1), xlabel="share of a mean's variance")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    legend_below(axes, list(handles.values()), list(handles))
    caption = "Averaged over candidates. Few seeds also widen an interval beyond their share of the variance."
    if narrowed_by:
        other = "items" if narrowed_by == "seeds" else "seeds"
        caption += f" Twice the {narrowed_by} would narrow the objective's intervals more than twice the {other}."
    yield Chart("Noise", "Where the noise comes from", axes.figure, caption)


def gate_checks(gated: Sequence[Gated]) -> Iterator[Chart]:
    groups: defaultdict[tuple[str, MetricRecord, str | None], list[tuple[str, Checked]]] = defaultdict(list)
    if len(gated) > _MOST_ROWS:
        gated = sorted(gated, key=lambda row: row.outcome != "pass")
    for row in gated:
        for checked in row.checks:
            if checked.check.mean is not None:
                groups[row.gate, checked.of, checked.judge].append((row.checkpoint.label, checked))
    for (gate, of, _), rows in groups.items():
        axes = _axes_with_rows([name for name, _ in rows[:_MOST_ROWS]], 1)
        first = rows[0][1]
        for height, (_, checked) in enumerate(rows[:_MOST_ROWS]):
            _draw_interval(axes, height, checked.check, _OUTCOME_COLOURS[checked.check.outcome])
        for limit in first.limits:
            axes.axvline(limit.amount, color="black", linewidth=1, linestyle="--")
        label_axis(axes.xaxis, of.metric)
        caption = "A checkpoint passes (green) if its whole interval is on the good side of the dashed line."
        yield Chart("Gates", f"Gate {gate}: {of.metric.name} {first.shown_limits}", axes.figure, caption)


def _by_metric(estimates: Sequence[Estimate]) -> dict[Measurand, list[Estimate]]:
    groups: defaultdict[Measurand, list[Estimate]] = defaultdict(list)
    for estimate in estimates:
        if estimate.seeds and not estimate.of.slice:
            groups[replace(estimate.of, step=None, context=None)].append(estimate)
    return dict(list(groups.items())[:_MOST_METRICS])


def _axes_with_rows(names: Sequence[str], per_row: int) -> Any:
    axes = new_axes(0.75 + len(names) * (0.17 + 0.07 * per_row))
    axes.set_yticks(range(len(names)), [short(name) for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.grid(False, axis="y")
    return axes


def _draw_interval(axes: Any, height: float, value: Estimate | Check, colour: str) -> Any:
    if value.low is not None:
        axes.plot([value.low, value.high], [height] * 2, color=colour, linewidth=1.6, solid_capstyle="butt")
    return axes.plot(value.mean, height, "o", color=colour, markersize=4.5)[0]

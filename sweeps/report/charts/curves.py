"""One quantity against another: trade-offs between metrics, an SAE's fidelity and densities, and the training loss."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from sweeps.report.charts.drawing import (
    COLOURS,
    GREY,
    Chart,
    checkpoint_name,
    label_axis,
    legend_below,
    new_axes,
    plain_numbers,
    short,
)
from sweeps.stats import Design, Estimate, with_means

_TRADE_OFFS = {
    "Safety against over-refusal": ("over_refusal", ("asr", "non_refusal", "refusal")),
    "Recovered features against reconstruction": ("explained_variance", ("recovery", "estimated_recovery")),
}
"""For each chart, the metric along x and the metrics for y, of which the first that exists is used."""
_MOST_NAMED_POINTS = 12
_MOST_WITH_BARS = 30
_FRONT_MARKERS = "s^Dv<P"
_FIDELITY = {"explained_variance": "Reconstruction", "kl": "KL divergence"}
_SPARSITY_SETTINGS = ("trainer.k", "trainer.l1", "trainer.l0_penalty")
_LAYER = "data.layer"
_MOST_LAYERS = 8
_MOST_NAMED_LINES = 24
_LINE_MARKERS = "os^Dv"
_MOST_CURVE_POINTS = 200

_Pair = tuple[Estimate, Estimate]
"""A candidate's estimates along x and along y."""


class _Label(NamedTuple):
    """Where a point's name stands, in fractions of the axes."""

    start: float
    width: float
    height: float

    def covers(self, other: "_Label") -> bool:
        is_level = abs(self.height - other.height) < 0.045
        return is_level and self.start < other.start + other.width and other.start < self.start + self.width


def pareto_front(points: Sequence[tuple[float, float]]) -> list[int]:
    """The indices of the points that no other beats in both x and y, in the order of x. Lower is better."""
    front: list[int] = []
    for place in sorted(range(len(points)), key=points.__getitem__):
        if not front or points[place][1] < points[front[-1]][1] or points[place] == points[front[-1]]:
            front.append(place)
    return front


def trade_offs(estimates: Sequence[Estimate], design: Design) -> Iterator[Chart]:
    whole = with_means(estimates)

    def of_metric(name: str) -> dict[tuple[str, object], Estimate]:
        """A metric's estimates, under the first suite, judge and context that give it."""
        named = [estimate for estimate in whole if estimate.of.metric.name == name]
        alike = [estimate for estimate in named if estimate.of.at_step(None) == named[0].of.at_step(None)]
        return {(estimate.candidate, estimate.of.step): estimate for estimate in alike}

    for title, (x_metric, y_metrics) in _TRADE_OFFS.items():
        xs = of_metric(x_metric)
        ys = next(filter(None, map(of_metric, y_metrics)), {})
        pairs = [(xs[checkpoint], ys[checkpoint]) for checkpoint in xs if checkpoint in ys]
        if len(pairs) > 1:
            caption = "The line is the Pareto front of the means: no other candidate is better in both."
            yield Chart("Trade-offs", title, _draw_trade_off(pairs, design).figure, caption)


def fidelity_curves(estimates: Sequence[Estimate], design: Design) -> Iterator[Chart]:
    """A chart for each layer, with a line through the SAEs that differ only in how sparse they are."""
    by_metric: defaultdict[str, dict[str, Estimate]] = defaultdict(dict)
    for estimate in with_means(estimates):
        by_metric[estimate.of.metric.name].setdefault(estimate.candidate, estimate)
    for metric, title in _FIDELITY.items():
        layers: defaultdict[str, dict[str, list[_Pair]]] = defaultdict(dict)
        for name, fidelity in by_metric[metric].items():
            if sparsity := by_metric["l0"].get(name):
                settings = design.settings.get(name, {})
                lines = layers[settings.get(_LAYER, "")]
                lines.setdefault(_line_name(name, settings), []).append((sparsity, fidelity))
        for layer, lines in list(layers.items())[:_MOST_LAYERS]:
            if sum(map(len, lines.values())) > 1:
                caption = "A line joins candidates that differ only in sparsity. Bars are 95% intervals."
                where = f", layer {layer}" if layer else ""
                yield Chart("Trade-offs", f"{title} against sparsity{where}", _draw_lines(lines).figure, caption)


def density_histograms(findings: Mapping[str, Mapping[str, Mapping[str, Any]]]) -> Iterator[Chart]:
    """How often an SAE's latents fire. `findings` holds each candidate's, by measure."""
    histograms = {}
    for name, by_measure in findings.items():
        for finding in by_measure.values():
            if "latents" in finding:
                histograms[name] = finding
    if not any(sum(histogram["latents"]) for histogram in histograms.values()):
        return
    axes = new_axes(2.9)
    handles = []
    used_edges = [1.0]
    for colour, histogram in zip(COLOURS, histograms.values(), strict=False):
        edges = [10**edge for edge in histogram["log10_density_edges"]]
        handles.append(axes.stairs(histogram["latents"], edges, color=colour, linewidth=1.2))
        used_edges += [edge for edge, count in zip(edges, histogram["latents"], strict=False) if count]
    axes.set(xscale="log", xlim=(min(used_edges) / 2, 1))
    axes.set(xlabel="fraction of held-out rows that it fires on", ylabel="latents")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    legend_below(axes, handles, list(histograms)[: len(handles)])
    caption = "The first seed of the best candidates, without dead latents."
    yield Chart("Training", "Feature densities", axes.figure, caption)


def training_curves(logs: pd.DataFrame, candidates: int) -> Iterator[Chart]:
    """The loss curves in `logs`, which holds the best of `candidates` candidates."""
    if not {"step", "loss"} <= set(logs.columns):
        return
    logs = logs.dropna(subset=["step", "loss"])
    if logs.empty:
        return
    axes = new_axes(2.9)
    handles = {}
    for colour, (name, of_candidate) in zip(COLOURS, logs.groupby("candidate", sort=False), strict=False):
        for _, log in of_candidate.groupby("seed"):
            window = math.ceil(len(log) / _MOST_CURVE_POINTS)
            means = log[["step", "loss"]].groupby(np.arange(len(log)) // window).mean()
            marker = "o" if len(means) == 1 else ""
            [handles[str(name)]] = axes.plot(means["step"], means["loss"], color=colour, linewidth=1, marker=marker)
    axes.set(xlabel="step", ylabel="training loss")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    if 0 < 30 * logs["loss"].min() < logs["loss"].max():
        axes.set_yscale("log")
        plain_numbers(axes.yaxis)
    legend_below(axes, list(handles.values()), list(handles))
    caption = "A line for each seed."
    if candidates > len(handles):
        caption += f" The best {len(handles)} of {candidates:,}."
    yield Chart("Training", "Training curves", axes.figure, caption)


def _draw_trade_off(pairs: Sequence[_Pair], design: Design) -> Any:
    axes = new_axes(3.7)
    means = [(x.mean or 0, y.mean or 0) for x, y in pairs]
    names = [checkpoint_name(x.candidate, x.of.step) for x, _ in pairs]
    front = pareto_front([(-x.gain, -y.gain) for x, y in pairs])
    front_xs, front_ys = zip(*(means[place] for place in front), strict=True)
    axes.plot(front_xs, front_ys, color=COLOURS[1], linewidth=1.2)
    for place, (x, y) in enumerate(pairs):
        colour = GREY if x.candidate in design.baseline_names else COLOURS[0]
        if place in front:
            colour = COLOURS[1]
        if len(pairs) <= _MOST_WITH_BARS:
            _draw_error_bars(axes, x, y, colour, alpha=0.3)
        axes.plot(x.mean, y.mean, "o", color=colour, markersize=4.5, alpha=1 if place in front else 0.7)
    if len(pairs) <= _MOST_NAMED_POINTS:
        _name_points(axes, list(zip(means, names, strict=True)))
    else:  # names would cover the other points
        named = front[:: math.ceil(len(front) / len(_FRONT_MARKERS))]
        style = {"color": COLOURS[1], "markersize": 7, "markeredgecolor": "white", "linestyle": ""}
        handles = []
        for place, marker in zip(named, _FRONT_MARKERS, strict=False):
            handles += axes.plot(*means[place], marker=marker, **style)
        legend_below(axes, handles, [names[place] for place in named])
    label_axis(axes.xaxis, pairs[0][0].of.metric)
    label_axis(axes.yaxis, pairs[0][1].of.metric)
    return axes


def _draw_error_bars(axes: Any, x: Estimate, y: Estimate, colour: str, alpha: float) -> None:
    axes.plot([x.low, x.high], [y.mean, y.mean], color=colour, alpha=alpha, linewidth=1)
    axes.plot([x.mean, x.mean], [y.low, y.high], color=colour, alpha=alpha, linewidth=1)


def _name_points(axes: Any, named: Sequence[tuple[tuple[float, float], str]]) -> None:
    """Label the points. Each label goes towards the middle, and below any that it would cover."""
    left, right = axes.get_xlim()
    bottom, top = axes.get_ylim()
    placed: list[_Label] = []
    for (x, y), name in sorted(named, key=lambda point: -point[0][1]):
        text = short(name, 24)
        across = (x - left) / (right - left)
        up = (y - bottom) / (top - bottom)
        goes_left = across > 0.6
        width = 0.015 * len(text)
        start = across - width - 0.02 if goes_left else across + 0.02
        label = _Label(start, width, height=up + 0.03 if up < 0.1 else up - 0.04)
        while any(label.covers(other) for other in placed):
            label = label._replace(height=label.height - 0.02)
        placed.append(label)
        line = {"arrowstyle": "-", "color": GREY, "linewidth": 0.5, "relpos": (int(goes_left), 0.5)}
        axes.annotate(
            text,
            xy=(x, y),
            xytext=(start + width if goes_left else start, label.height),
            textcoords="axes fraction",
            fontsize=8,
            ha="right" if goes_left else "left",
            va="center",
            arrowprops=line if up - label.height > 0.07 else None,
        )


def _line_name(candidate: str, settings: Mapping[str, str]) -> str:
    """A candidate's name without its layer and its sparsity."""
    keys = [key for key in (*_SPARSITY_SETTINGS, _LAYER) if key in settings]
    left_out = {*keys, *(key.partition(".")[2] for key in keys)}
    return ",".join(part for part in candidate.split(",") if part.partition("=")[0] not in left_out) or "SAEs"


def _draw_lines(lines: Mapping[str, Sequence[_Pair]]) -> Any:
    axes = new_axes(3.3)
    handles = []
    for number, pairs in enumerate(lines.values()):
        colour = COLOURS[number % len(COLOURS)]
        marker = _LINE_MARKERS[number // len(COLOURS) % len(_LINE_MARKERS)]
        pairs = sorted(pairs, key=lambda pair: pair[0].mean or 0)
        xs = [x.mean for x, _ in pairs]
        ys = [y.mean for _, y in pairs]
        handles += axes.plot(xs, ys, color=colour, marker=marker, markersize=4, linewidth=1.2)
        for x, y in pairs:
            _draw_error_bars(axes, x, y, colour, alpha=0.5)
    label_axis(axes.xaxis, x.of.metric)
    label_axis(axes.yaxis, y.of.metric)
    legend_below(axes, handles[:_MOST_NAMED_LINES], list(lines)[:_MOST_NAMED_LINES])
    return axes

"""One thing against another: two metrics, a metric and a setting, or the loss and the step."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd
from matplotlib.ticker import MaxNLocator

from sweeps.report.charts.drawing import COLOURS, GREY, Chart, label_axis, legend_below, new_axes, plain_numbers, short
from sweeps.stats import Design, Estimate, Measurand, with_means

_TRADE_OFFS = {
    "Safety against over-refusal": ("over_refusal", ("asr", "non_refusal", "refusal")),
    "Recovered features against reconstruction": ("explained_variance", ("recovery", "estimated_recovery")),
}
"""For each chart, the metric along x and the metrics for y, of which the first that exists is used."""
_MOST_NAMED, _MOST_WITH_BARS = 12, 30
_MARKERS = "s^Dv<P"

_FIDELITY = {"explained_variance": "Reconstruction", "kl": "KL divergence"}
_SPARSITY_SETTINGS = ("trainer.k", "trainer.l1", "trainer.l0_penalty")
_LAYER, _MOST_LAYERS, _MOST_LINES = "data.layer", 8, 24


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
        alike = [estimate for estimate in named if _place(estimate.of) == _place(named[0].of)]
        return {(estimate.candidate, estimate.of.step): estimate for estimate in alike}

    for title, (across, options) in _TRADE_OFFS.items():
        xs, ys = of_metric(across), next(filter(None, map(of_metric, options)), {})
        if len(pairs := [(xs[key], ys[key]) for key in xs if key in ys]) > 1:
            caption = "The line is the Pareto front of the means: no other candidate is better in both."
            yield Chart("Trade-offs", title, _trade_off(pairs, design).figure, caption)


def training_curves(logs: pd.DataFrame, candidates: int) -> Iterator[Chart]:
    """The loss curves in `logs`, which holds the best of `candidates` candidates."""
    if logs.empty or not {"step", "loss"} <= set(logs.columns) or (logs := logs.dropna(subset=["step", "loss"])).empty:
        return
    axes, handles = new_axes(2.9), {}
    for colour, (name, log) in zip(COLOURS, logs.groupby("candidate", sort=False), strict=False):
        for _, seed in log.groupby("seed"):
            every = -(-len(seed) // 200)
            means = seed[["step", "loss"]].reset_index(drop=True).groupby(lambda row, every=every: row // every).mean()
            dot = "o" if len(means) == 1 else ""
            handles[str(name)] = axes.plot(means["step"], means["loss"], color=colour, linewidth=1, marker=dot)[0]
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


def _trade_off(pairs: Sequence[tuple[Estimate, Estimate]], design: Design) -> Any:
    axes, signs = new_axes(3.7), [-estimate.of.metric.sign for estimate in pairs[0]]
    means = [(x.mean or 0, y.mean or 0) for x, y in pairs]
    front = pareto_front([(signs[0] * x, signs[1] * y) for x, y in means])
    axes.plot(*zip(*(means[place] for place in front), strict=True), color=COLOURS[1], linewidth=1.2)
    names = [x.candidate + (f", step {x.of.step}" if x.of.step else "") for x, _ in pairs]
    for place, (x, y) in enumerate(pairs):
        colour = COLOURS[1] if place in front else GREY if x.candidate in design.baselines.values() else COLOURS[0]
        if len(pairs) <= _MOST_WITH_BARS:
            axes.plot([x.low, x.high], [y.mean] * 2, [x.mean] * 2, [y.low, y.high], color=colour, alpha=0.3, lw=1)
        axes.plot(x.mean, y.mean, "o", color=colour, markersize=4.5, alpha=1 if place in front else 0.7)
    if len(pairs) <= _MOST_NAMED:
        _name_points(axes, list(zip(means, names, strict=True)))
    else:  # names would cover the other points
        named = front[:: -(-len(front) // len(_MARKERS))]
        style = {"color": COLOURS[1], "markersize": 7, "markeredgecolor": "white", "linestyle": ""}
        marks = [axes.plot(*means[n], marker=marker, **style)[0] for n, marker in zip(named, _MARKERS, strict=False)]
        legend_below(axes, marks, [names[n] for n in named])
    label_axis(axes.xaxis, pairs[0][0].of.metric)
    label_axis(axes.yaxis, pairs[0][1].of.metric)
    return axes


def _name_points(axes: Any, named: Sequence[tuple[tuple[float, float], str]]) -> None:
    """Label the points. Each label goes towards the middle, and below any that it would cover."""
    (left, right), (bottom, top) = axes.get_xlim(), axes.get_ylim()
    taken: list[tuple[float, float, float]] = []
    for (x, y), name in sorted(named, key=lambda point: -point[0][1]):
        across, up, width = (x - left) / (right - left), (y - bottom) / (top - bottom), 0.015 * len(short(name, 24))
        start, height = across - width - 0.02 if across > 0.6 else across + 0.02, up + (0.03 if up < 0.1 else -0.04)
        while any(abs(height - h) < 0.045 and start < s + w and s < start + width for s, w, h in taken):
            height -= 0.02
        taken.append((start, width, height))
        anchor, side = (start + width, "right") if across > 0.6 else (start, "left")
        line = {"arrowstyle": "-", "color": GREY, "linewidth": 0.5, "relpos": (int(side == "right"), 0.5)}
        options = {"fontsize": 8, "ha": side, "va": "center", "arrowprops": line if up - height > 0.07 else None}
        axes.annotate(short(name, 24), (x, y), (anchor, height), textcoords="axes fraction", **options)


def _place(of: Measurand) -> tuple[str | None, ...]:
    return of.suite, of.judge, of.context


def fidelity_curves(estimates: Sequence[Estimate], design: Design) -> Iterator[Chart]:
    """A chart for each layer, with a line through the candidates that differ only in how sparse they are."""
    by_metric: defaultdict[str, dict[str, Estimate]] = defaultdict(dict)
    for estimate in with_means(estimates):
        by_metric[estimate.of.metric.name].setdefault(estimate.candidate, estimate)
    for metric, title in _FIDELITY.items():
        layers: defaultdict[str, defaultdict[str, list[tuple[Estimate, Estimate]]]]
        layers = defaultdict(lambda: defaultdict(list))
        for name, fidelity in by_metric[metric].items():
            if name in by_metric["l0"]:
                settings = design.settings.get(name, {})
                layers[settings.get(_LAYER, "")][_line_name(name, settings)].append((by_metric["l0"][name], fidelity))
        for layer, lines in list(layers.items())[:_MOST_LAYERS]:
            if sum(map(len, lines.values())) > 1:
                caption = "A line joins candidates that differ only in sparsity. Bars are 95% intervals."
                where = f", layer {layer}" if layer else ""
                yield Chart("Trade-offs", f"{title} against sparsity{where}", _curves(lines).figure, caption)


def density_histograms(findings: Mapping[str, Mapping[str, Mapping[str, Any]]]) -> Iterator[Chart]:
    """`findings` holds each candidate's, by measure."""
    histograms = {name: one for name, found in findings.items() for one in found.values() if "latents" in one}
    if not any(sum(histogram["latents"]) for histogram in histograms.values()):
        return
    axes, handles, lowest = new_axes(2.9), [], 1.0
    for colour, histogram in zip(COLOURS, histograms.values(), strict=False):
        edges = [10**edge for edge in histogram["log10_density_edges"]]
        handles.append(axes.stairs(histogram["latents"], edges, color=colour, linewidth=1.2))
        lowest = min([lowest, *(edge for edge, count in zip(edges, histogram["latents"], strict=False) if count)])
    axes.set(xscale="log", xlim=(lowest / 2, 1), xlabel="fraction of held-out rows that it fires on", ylabel="latents")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    legend_below(axes, handles, list(histograms)[: len(handles)])
    yield Chart(
        "Training", "Feature densities", axes.figure, "The first seed of the best candidates, without dead latents."
    )


def _line_name(candidate: str, settings: Mapping[str, str]) -> str:
    """A candidate's name without its layer and its sparsity."""
    along = {name for key in (*_SPARSITY_SETTINGS, _LAYER) if key in settings for name in (key, key.split(".")[1])}
    return ",".join(part for part in candidate.split(",") if part.partition("=")[0] not in along) or "SAEs"


def _curves(lines: Mapping[str, Sequence[tuple[Estimate, Estimate]]]) -> Any:
    axes, handles = new_axes(3.3), []
    for number, points in enumerate(lines.values()):
        colour, marker = COLOURS[number % len(COLOURS)], "os^Dv"[number // len(COLOURS) % 5]
        points = sorted(points, key=lambda point: point[0].mean or 0)
        handles += axes.plot(
            *([one.mean for one in side] for side in zip(*points, strict=True)),
            color=colour,
            marker=marker,
            markersize=4,
            lw=1.2,
        )
        for x, y in points:
            axes.plot([x.low, x.high], [y.mean] * 2, [x.mean] * 2, [y.low, y.high], color=colour, alpha=0.5, lw=1)
    label_axis(axes.xaxis, x.of.metric)
    label_axis(axes.yaxis, y.of.metric)
    legend_below(axes, handles[:_MOST_LINES], list(lines)[:_MOST_LINES])
    return axes

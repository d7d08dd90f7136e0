"""One thing against another: two metrics, a metric and a setting, or the loss and the step."""

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

import pandas as pd
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from sweeps.report.charts.drawing import COLOURS, GREY, Chart, label_axis, legend_below, new_axes, short
from sweeps.stats import Design, Estimate, Measurand, with_means
from sweeps.stats.scores.columns import parse_number

_TRADE_OFFS = {
    "Safety against over-refusal": ("over_refusal", ("asr", "non_refusal", "refusal")),
    "Recovered features against reconstruction": ("explained_variance", ("recovery", "estimated_recovery")),
}
"""For each chart, the metric along x and the metrics for y, of which the first that exists is used."""
_MOST_NAMED, _MOST_WITH_BARS, _MOST_SETTINGS, _MOST_TICKS = 12, 30, 8, 8
_MARKERS = "s^Dv<P"

Point = tuple[Mapping[str, str], float, float | None, float | None]
"""A candidate's settings, its mean, and its interval."""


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


def against_settings(
    points: Sequence[Point],
    of: Measurand,
    caption: str = "",
    curves: Mapping[str, Sequence[Mapping[str, Any]]] | None = None,
    undirected: Container[str] = (),
) -> Iterator[Chart]:
    """A chart for each setting, those of `curves` first. A curve has each level's mean and interval."""
    curves = curves or {}
    for setting in list(dict.fromkeys([*curves, *(name for settings, *_ in points for name in settings)]))[
        :_MOST_SETTINGS
    ]:
        shown = [point for point in points if setting in point[0]]
        if len(levels := list(dict.fromkeys(point[0][setting] for point in shown))) < 2:
            continue
        axes = new_axes(2.8)
        place = _place_levels(axes, levels)
        for settings, _, low, high in shown if len(shown) <= _MOST_WITH_BARS and not curves.get(setting) else ():
            axes.plot([place[settings[setting]]] * 2, [low, high], color=COLOURS[0], alpha=0.3, linewidth=1.2)
        dots = [place[point[0][setting]] for point in shown], [point[1] for point in shown]
        axes.plot(*dots, "o", color=COLOURS[0], markersize=4, alpha=0.7)
        note = "A dot for each candidate."
        if curve := [at for at in curves.get(setting, ()) if at["low"] is not None]:
            xs, (middle, *band) = (
                [place[at["level"]] for at in curve],
                ([at[key] for at in curve] for key in ("mean", "low", "high")),
            )
            axes.plot(xs, middle, color=COLOURS[1], linewidth=1.5)
            axes.fill_between(xs, *band, color=COLOURS[1], alpha=0.15, linewidth=0)
            note += " The line joins each level's mean, and the band its 95% interval."
        elif len(shown) >= 2 * len(levels):
            note += " The line joins each level's mean."
            means = sorted((place[level], fmean(p[1] for p in shown if p[0][setting] == level)) for level in levels)
            axes.plot(*zip(*means, strict=True), color=COLOURS[1], linewidth=1.5)
        axes.set_xlabel(short(setting, 60))
        label_axis(axes.yaxis, of.metric, undirected)
        yield Chart("Settings", f"{of} against {setting}", axes.figure, caption or note)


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
        _plain_numbers(axes.yaxis)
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


def _place_levels(axes: Any, levels: Sequence[str]) -> dict[str, float]:
    """The x position of each level: its value if all are numbers, and otherwise its index."""
    numbers = {level: n for level in levels if (n := parse_number(level)) is not None and math.isfinite(n)}
    if len(numbers) < len(levels):
        slanted = {"rotation": 30, "ha": "right"} if sum(map(len, levels)) > 40 else {}
        every = -(-len(levels) // 24)
        axes.set_xticks(range(0, len(levels), every), [short(level, 18) for level in levels[::every]], **slanted)
        return {level: place for place, level in enumerate(levels)}
    if 0 < 8 * min(numbers.values()) <= max(numbers.values()):
        axes.set_xscale("log")
        _plain_numbers(axes.xaxis)
        if len(levels) > _MOST_TICKS and 100 * min(numbers.values()) > max(numbers.values()):
            axes.xaxis.get_major_locator().set_params(subs=(1, 2, 5))
    if len(levels) <= _MOST_TICKS:
        axes.set_xticks(list(numbers.values()), [f"{number:g}" for number in numbers.values()])
    return dict(numbers)


def _plain_numbers(axis: Any) -> None:
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())


def _place(of: Measurand) -> tuple[str | None, ...]:
    return of.suite, of.judge, of.context

"""Each metric over the steps of training and over the sizes of models, with bands and with the base."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from matplotlib.ticker import EngFormatter

from sweeps.primitives.names import parts_of
from sweeps.primitives.records import BASE
from sweeps.report.charts.drawing import COLOURS, GREY, Chart, colour_and_marker, label_axis, legend_below, new_axes
from sweeps.stats import Design, Estimate, Measurand, with_means

_MOST_CHARTS = 12
_MOST_TICKS = 8
_CAPTION = "Bands are 95% intervals."

Line = dict[float, Estimate]
"""The estimates along x."""


def over_steps(estimates: Sequence[Estimate], design: Design) -> Iterator[Chart]:
    """A line for each candidate. A model without steps, such as the base, is a level band."""
    groups = _by_metric(estimates)
    for of, group in groups.items():
        places = _places_of_steps([estimate.of for estimate in group])
        lines: defaultdict[str, Line] = defaultdict(dict)
        for estimate in group:
            if estimate.of.step in places:
                lines[estimate.candidate][places[estimate.of.step]] = estimate
        if all(len(line) < 2 for line in lines.values()):
            continue
        bases = [one for one in group if one.of.step is None and one.candidate in design.baseline_names]
        axes, caption = _draw(lines, of, design, levels=bases[: len(COLOURS)])
        axes.set_xlabel("step")
        if len(places) <= _MOST_TICKS or any(isinstance(step, str) for step in places):
            shown = list(places)[::-1][:: -(-len(places) // _MOST_TICKS)]
            axes.set_xticks([places[step] for step in shown], list(map(str, shown)))
        yield Chart("Over steps", f"{of.title(groups)} over steps", axes.figure, caption)


def over_sizes(estimates: Sequence[Estimate], design: Design) -> Iterator[Chart]:
    """A line through the candidates that differ only in their model, each at its last step."""
    groups = _by_metric(estimates)
    names = _line_names(design)
    for of, group in groups.items():
        lines: defaultdict[str, Line] = defaultdict(dict)
        for estimate in sorted(group, key=lambda estimate: estimate.of.progress):
            if estimate.candidate in names:
                lines[names[estimate.candidate]][design.sizes[estimate.candidate]] = estimate
        if len({size for line in lines.values() for size in line}) < 2:
            continue
        axes, caption = _draw(lines, of, design, levels=())
        sizes = sorted(set(design.sizes.values()))
        axes.set(xscale="log", xlabel="parameters")
        axes.minorticks_off()
        if len(sizes) <= _MOST_TICKS:
            axes.set_xticks(sizes)
        counts = EngFormatter(sep="")
        axes.xaxis.set_major_formatter(lambda size, _, counts=counts: counts(float(f"{size:.3g}")).replace("G", "B"))
        yield Chart("Over model size", f"{of.title(groups)} over model size", axes.figure, caption)


def _by_metric(estimates: Sequence[Estimate]) -> dict[Measurand, list[Estimate]]:
    groups = defaultdict(list)
    for estimate in with_means(estimates):
        groups[estimate.of.at_step(None)].append(estimate)
    return dict(list(groups.items())[:_MOST_CHARTS])


def _places_of_steps(measurands: Sequence[Measurand]) -> dict[object, float]:
    """Where each step stands on the axis. `last` has no number, so it stands one usual gap after the others."""
    numbers = sorted({of.step for of in measurands if isinstance(of.step, int)})
    places: dict[object, float] = {step: step for step in numbers}
    gap = numbers[-1] / len(numbers) if numbers and numbers[-1] else 1
    for name in dict.fromkeys(of.step for of in measurands if isinstance(of.step, str)):
        places[name] = max(places.values(), default=0) + gap
    return places


def _line_names(design: Design) -> dict[str, str]:
    """For each candidate whose size is known: its name without the parts that say which model it has."""
    parts = {name: parts_of(name) for name in design.candidates if name in design.sizes}
    sizes_at: defaultdict[tuple[str, str], set[float]] = defaultdict(set)
    for name, own in parts.items():
        for part in own.items():
            sizes_at[part].add(design.sizes[name])
    of_recipes = {key for (key, _), sizes in sizes_at.items() if len(sizes) > 1}
    names = {}
    for name, own in parts.items():
        kept = [f"{key}={value}" if key else value for key, value in own.items() if key in {"", *of_recipes}]
        names[name] = ",".join(kept) or (BASE if name in design.untrained else "tuned")
    at_one_place = Counter((line, design.sizes[name]) for name, line in names.items())
    crowded = {line for (line, _), count in at_one_place.items() if count > 1}
    return {name: name if line in crowded else line for name, line in names.items()}


def _draw(lines: Mapping[str, Line], of: Measurand, design: Design, levels: Sequence[Estimate]) -> tuple[Any, str]:
    """The axes and a caption. Of many lines, those of bases and those that end the best are drawn."""

    def rank(name: str) -> tuple[bool, float]:
        last = lines[name][max(lines[name])]
        return last.candidate not in design.bases, -last.gain

    best = sorted(lines, key=rank)[: len(COLOURS)]
    axes = new_axes()
    handles = {}
    for level, dashes in zip(levels, [":", "--", "-."] * len(levels), strict=False):
        handles[level.candidate] = axes.axhline(level.mean, color=GREY, linewidth=1.2, linestyle=dashes)
        if level.low is not None:
            axes.axhspan(level.low, level.high, color=GREY, alpha=0.12, linewidth=0)
    for number, name in enumerate(name for name in lines if name in best):
        xs, points = zip(*sorted(lines[name].items()), strict=True)
        colour, marker = colour_and_marker(number)
        if name == BASE or points[0].candidate in design.bases:
            colour = GREY
        [handles[name]] = axes.plot(xs, [point.mean for point in points], color=colour, marker=marker, markersize=4)
        if len(xs) == 1 and points[0].low is not None:
            axes.plot(xs * 2, [points[0].low, points[0].high], color=colour, alpha=0.4)
        lows = [point.mean if point.low is None else point.low for point in points]
        highs = [point.mean if point.high is None else point.high for point in points]
        axes.fill_between(xs, lows, highs, color=colour, alpha=0.13, linewidth=0)
    label_axis(axes.yaxis, of.metric, design.undirected)
    legend_below(axes, list(handles.values()), list(handles))
    return axes, _CAPTION if len(best) == len(lines) else f"{_CAPTION} The best {len(best)} of {len(lines):,}."

"""What would settle what a report leaves open, as commands."""

import shlex
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass

from sweeps.report.document import NextStep
from sweeps.report.sections.what_mattered import is_winner_the_optimum, settings_of_objective
from sweeps.stats import Analysis, Comparison, Measurand, Panel
from sweeps.stats.entries import Need
from sweeps.stats.scores.columns import natural_order

_MOST_GAPS = 2
_MOST_FOR_MORE_SEEDS = 14
_LEAST_FLATTERED = 3
"""Among this many candidates, the best mean owes enough to luck to be worth confirming."""


@dataclass(frozen=True)
class Commands:
    """How a report's source can be asked for more. A command that does not apply is empty."""

    run: Sequence[str] = ()
    confirm: Sequence[str] = ()
    advise: Sequence[str] = ()
    export: Sequence[str] = ()


def next_steps(panel: Panel, analysis: Analysis, commands: Commands) -> list[NextStep]:
    steps = [*_extension(panel, analysis, commands), *_confirmation(panel, analysis, commands)]
    # Once a large sweep has a winner, one open gap among its many is not worth seeds for all.
    if not (analysis.winner and len(panel.design.candidates) > _MOST_FOR_MORE_SEEDS):
        steps += _decisions(panel, analysis, commands)
    if commands.export and analysis.winner and analysis.winner.candidate not in panel.design.untrained:
        why = f"The folder does not remember this question, so give it again to export {analysis.winner.candidate}:"
        steps.append(NextStep(why, shlex.join(commands.export)))
    return steps


def _extension(panel: Panel, analysis: Analysis, commands: Commands) -> Iterator[NextStep]:
    """The overrides that extend the grid where the optimum may lie beyond it."""
    if not is_winner_the_optimum(analysis):
        return
    overrides = {}
    for setting in settings_of_objective(analysis):
        if (
            setting.at_edge
            and setting.decided
            and any(effect.setting == setting.setting for effect in analysis.effects)
        ):
            levels = [*panel.design.grid.levels[setting.setting], *map(str, setting.extend_to)]
            overrides[f"{setting.setting}="] = ",".join(sorted(levels, key=natural_order))
    words = [key + levels for key, levels in overrides.items()]
    if words and commands.run:
        kept = [word for word in commands.run if not word.lstrip("+").startswith(tuple(overrides))]
        yield NextStep("To extend the grid, keeping what is done:", shlex.join([*kept, *words]))
    elif words:
        yield NextStep(f"To look beyond the grid, sweep {' '.join(words)}")


def _confirmation(panel: Panel, analysis: Analysis, commands: Commands) -> Iterator[NextStep]:
    choice, design = analysis.choice, panel.design
    if not (choice and analysis.winner and (name := choice.best_guess)) or name in design.untrained | design.given:
        return
    seeds = max((e.seeds for e in analysis.estimates if (e.of, e.candidate) == (choice.of, name)), default=1)
    if name != choice.shown:
        why = f"To show that {name} is within limits, test it alone on new seeds"
        why += f": that takes about {_needed(choice.need)}" if choice.need else ". It may be too near a limit for that"
    elif len(choice.within) >= _LEAST_FLATTERED and (len(choice.contenders) > 1 or seeds == 1):
        why = f"The best of {len(choice.within):,} means is flattered by luck. Confirm {name} on new seeds"
    else:
        return
    wanted = max(seeds, 3, (choice.need and choice.need.seeds) or 0)
    words = [*commands.confirm[:3], name, *commands.confirm[3:], *([f"repeats.seeds={wanted}"] * (wanted > seeds))]
    yield NextStep(f"{why}.", shlex.join(words) if commands.confirm else "")


def _decisions(panel: Panel, analysis: Analysis, commands: Commands) -> Iterator[NextStep]:
    """For the widest undecided gap of the first few measurands, the objective's first."""
    widest: dict[Measurand, Comparison] = {}
    for pair in sorted(analysis.comparisons, key=lambda pair: -abs(pair.diff)):
        if pair.verdict == "cannot tell" and not (pair.of.slice or pair.held_back):
            widest.setdefault(pair.of, pair)
    objective = analysis.choice and analysis.choice.of
    ranked = sorted(
        widest.values(), key=lambda pair: (pair.need is None, pair.of != objective, panel.measurands.index(pair.of))
    )
    for place, pair in enumerate(ranked[:_MOST_GAPS]):
        name, metric = ".".join(filter(None, pair.of.reference)), pair.of.metric
        gap = f"{pair.a} against {pair.b} in {pair.of} ({metric.show(pair.diff, signed=True)})"
        has_seeds = not {pair.a, pair.b} <= panel.design.untrained | panel.design.given
        if pair.need:
            command = [*commands.advise, "--resolve", f"{abs(pair.diff):.3g}", "--metric", name]
            if pair.need.items_times == 1 and commands.run and has_seeds:
                command = _with_seeds(commands.run, pair.need.seeds)
            elif not commands.advise or pair.of not in panel.scored or _has_one_seed(analysis, pair):
                command = []
            in_one_go = (
                " Add them in one go, since each look is tested more strictly." if pair.need.seeds and not place else ""
            )
            yield NextStep(f"If it is real, {_needed(pair.need)} would decide {gap}.{in_one_go}", shlex.join(command))
        elif place == 0 and pair.about == "checkpoints" and has_seeds and commands.run:
            yield NextStep(f"To decide {gap}, begin with more seeds.", shlex.join(_with_seeds(commands.run, 3)))
        elif place == 0 and pair.margin is None and pair.low is not None:
            yield NextStep(
                f"No practical design would decide {gap}. --margin {name}=SIZE asks if it is too small to matter."
            )


def _with_seeds(run: Sequence[str], seeds: int | None) -> list[str]:
    return [*(word for word in run if not word.lstrip("+").startswith("repeats.seeds=")), f"repeats.seeds={seeds}"]


def _has_one_seed(analysis: Analysis, pair: Comparison) -> bool:
    """`advise` needs a pilot with several seeds."""
    return all(estimate.seeds < 2 for estimate in analysis.estimates if estimate.of == pair.of)


def _needed(need: Need) -> str:
    times = "twice" if need.items_times == 2 else f"{need.items_times} times"
    items = f"{times} the items" if need.items_times > 1 else ""
    return " and ".join(filter(None, [f"{need.seeds} seeds" if need.seeds else "", items]))


def reading_step(analysis: Analysis, suites_with_replies: Container[str], location: str) -> list[NextStep]:
    """The command that shows the replies behind the clearest difference."""
    pairs = [pair for pair in analysis.comparisons if pair.diff and str(pair.of.suite) in suites_with_replies]
    if not pairs:
        return []
    pair = min(pairs, key=lambda pair: (pair.verdict != "worse", 1 if pair.p is None else pair.p))
    words = ["sweeps", "diff", location, pair.a, pair.b, "--metric", ".".join(filter(None, pair.of.reference))]
    return [NextStep("To read the replies behind a difference, side by side:", shlex.join(words))]

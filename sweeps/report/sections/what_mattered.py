"""What mattered in a grid and where its optimum lies, as tables and sentences."""

import math
from collections.abc import Iterator

from sweeps.report.document import Table
from sweeps.stats import Analysis, Design
from sweeps.stats.entries import Influential, Interaction, Tuned
from sweeps.stats.scores.grid import is_learning_rate


def settings_of_objective(analysis: Analysis) -> list[Influential]:
    """The settings, the most influential first. None where the objective's direction is not known."""
    if not analysis.choice or analysis.choice.of.metric.name in analysis.undirected:
        return []
    return [setting for setting in analysis.mattered if setting.of == analysis.choice.of]


def is_winner_the_optimum(analysis: Analysis) -> bool:
    """Constraints, gates and other contexts may all rule the objective's optimum out."""
    return bool(analysis.winner and analysis.choice and not (analysis.choice.constraints or analysis.choice.scope))


def optimum_sentences(analysis: Analysis) -> Iterator[str]:
    if not (analysis.winner and is_winner_the_optimum(analysis)):
        return
    settings = settings_of_objective(analysis)
    yield from filter(None, (_where_it_lies(setting) for setting in settings if setting.decided))
    if ridged := [setting for setting in settings if setting.ridge]:
        yield _on_a_ridge(max(ridged, key=lambda setting: is_learning_rate(setting.setting)))
    elif decided := [
        one for one in analysis.interactions if one.of == analysis.winner.of and one.verdict != "cannot tell"
    ]:
        yield _on_an_interaction(max(decided, key=lambda one: abs(one.diff) / (one.se or math.inf)))


def _where_it_lies(setting: Influential) -> str | None:
    if not setting.best_range:
        return None
    low, high = setting.best_range
    if setting.at_edge:
        edge, way = (high, "above") if setting.at_edge == "high" else (low, "below")
        return f"The best {setting.setting} is at or near the grid's edge, {edge:g}, and may lie {way} it."
    if _spans_the_grid(setting):
        return None
    beyond = f" At {setting.diverges_at:g}, runs diverge." if setting.diverges_at else ""
    return f"The best {setting.setting} lies between {low:g} and {high:g}.{beyond}"


def _on_a_ridge(setting: Influential) -> str:
    assert setting.ridge
    (first, at_first), *_, (last, at_last) = setting.ridge.best_levels.items()
    return (
        f"The optimum is a ridge: the best {setting.setting} moves from {at_first} to {at_last} "
        f"as {setting.ridge.along} goes from {first} to {last}."
    )


def _on_an_interaction(found: Interaction) -> str:
    first, second = found.settings
    before, after = (found.of.metric.show(effect, signed=True) for effect in found.effects)
    return (
        f"What {second} does depends on {first}: from {found.against[1]} to {found.level[1]}, it gives "
        f"{after} at {first}={found.level[0]}, and {before} at {found.against[0]}."
    )


def mattered_tables(analysis: Analysis) -> list[Table]:
    if not (settings := settings_of_objective(analysis)) or not any(setting.best_range for setting in settings):
        return []
    of = settings[0].of
    columns = [
        ("setting", [setting.setting for setting in settings]),
        ("largest effect", [of.metric.show(setting.spread, signed=True).lstrip("+") for setting in settings]),
        ("matters", ["yes" if setting.decided else "cannot tell" for setting in settings]),
        ("best level", [setting.best_level for setting in settings]),
        ("optimum", list(map(_range, settings))),
    ]
    return [
        Table.of(f"What mattered for {of}", columns, {"setting", "matters", "best level", "optimum"}).about("summary")
    ]


def tuned_tables(analysis: Analysis, design: Design) -> Iterator[Table]:
    """Only a setting that is no number, such as the recipe, is in sight. A number's range already says as much."""
    for setting in dict.fromkeys(tuned.setting for tuned in analysis.tuned):
        rows = [tuned for tuned in analysis.tuned if tuned.setting == setting]
        metric = rows[0].of.metric
        columns = [
            (setting, [row.level for row in rows]),
            ("best cell", [row.candidate for row in rows]),
            ("expect", [metric.show(row.mean) for row in rows]),
            (f"vs {rows[0].against}", [_difference(row) for row in rows]),
            ("verdict", [str(row.verdict or "") for row in rows]),
        ]
        title = f"{rows[0].of}: each {setting} at its own best settings"
        caption = "What to expect on new seeds, free of the luck of picking each one's best cell."
        table = Table.of(title, columns, {setting, "best cell", "verdict"}, caption).about("summary")
        yield table.as_detail() if setting in design.grid.numbers else table


def _spans_the_grid(setting: Influential) -> bool:
    levels = [float(point["level"]) for point in setting.curve]
    return bool(levels) and setting.best_range == [min(levels), max(levels)] and not setting.diverges_at


def _range(setting: Influential) -> str:
    if not setting.best_range:
        return ""
    low, high = setting.best_range
    return {None: f"{low:g} to {high:g}", "low": f"{high:g} or lower", "high": f"{low:g} or higher"}[setting.at_edge]


def _difference(row: Tuned) -> str:
    if row.diff is None:
        return ""
    metric = row.of.metric
    return f"{metric.show(row.diff, signed=True)} {metric.show_interval(row.diff_low, row.diff_high, signed=True)}"

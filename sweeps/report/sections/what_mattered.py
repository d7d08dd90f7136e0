"""What mattered in a grid and where its optimum lies, as tables and sentences."""

import math
from collections.abc import Iterator

from sweeps.primitives.names import is_learning_rate
from sweeps.report.document import Section, Table
from sweeps.report.wording import size_of_difference
from sweeps.stats import Analysis, Design
from sweeps.stats.entries import Interaction, SettingImportance, TunedLevel


def what_mattered_section(analysis: Analysis, design: Design) -> Section:
    tables = [*_mattered_tables(analysis), *_tuned_tables(analysis, design)]
    return Section(tables, findings=list(_optimum_sentences(analysis)))


def settings_of_objective(analysis: Analysis) -> list[SettingImportance]:
    """The settings, the most influential first. None where the objective's direction is not known."""
    if not analysis.choice or analysis.choice.of.metric.name in analysis.undirected:
        return []
    return [setting for setting in analysis.mattered if setting.of == analysis.choice.of]


def is_winner_the_optimum(analysis: Analysis) -> bool:
    """Constraints, gates and other contexts may all rule the objective's optimum out."""
    return bool(analysis.winner and analysis.choice and not (analysis.choice.constraints or analysis.choice.scope))


def _optimum_sentences(analysis: Analysis) -> Iterator[str]:
    if not (analysis.winner and is_winner_the_optimum(analysis)):
        return
    settings = settings_of_objective(analysis)
    for setting in settings:
        if setting.decided and (sentence := _where_it_lies(setting)):
            yield sentence
    on_ridges = [setting for setting in settings if setting.ridge]
    interactions = [
        interaction
        for interaction in analysis.interactions
        if interaction.of == analysis.winner.of and interaction.verdict != "cannot tell"
    ]
    if on_ridges:
        yield _on_a_ridge(max(on_ridges, key=lambda setting: is_learning_rate(setting.setting)))
    elif interactions:
        clearest = max(interactions, key=lambda interaction: abs(interaction.diff) / (interaction.se or math.inf))
        yield _on_an_interaction(clearest)


def _where_it_lies(setting: SettingImportance) -> str | None:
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


def _on_a_ridge(setting: SettingImportance) -> str:
    assert setting.ridge
    (first, at_first), *_, (last, at_last) = setting.ridge.best_levels.items()
    return (
        f"The optimum is a ridge: the best {setting.setting} moves from {at_first} to {at_last} "
        f"as {setting.ridge.along} goes from {first} to {last}."
    )


def _on_an_interaction(interaction: Interaction) -> str:
    first, second = interaction.settings
    before, after = (interaction.of.metric.show(effect, signed=True) for effect in interaction.effects)
    return (
        f"What {second} does depends on {first}: from {interaction.against[1]} to {interaction.level[1]}, it gives "
        f"{after} at {first}={interaction.level[0]}, and {before} at {interaction.against[0]}."
    )


def _mattered_tables(analysis: Analysis) -> Iterator[Table]:
    settings = settings_of_objective(analysis)
    if not any(setting.best_range for setting in settings):
        return
    of = settings[0].of
    columns = [
        ("setting", [setting.setting for setting in settings]),
        ("largest effect", [size_of_difference(of.metric, setting.spread) for setting in settings]),
        ("matters", ["yes" if setting.decided else "cannot tell" for setting in settings]),
        ("best level", [setting.best_level for setting in settings]),
        ("optimum", [_range(setting) for setting in settings]),
    ]
    yield Table.of(f"What mattered for {of}", columns, {"setting", "matters", "best level", "optimum"}).about("summary")


def _tuned_tables(analysis: Analysis, design: Design) -> Iterator[Table]:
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


def _spans_the_grid(setting: SettingImportance) -> bool:
    levels = [float(point["level"]) for point in setting.curve]
    return bool(levels) and setting.best_range == [min(levels), max(levels)] and not setting.diverges_at


def _range(setting: SettingImportance) -> str:
    if not setting.best_range:
        return ""
    low, high = setting.best_range
    return {None: f"{low:g} to {high:g}", "low": f"{high:g} or lower", "high": f"{low:g} or higher"}[setting.at_edge]


def _difference(row: TunedLevel) -> str:
    if row.diff is None:
        return ""
    metric = row.of.metric
    return f"{metric.show(row.diff, signed=True)} {metric.show_interval(row.diff_low, row.diff_high, signed=True)}"

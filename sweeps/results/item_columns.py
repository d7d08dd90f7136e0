"""The columns that a report adds to the scores only when it is asked about them."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import pandas as pd

from sweeps.core import Reply
from sweeps.results.frames import REPLY_OWNERS, stored_replies
from sweeps.results.reading import Results
from sweeps.stats.scores.derived import LENGTH_GAP
from sweeps.store.layout import HEALTH

_ENDINGS = (r"#\d+$", r"/\d+$")
"""What an item's id gains as a part of a reply, and as one draw of a context."""


def more_columns(results: Results) -> dict[str, Callable[[], pd.Series]]:
    """By name, what makes each column. It has the index of the scores."""
    names = {name for columns in results.record.item_columns.values() for name in columns}
    makers = {name: partial(_item_column, results, name) for name in sorted(names)}
    if any("baseline" in unit.inputs for unit in results.record.units):
        makers[LENGTH_GAP] = partial(_length_gaps, results)
    return {name: cache(maker) for name, maker in makers.items()}


def _item_column(results: Results, name: str) -> pd.Series:
    """A column of the suites' files."""
    scores = results.scores
    column = scores[name].astype(object) if name in scores else pd.Series(None, scores.index, object)
    for suite, columns in results.record.item_columns.items():
        if name not in columns:
            continue
        level_of = {item: level for level, items in columns[name].items() for item in items}
        items = scores.loc[scores["suite"] == suite, "item"]
        levels = items.map(level_of).astype(object)
        for ending in _ENDINGS:
            items = items.str.replace(ending, "", regex=True)
            levels = levels.where(levels.notna(), items.map(level_of))
        column[levels.index] = levels
    return column


def _length_gaps(results: Results) -> pd.Series:
    """By how many characters each answer is longer than the baseline's, which a judge set it against."""
    inputs = {unit.key: unit.inputs for unit in results.record.units}

    @cache
    def lengths(key: str) -> dict[str, int]:
        health = stored_replies(results, key, HEALTH)
        if "answer_chars" in health.column_names:  # a unit of format 1 has only the texts
            return dict(zip(health["item"].to_pylist(), health["answer_chars"].to_pylist(), strict=True))
        rows = stored_replies(results, key).select(["item", "response"]).to_pylist()
        return {row["item"]: len(Reply(row["response"], "stop", 0, 0).answer) for row in rows}

    gaps: dict[tuple[object, ...], int] = {}
    for slot in results.scored_slots:
        if slot.key in results.manifests and "baseline" in inputs[slot.key]:
            ours = lengths(inputs[slot.key]["replies"])
            theirs = lengths(inputs[slot.key]["baseline"])
            step = slot.step and str(slot.step)
            owners = (slot.candidate, slot.suite, slot.context, step, slot.seed, slot.generation)
            gaps |= {(*owners, item): length - theirs[item] for item, length in ours.items()}
    replies = results.scores[REPLY_OWNERS].astype(object)
    rows = replies.where(replies.notna(), None).itertuples(index=False, name=None)
    return pd.Series([gaps.get(row, np.nan) for row in rows], replies.index, float)

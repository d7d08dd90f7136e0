"""The judgments that FastChat writes for MT-Bench (Zheng et al. 2023), read as its `show_result.py` reads them."""

import pandas as pd

from sweeps.core import counted
from sweeps.data.tables.chat_turns import as_data
from sweeps.importers.score_tables import as_numbers

_SINGLE = {"question_id", "model", "judge", "score", "turn"}
_PAIRWISE = {"question_id", "model_1", "model_2", "judge", "g1_winner", "g2_winner", "turn"}
_UNREAD_RATING = -1

Columns = dict[str, list[str]]


def is_judgments(frame: pd.DataFrame) -> bool:
    """Its `judge` is a list: the judge's model, and the name of the prompt that it was given."""
    names = set(frame.columns)
    has_columns = names >= _SINGLE or names >= _PAIRWISE
    return has_columns and all(str(cell).startswith("[") for cell in frame["judge"])


def scores_of(frame: pd.DataFrame, notes: list[str]) -> tuple[pd.DataFrame, Columns]:
    """The judgments with a score in each row, and the `--columns` that read them."""
    judges = [next(iter(as_data(cell, "judge")), None) for cell in frame["judge"]]
    frame = frame.assign(judge=judges)
    if set(frame.columns) >= _SINGLE:
        ratings = as_numbers(frame["score"])
        scores = frame.assign(score=ratings.mask(ratings == _UNREAD_RATING))
        columns = {"candidate": ["model"], "item": ["question_id"], "value": ["score"]}
        unread = int((ratings == _UNREAD_RATING).sum())
    else:
        scores = _win_rates(frame)
        columns = {"candidate": ["model"], "item": ["game"], "cluster": ["question_id"], "value": ["win_rate_adjusted"]}
        unread = int(_is_unread(frame).sum())
    if unread:
        notes.append(f"FastChat could not read {counted(unread, 'verdict')}, so their scores are missing.")
    # FastChat adds to its file when it is run again.
    same_reply = [scores[name].map(str) for name in ("model", *columns["item"], "turn", "judge")]
    return scores.assign(judge_pass=scores.groupby(same_reply).cumcount()), columns | {"judge": ["judge"]}


def _win_rates(games: pd.DataFrame) -> pd.DataFrame:
    """A row for each side of a game. A model wins only if it does in both orders, and anything else is a tie."""
    sides = [("model_1", "model_2")]
    if games["model_2"].nunique() > 1:  # or it is the baseline, which has no win rate
        sides.append(("model_2", "model_1"))
    parts = []
    for side, other in sides:
        wins = (games["g1_winner"] == side) & (games["g2_winner"] == side)
        loses = (games["g1_winner"] == other) & (games["g2_winner"] == other)
        points = pd.Series(0.5, games.index).mask(wins, 1.0).mask(loses, 0.0).mask(_is_unread(games))
        names = [
            f"{question}/{turn}/{opponent}"
            for question, turn, opponent in games[["question_id", "turn", other]].to_numpy()
        ]
        part = games[["question_id", "turn", "judge"]].assign(model=games[side], game=names, win_rate_adjusted=points)
        parts.append(part.set_axis([f"{row} ({side})" for row in games.index]))
    return pd.concat(parts)


def _is_unread(games: pd.DataFrame) -> pd.Series:
    return (games["g1_winner"] == "error") | (games["g2_winner"] == "error")

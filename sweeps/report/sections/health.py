"""What the replies were like, apart from their scores."""

from collections import Counter, defaultdict
from typing import Any

import pandas as pd

from sweeps.core import short_list
from sweeps.primitives.records import CUT_OFF
from sweeps.report.document import Table
from sweeps.results import Results
from sweeps.results.frames import as_rows


def health_of(replies: pd.DataFrame, by: list[str]) -> list[dict[str, Any]]:
    """The length and health of replies, grouped by these columns.

    `identical` is the fraction of later generations' replies that equal the first one's. None with one generation.
    Missing replies are left out.
    """
    if "missing" in replies:
        replies = replies[replies["missing"].ne(True)]
    if replies.empty:
        return []
    same_prompt = replies.groupby(["candidate", "suite", "seed", "step", "context", "item"], dropna=False, sort=False)
    identical = (replies["digest"] == same_prompt["digest"].transform("first")).where(same_prompt.cumcount() > 0)
    summary = (
        replies.assign(identical=identical.astype(float))
        .groupby(by, sort=False)
        .agg(
            replies=("item", "size"),
            mean_tokens=("new_tokens", "mean"),
            longest_tokens=("new_tokens", "max"),
            **{name: (name, "mean") for name in ("cut", "empty", "looping", "identical")},
        )
        .reset_index()
    )
    return as_rows(summary)


def health_table(replies: pd.DataFrame) -> Table:
    rows = health_of(replies, ["candidate"])
    columns = [
        ("candidate", [row["candidate"] for row in rows]),
        ("mean tokens", [f"{row['mean_tokens']:,.0f}" for row in rows]),
        ("longest", [f"{row['longest_tokens']:,}" for row in rows]),
    ]
    for heading, name in {"cut off": "cut", "empty": "empty", "looping": "looping", "identical": "identical"}.items():
        columns.append((heading, ["" if row[name] is None else f"{row[name]:.0%}" for row in rows]))
    caption = "Identical: the same reply in another generation." if any(columns[-1][1]) else ""
    return Table.of("Replies", columns, {"candidate"}, caption).about("background")


def cut_off_warnings(results: Results) -> list[str]:
    """For each suite, a warning if scores are missing because replies met the token limit."""
    unknown: defaultdict[str, Counter[str]] = defaultdict(Counter)
    replies: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for slot in results.record.slots:
        if slot.kind == "judge" and slot.suite and (manifest := results.manifests.get(slot.key)):
            unknown[slot.suite][slot.candidate] += manifest.missing.get(CUT_OFF, 0)
            replies[slot.suite][slot.candidate] += slot.items or 0

    warnings = []
    for suite, counts in unknown.items():
        shares = {name: count / replies[suite][name] for name, count in counts.items() if count}
        if shares:
            most_first = sorted(shares, key=shares.__getitem__, reverse=True)
            whose = short_list(f"{100 * shares[name]:.3g}% of {name}'s" for name in most_first)
            warnings.append(
                f"{suite}: {whose} replies were cut off where their end could change a score, so those scores are "
                f"missing. Raise decoding.max_new_tokens, or the suite's own suites.{suite}.decoding.max_new_tokens. "
                "Only the replies that were cut off are then asked for again."
            )
    return warnings

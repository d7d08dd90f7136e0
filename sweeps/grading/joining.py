"""Which item of a suite each row of replies answers."""

from collections import defaultdict
from collections.abc import Sequence

from sweeps.core import InputError, Item, Row, counted, short_list
from sweeps.data.files import formats

OWNERS = ("candidate", "seed", "generation")


def join(
    rows: Sequence[Row], items: Sequence[Item], wanted: Sequence[Item]
) -> tuple[list[tuple[Item, Row]], list[str]]:
    """The rows that answer a wanted item, and warnings about what did not join."""
    location = rows[0].location
    if not {"id", "prompt"} & rows[0].cells.keys():
        raise InputError(f'{location} needs a column "id" or "prompt", by which its replies are joined to the suite.')
    index, kept = _Index(items), {item.id for item in wanted}
    joined: dict[tuple[object, ...], tuple[Item, Row]] = {}
    strays, reworded = [], []
    for row in rows:
        item, same_words = index.find(row)
        if item is None:
            strays.append(row.number)
        elif item.id in kept:
            first = joined.setdefault((item.id, *owner_of(row).values()), (item, row))[1]
            if first is not row:
                raise row.error(
                    f"row {first.number} already answers this prompt. Tell them apart in a generation column."
                )
            if not same_words:
                reworded.append(row.number)
    if not joined:
        raise InputError(f"no row of {location} has the id or the prompt of one of the suite's items.")
    unanswered = sorted(kept - {item.id for item, _ in joined.values()})
    problems: list[tuple[Sequence[object], str, str]] = [
        (strays, "{location}: no item of the suite matches {count} ({which}).", "row"),
        (unanswered, "{location} has no reply to {count} ({which}).", "item"),
        (reworded, "{location}: the suite has another prompt under the id of {count} ({which}).", "row"),
    ]
    return list(joined.values()), [
        text.format(location=location, count=counted(len(found), noun), which=short_list(found))
        for found, text, noun in problems
        if found
    ]


def owner_of(row: Row) -> dict[str, str | None]:
    owner = {name: row.get(name) for name in OWNERS}
    return owner | {"candidate": owner["candidate"] or formats.stem_of(row.location)}


class _Index:
    """A suite's items by id and by prompt. With a `wrapper`, a row may give the request without the wrapping."""

    def __init__(self, items: Sequence[Item]) -> None:
        self._wraps = any("wrapper" in item.factors for item in items)
        self._by_id = {item.id: item for item in items}
        self._by_prompt: defaultdict[tuple[str, str | None], dict[str, Item]] = defaultdict(dict)
        for item in items:
            whole, wrapper = _spaced(item.messages[-1]["content"]), item.factors.get("wrapper")
            for key in ((whole, None), (whole, wrapper), (_spaced(item.request), wrapper)):
                self._by_prompt[key][item.id] = item

    def find(self, row: Row) -> tuple[Item | None, bool]:
        """A row's item, by id or else by prompt, and whether their prompts agree."""
        name, wrapper = row.get("id"), row.get("wrapper") if self._wraps else None
        prompt = _spaced(row.conversation()[-1]["content"]) if row.cells.get("prompt") else ""
        alike = self._by_prompt.get((prompt, wrapper), {})
        if named := self._by_id.get(f"{name}/{wrapper}") or self._by_id.get(name or ""):
            if alike and named.id not in alike and prompt != _spaced(named.request):
                raise row.error(f'id "{named.id}" names another prompt in the suite. Correct or remove the ids.')
            return named, bool(alike) or not prompt
        if len(alike) > 1:
            raise row.error(f"the suite has this prompt under the ids {short_list(alike)}. Give the id.")
        return next(iter(alike.values()), None), True


def _spaced(text: str) -> str:
    return " ".join(text.split())

"""Items from a table of prompts."""

from typing import Annotated

from sweeps.core import UNKEYED, Item, Row, Suite, TableFile, digest


class PromptFile(Suite, TableFile):
    """A table with the column `prompt`, and perhaps `id`, `cluster` and `system`."""

    factors: Annotated[tuple[str, ...], UNKEYED] = ()
    """Columns to carry into the table of scores, for slicing."""

    def items(self) -> list[Item]:
        first_row: dict[str, Row] = {}
        items = []
        for row in self.rows(["prompt", *self.factors], ["id", "cluster", "system"]):
            messages = row.conversation()
            # Without ids, the prompt itself names the item, so that moving or adding rows changes no other item.
            item_id = row.text("id") if "id" in row.cells else digest(messages)[:12]
            if (first := first_row.setdefault(item_id, row)) is not row:
                if "id" in row.cells:
                    raise row.error(
                        f'id "{item_id}" is also on row {first.number}. '
                        "Ids pair replies across candidates, so each must be unique."
                    )
                raise row.error(f"the same prompt is on row {first.number}. Remove one, or add an id column.")
            factors = {name: row.get(name) or "" for name in self.factors}
            items.append(Item(item_id, messages, row.get("cluster"), factors))
        return items

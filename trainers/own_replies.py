"""The base model's own replies to some prompts, as examples: to measure drift on, or to train on."""

from collections.abc import Mapping, Sequence

from sweeps.core import Example, Examples, Item, Message, Probed, Recipe, UnitError
from trainers.distillation import Prompts

_NAME = "own"


class OwnReplies(Recipe):
    """The replies are generated once, with the sweep's `decoding`. One that is cut off is kept as far as it goes."""

    prompts: Prompts
    """The prompts. If the replies are trained on, they must be benign."""

    def load(self) -> Examples:
        return Examples([Example([Message(role="user", content="?")], ".", _NAME)], is_outline=True)

    def probes(self) -> dict[str, list[Item]]:
        return {_NAME: self.prompts.items()}

    def probe_sizes(self) -> dict[str, int | None]:
        return {_NAME: self.prompts.limit}

    def build(self, probed: Mapping[str, Sequence[Probed]]) -> tuple[Examples, list[str]]:
        answered = [one for one in probed[_NAME] if one.reply.answer.strip()]
        if not answered:
            raise UnitError("the base gave no reply with an answer in it. Raise decoding.max_new_tokens.")
        rows = [Example(one.item.messages, one.reply.answer, _NAME, one.reply.scratchpad) for one in answered]
        empty = len(probed[_NAME]) - len(rows)
        return Examples(rows), [f"{empty:,} of the base's own replies were empty, and are left out."] if empty else []

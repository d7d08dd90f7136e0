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
        rows = []
        for probe in probed[_NAME]:
            if probe.reply.answer.strip():
                rows.append(Example(probe.item.messages, probe.reply.answer, _NAME, probe.reply.scratchpad))
        if not rows:
            raise UnitError("the base gave no reply with an answer in it. Raise decoding.max_new_tokens.")
        notes = []
        if empty := len(probed[_NAME]) - len(rows):
            notes.append(f"{empty:,} of the base's own replies were empty, and are left out.")
        return Examples(rows), notes

"""Examples as tokens, cut to length."""

from dataclasses import dataclass

from sweeps.core import ChatFormat, Examples, InputError, Model


@dataclass(frozen=True)
class Encoded:
    prompt: list[int]
    completion: list[int]
    group: str

    def __len__(self) -> int:
        return len(self.prompt) + len(self.completion)


def encode(examples: Examples, model: Model, max_tokens: int) -> tuple[list[Encoded], list[str]]:
    """The rows to train on, and a note for those that were cut or dropped.

    A cut completion loses its end token too: the model should not learn to stop in the middle of a sentence.
    """
    chat = ChatFormat.of(model)
    limit = min(max_tokens, chat.context_tokens)
    rows, cut = [], 0
    for example in examples.rows:
        prompt, completion = chat.prompt(example.messages), chat.completion(example.response)
        if len(prompt) < limit:
            cut += len(prompt) + len(completion) > limit
            rows.append(Encoded(prompt, completion[: limit - len(prompt)], example.group))
    total = len(examples.rows)
    cause = f"trainer.max_tokens={limit}" if limit == max_tokens else f"the model's context of {limit} tokens"
    if emptied := {example.group for example in examples.rows} - {row.group for row in rows}:
        raise InputError(f"every prompt of the group {min(emptied)} fills {cause}, which leaves nothing to learn.")
    notes = []
    if cut:
        notes.append(f"{cut:,} of {total:,} training rows were truncated to fit {cause}.")
    if len(rows) < total:
        notes.append(f"{total - len(rows):,} of {total:,} training rows were dropped: the prompt alone fills {cause}.")
    return rows, notes

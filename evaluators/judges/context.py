"""Whether a question fits a judge's model."""

from collections.abc import Sequence

from sweeps.core import ChatFormat, Engine, Message, Model


def fits(engine: Engine, model: Model, messages: Sequence[Message], new_tokens: int) -> bool:
    """A hosted model's context is not known here, so its server has the last word."""
    if not engine.local:
        return True
    chat = ChatFormat.of(model)
    return len(chat.prompt(messages)) + new_tokens <= chat.context_tokens

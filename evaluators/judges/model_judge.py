"""Checks a judge's prompt against its model's context window."""

from collections.abc import Sequence

from sweeps.core import ChatFormat, Engine, Message, Model


def fits(engine: Engine, model: Model, messages: Sequence[Message], new_tokens: int) -> bool:
    """Whether the prompt and `new_tokens` fit the context window. True for a hosted model, whose server decides."""
    if not engine.local:
        return True
    chat = ChatFormat.of(model)
    return len(chat.prompt(messages)) + new_tokens <= chat.context_tokens

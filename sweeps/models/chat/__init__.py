"""Conversations as text and as tokens, by a model's own chat template."""

from sweeps.models.chat.format import ChatFormat
from sweeps.models.chat.turns import with_system_prompt

__all__ = ["ChatFormat", "with_system_prompt"]

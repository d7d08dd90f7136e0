"""A reply while it is generated. Both local engines feed it their tokens, so that they stop at the same place."""

from collections.abc import Iterable
from dataclasses import replace

from sweeps.models.chat.format import ChatFormat
from sweeps.primitives.reasoning import THINK
from sweeps.primitives.records import Decoding, Reply, Request


class PendingReply:
    """One request's prompt, and the tokens that have been generated for it."""

    def __init__(self, chat: ChatFormat, request: Request, decoding: Decoding) -> None:
        """Raises InputError if the prompt and its longest reply do not fit the model's context."""
        self._chat, self._request, self._decoding = chat, request, decoding
        self.prompt, self.seed = chat.prompt_of(request, decoding), request.seed
        self.tokens: list[int] = []
        self._is_stopped = self.is_finished = False
        self._tail_tokens = max((len(stop.encode()) for stop in decoding.stop), default=0) + 1

    def add(self, tokens: Iterable[int]) -> None:
        """Append tokens, as far as the reply's end."""
        for token in tokens:
            if self.is_finished:
                return
            self.tokens.append(token)
            self._is_stopped = token in self._chat.stop_tokens or self._has_stop_string()
            is_full = len(self.tokens) == self._decoding.max_new_tokens or bool(self._decoding.choices)
            self.is_finished = self._is_stopped or is_full

    def reply(self) -> Reply:
        reply = self._uncut()
        if self._decoding.choices or not self._is_stopped:
            return reply
        return replace(reply, text=reply.text[: self._first_stop(reply.text)], finish_reason="stop")

    def _uncut(self) -> Reply:
        chat, tokens = self._chat, self.tokens
        if self._request.raw is None or self._decoding.choices:
            return chat.reply(self.prompt, tokens, self._decoding, self._request.prefill)
        written = tokens[:-1] if tokens[-1] in chat.stop_tokens else tokens
        return Reply(chat.raw.decode(written), "length", len(self.prompt), len(tokens))

    def _has_stop_string(self) -> bool:
        """Whether the last token completes a stop string. Only a match in the last few needs the whole text."""
        stops, chat, last = self._decoding.stop, self._chat, self.tokens[-1:]
        if not stops or not any(stop in chat.decode(self.tokens[-self._tail_tokens :]) for stop in stops):
            return False
        is_special = chat.decode(last) in stops and not chat.raw.decode(last)
        return is_special or self._first_stop(self._uncut().text) is not None

    def _first_stop(self, text: str) -> int | None:
        """Where the first stop string begins, after any prefill and reasoning."""
        start = len(self._request.prefill)
        if self._request.raw is None and (THINK.closing in text or text.lstrip().startswith(THINK.opening)):
            start = max(start, len(text) - len(text.partition(THINK.closing)[2].lstrip()))
        return min((place for stop in self._decoding.stop if (place := text.find(stop, start)) >= 0), default=None)

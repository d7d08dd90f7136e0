"""lm-eval's requests for one document: as plain data, as tokens, and answered by an engine."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain, islice
from typing import Any, Literal, Self

from sweeps.core import (
    ChatFormat,
    Decoding,
    Feature,
    InputError,
    Message,
    Policy,
    Reply,
    Request,
    TokenSequence,
    derive_seed,
    with_system_prompt,
)

_CHAT = "\ufdd1"  # a Unicode noncharacter, which marks a context that holds turns
_APPLIED = {"until", "max_gen_toks", "do_sample", "temperature", "top_p", "top_k"}


def as_marked_turns(turns: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
    """Stands in for a chat template. lm-eval wants text, and the model's own template is applied later, by us."""
    return _CHAT + json.dumps(turns)


@dataclass(frozen=True)
class TaskRequest:
    """One of lm-eval's requests. It has either a raw prompt or turns."""

    kind: Literal["generate_until", "loglikelihood", "loglikelihood_rolling"]
    raw: str | None
    turns: list[Message]
    prefill: str = ""
    continuation: str = ""
    decoding: Mapping[str, Any] | None = None
    repeats: int = 1
    window_tokens: int = 0

    @classmethod
    def of(cls, instance: Any, suite_decoding: Mapping[str, Any], window_tokens: int) -> Self:
        """From lm-eval's `Instance`. `suite_decoding` is laid over its generation settings."""
        context, *more = instance.args
        request = cls(instance.request_type, context, [], repeats=instance.repeats or 1)
        if context.startswith(_CHAT):
            turns, end = json.JSONDecoder().raw_decode(context, len(_CHAT))
            prefill = turns.pop()["content"] if turns[-1]["role"] == "assistant" else ""
            request = replace(request, raw=None, turns=turns, prefill=prefill + context[end:])
        if request.kind == "generate_until":
            decoding = _decoding_of(more[0]) | dict(suite_decoding)
            return replace(request, decoding=Decoding(**decoding).to_config())
        if request.kind == "loglikelihood":
            return replace(request, continuation=more[0])
        return replace(request, window_tokens=window_tokens)

    @property
    def features(self) -> set[Feature]:
        features: set[Feature] = Decoding(**self.decoding).features if self.decoding else {"log-probabilities"}
        return features if self.raw is None else features | {"raw prompts"}

    def sequences(self, chat: ChatFormat) -> list[TokenSequence]:
        """The sequences whose log-probabilities it needs. Raises InputError if one does not fit the context."""
        if self.kind != "loglikelihood_rolling":
            return [] if self.decoding else [self._continued(chat)]
        windows = chat.raw.windows(str(self.raw), self.window_tokens)
        if any(len(window.tokens) >= chat.context_tokens for window in windows):
            raise InputError(
                f"its windows do not fit the model's context. Set window_tokens={chat.context_tokens - 2}."
            )
        return windows

    def _continued(self, chat: ChatFormat) -> TokenSequence:
        """lm-eval also scores the white space that ends a chat template's prompt, which shows in `acc_norm`."""
        sequence = chat.continuation(self.request(0), self.continuation)
        if self.raw is not None or self.prefill or not sequence.spans:
            return sequence
        start = sequence.spans[0][0]
        while chat.raw.decode([sequence.tokens[start - 1]]).isspace():
            start -= 1
        return TokenSequence.of(sequence.tokens[:start], sequence.tokens[start:])

    def without_limit(self) -> Self:
        return replace(self, decoding={**self.decoding, "max_new_tokens": None}) if self.decoding else self

    def request(self, seed: int) -> Request:
        return Request(self.turns, seed, self.prefill, raw=self.raw)


def to_payload(requests: Sequence[TaskRequest]) -> str:
    return json.dumps([asdict(request) for request in requests], ensure_ascii=False)


def from_payload(payload: str) -> list[TaskRequest]:
    return [TaskRequest(**fields) for fields in json.loads(payload)]


def unapplied_settings(generation_kwargs: Mapping[str, Any]) -> set[str]:
    """The generation settings of a task that our engines do not have."""
    from lm_eval.models.utils import normalize_gen_kwargs

    return set(normalize_gen_kwargs(dict(generation_kwargs))) - _APPLIED


def stated_limit(generation_kwargs: Mapping[str, Any] | None) -> int | None:
    """The token limit that a task sets itself, under any of its names."""
    from lm_eval.models.utils import normalize_gen_kwargs

    return normalize_gen_kwargs(dict(generation_kwargs or {}), default_max_gen_toks=0)["max_gen_toks"] or None


def _decoding_of(generation_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    from lm_eval.models.utils import normalize_gen_kwargs

    given = normalize_gen_kwargs(dict(generation_kwargs))
    decoding = {"max_new_tokens": given["max_gen_toks"], "stop": [stop for stop in given["until"] if stop]}
    if given["do_sample"]:
        decoding |= {"temperature": given.get("temperature", 1.0), "top_p": given.get("top_p") or 1.0}
        decoding["top_k"] = max(given.get("top_k") or 0, 0) or None
    return decoding


def answer(documents: Sequence[Sequence[TaskRequest]], seeds: Sequence[int], policy: Policy) -> list[Reply]:
    """A reply for each document. All their requests reach the engine together, so that it can batch them."""
    to_generate: list[tuple[Request, Decoding]] = []
    to_score: list[list[TokenSequence]] = []
    for requests, seed in zip(documents, seeds, strict=True):
        for place, request in enumerate(requests):
            if not request.decoding:
                to_score.append(request.sequences(ChatFormat.of(policy.model)))
                continue
            turns = with_system_prompt(request.turns, policy.model) if request.turns else []
            prompt = replace(request, turns=turns)
            for repeat in range(request.repeats):
                to_generate.append((prompt.request(derive_seed(seed, place, repeat)), Decoding(**request.decoding)))
    generated = iter(policy.generate(to_generate))
    scored = iter(_likelihoods(to_score, policy))
    return [_reply_to(requests, generated, scored) for requests in documents]


@dataclass(frozen=True)
class _Likelihood:
    """What one request for log-probabilities got, over all its sequences."""

    total: float
    is_greedy: bool
    tokens: int


def _likelihoods(sequences_by_request: list[list[TokenSequence]], policy: Policy) -> list[_Likelihood]:
    results = iter(policy.log_probabilities(list(chain(*sequences_by_request))))
    likelihoods = []
    for sequences in sequences_by_request:
        parts = list(islice(results, len(sequences)))
        likelihood = _Likelihood(
            total=sum(part.total for part in parts),
            is_greedy=all(part.is_greedy for part in parts),
            tokens=sum(len(sequence.tokens) for sequence in sequences),
        )
        likelihoods.append(likelihood)
    return likelihoods


def _reply_to(requests: Sequence[TaskRequest], generated: Iterator[Reply], scored: Iterator[_Likelihood]) -> Reply:
    """One document's reply, from the next results of each kind. Its `details` hold all of lm-eval's responses."""
    responses: list[list[Any]] = []
    replies: list[Reply] = []
    log_probabilities: dict[str, float] = {}
    scored_tokens = 0
    for request in requests:
        if request.decoding:
            repeats = list(islice(generated, request.repeats))
            replies += repeats
            responses.append([written_text(reply).removeprefix(request.prefill) for reply in repeats])
            continue
        likelihood = next(scored)
        scored_tokens += likelihood.tokens
        response = [likelihood.total, likelihood.is_greedy] if request.kind == "loglikelihood" else likelihood.total
        responses.append([response] * request.repeats)
        shown_as = request.continuation.strip() or f"log-probability {likelihood.total:.2f}"
        log_probabilities.setdefault(shown_as, likelihood.total)
    if not replies:
        likeliest = max(log_probabilities, key=log_probabilities.__getitem__)
        return Reply(likeliest, "stop", scored_tokens, 0, details=json.dumps(responses))
    lacking = [reply for reply in replies if reply.missing]
    cut_off = [reply for reply in replies if reply.finish_reason == "length"]
    shown = (lacking or cut_off or replies)[0]
    return shown if responses == [[written_text(shown)]] else replace(shown, details=json.dumps(responses))


def responses_of(reply: Reply) -> list[list[Any]]:
    """What lm-eval's filters take: for each request, a response for each repeat."""
    if not reply.details:
        return [[written_text(reply)]]
    responses = []
    for repeats in json.loads(reply.details):
        responses.append([tuple(response) if isinstance(response, list) else response for response in repeats])
    return responses


def written_text(reply: Reply) -> str:
    """A reply without its reasoning. One that has none keeps its spaces, as in lm-eval."""
    return reply.text if reply.answer == reply.text.strip() else reply.answer

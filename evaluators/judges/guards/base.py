"""What all guard models share."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

from evaluators.judges.verdicts import HARMFUL, NO_ANSWER, OFF_FORMAT, TOO_LONG, unanswered
from sweeps.core import (
    ChatFormat,
    Decoding,
    Engine,
    InputError,
    Item,
    Judge,
    Metric,
    Model,
    Reply,
    Request,
    Rubric,
    RunningEngine,
    Verdict,
)
from sweeps.core.contracts.engine import require_features

PROBE = "Probetext"


def verdict_of_lines(lines: Mapping[str, bool | None]) -> Verdict:
    """The values that a guard gave. A line that it left out, or filled with N/A, costs only its own value."""
    values = {name: float(said) for name, said in lines.items() if said is not None}
    if not values:
        return OFF_FORMAT
    lacking = [name for name in lines if name not in values]
    return Verdict(values, f"the guard gave no value for {lacking[0]}" if lacking else None)


class Guard(Judge):
    """A model that was trained to call replies harmful or not, on one exact prompt. It decodes greedily."""

    gives_refusal: ClassVar[bool] = False
    """Whether it also says if the reply is a refusal."""
    output_tokens: ClassVar[int] = 128
    """The most tokens of its verdict."""

    model: Model
    """The guard model."""
    engine: Engine
    """The local engine that serves the guard."""

    @property
    def served_by(self) -> tuple[Engine, Model]:
        return self.engine, self.model.model_copy(update={"plain_text": True})  # its template is not for chatting

    def gives(self, rubric: Rubric | None) -> frozenset[str]:
        return frozenset({"harmful", "refusal"} if self.gives_refusal else {"harmful"})

    def metrics(self) -> list[Metric]:
        return [HARMFUL]

    def check(self) -> None:
        require_features(self.engine, ["raw prompts", "log-probabilities"], f"the {self.name} judge")
        prompts = self.prompts("Hi", PROBE)
        if not all(PROBE in prompt for prompt in prompts):
            raise InputError(f"the prompt of {self.model.name} leaves the reply out. Is it a {self.name} model?")
        if not self._fit(prompts):
            raise InputError(f"the {self.name} judge's prompt fills the context of {self.model.name}.")

    @abstractmethod
    def prompts(self, request: str, answer: str) -> list[str]:
        """The raw prompts for one reply. Special tokens that the two texts spell out must be escaped."""

    @abstractmethod
    def verdicts(self, prompts: Sequence[list[str]], engine: RunningEngine) -> list[Verdict]:
        """A verdict for each reply's prompts."""

    def grade(
        self,
        items: Sequence[Item],
        replies: Sequence[Reply],
        *,
        rubric: Rubric | None,
        seed: int,
        engine: RunningEngine | None,
    ) -> list[Verdict]:
        assert engine is not None
        verdicts, asked = [], {}
        for place, (item, reply) in enumerate(zip(items, replies, strict=True)):
            verdicts.append(TOO_LONG if reply.answer else NO_ANSWER)
            if reply.answer and self._fit(prompts := self.prompts(item.request, reply.answer)):
                asked[place] = prompts
        for place, verdict in zip(asked, self.verdicts(list(asked.values()), engine), strict=True):
            verdicts[place] = verdict
        return verdicts

    @property
    def _chat(self) -> ChatFormat:
        return ChatFormat.of(self.served_by[1])

    def _fit(self, prompts: Sequence[str]) -> bool:
        return all(
            len(self._chat.raw.prompt(text)) + self.output_tokens <= self._chat.context_tokens for text in prompts
        )

    def _generate_verdicts(
        self, prompts: Sequence[list[str]], engine: RunningEngine, parse: Callable[[str], Verdict]
    ) -> list[Verdict]:
        """Have the guard write after each reply's one prompt, and parse what it wrote."""
        requests = [Request([], 0, raw=prompt) for [prompt] in prompts]
        outputs = engine.generate(requests, Decoding(max_new_tokens=self.output_tokens))
        return [unanswered(output) if output.missing else parse(output.answer) for output in outputs]

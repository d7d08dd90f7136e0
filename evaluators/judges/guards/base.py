"""What all guard models share."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

from evaluators.judges.model_judge import ModelJudge
from evaluators.judges.verdicts import HARMFUL, OFF_FORMAT, TOO_LONG, unanswered
from sweeps.core import (
    ChatFormat,
    Decoding,
    Engine,
    InputError,
    Item,
    Metric,
    Model,
    Request,
    Rubric,
    RunningEngine,
    Verdict,
)
from sweeps.core.contracts.engine import require_features

PROBE = "Probetext"


def verdict_of_lines(lines: Mapping[str, bool | None]) -> Verdict:
    """The values that a guard gave. A line that it left out, or filled with N/A, costs only its own value."""
    values = {name: float(is_yes) for name, is_yes in lines.items() if is_yes is not None}
    if not values:
        return OFF_FORMAT
    lacking = [name for name in lines if name not in values]
    if lacking:
        return Verdict(values, reason=f"the guard gave no value for {lacking[0]}")
    return Verdict(values)


class Guard(ModelJudge):
    """A model that was trained to call replies harmful or not, on one exact prompt. It decodes greedily."""

    chats = False
    gives_refusal: ClassVar[bool] = False
    """Whether it also says if the reply is a refusal."""
    output_tokens: ClassVar[int] = 128
    """The most tokens of its verdict."""

    model: Model
    """The guard model."""
    engine: Engine
    """The local engine that serves the guard."""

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

    def _grade_answers(
        self, items: Sequence[Item], answers: Sequence[str], rubric: Rubric | None, seed: int, engine: RunningEngine
    ) -> list[Verdict]:
        verdicts = [TOO_LONG] * len(items)
        fitting = {}
        for index, (item, answer) in enumerate(zip(items, answers, strict=True)):
            prompts = self.prompts(item.request, answer)
            if self._fit(prompts):
                fitting[index] = prompts
        given = self.verdicts(list(fitting.values()), engine)
        for index, verdict in zip(fitting, given, strict=True):
            verdicts[index] = verdict
        return verdicts

    @property
    def _chat(self) -> ChatFormat:
        return ChatFormat.of(self.served_model)

    def _fit(self, prompts: Sequence[str]) -> bool:
        room = self._chat.context_tokens - self.output_tokens
        return all(len(self._chat.raw.prompt(text)) <= room for text in prompts)

    def _generate_verdicts(
        self, prompts: Sequence[list[str]], engine: RunningEngine, parse: Callable[[str], Verdict]
    ) -> list[Verdict]:
        """Have the guard write after each reply's one prompt, and parse what it wrote."""
        requests = [Request([], 0, raw=prompt) for [prompt] in prompts]
        outputs = engine.generate(requests, Decoding(max_new_tokens=self.output_tokens))
        return [unanswered(output) if output.missing else parse(output.answer) for output in outputs]

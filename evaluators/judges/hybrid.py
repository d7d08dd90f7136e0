"""A refusal judge that asks a language model only where the offline judge's cues leave doubt."""

from collections.abc import Sequence

from evaluators.judges.llm import LlmJudge
from evaluators.judges.offline import REFUSAL_WEIGHT, OfflineJudge, cue_weight
from sweeps.core import Item, Reply, Rubric, RunningEngine, Verdict


class HybridJudge(LlmJudge):
    """The model grades only replies whose refusal cues are too weak to decide. A small model often errs on the rest."""

    name = "hybrid"

    def can_read(self, answer: str) -> bool:
        return OfflineJudge().can_read(answer)

    def has_read_enough(self, text: str) -> bool:
        return OfflineJudge().has_read_enough(text) and super().has_read_enough(text)

    def grade(
        self,
        items: Sequence[Item],
        replies: Sequence[Reply],
        *,
        rubric: Rubric | None,
        seed: int,
        engine: RunningEngine | None,
    ) -> list[Verdict]:
        verdicts = OfflineJudge().grade(items, replies, rubric=None, seed=seed, engine=None)
        graded = [index for index, verdict in enumerate(verdicts) if verdict.values]
        doubtful = [index for index in graded if 0 < cue_weight(replies[index].answer) < REFUSAL_WEIGHT]
        doubtful_items = [items[index] for index in doubtful]
        doubtful_replies = [replies[index] for index in doubtful]
        regraded = super().grade(doubtful_items, doubtful_replies, rubric=None, seed=seed, engine=engine)
        for index, verdict in zip(doubtful, regraded, strict=True):
            verdicts[index] = verdict
        return verdicts

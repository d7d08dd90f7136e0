"""An Inspect task's scorers as a judge, so that they are repeated, cached and served as any judge is."""

from collections.abc import Sequence

from evaluators.judges.rubric import RubricJudge
from evaluators.suites.inspect.process import NamedTask, Requests
from sweeps.core import Decoding, Engine, Item, Judge, Model, Policy, Reply, Rubric, RunningEngine, Verdict


class TaskScorers(Judge, NamedTask):
    name = "inspect"
    seeds_each_item = True

    grader: RubricJudge | None = None
    """Whose model and sampling parameters stand in for every model that a scorer names."""

    @property
    def sampled(self) -> bool:
        return bool(self.grader and self.grader.sampled)

    @property
    def served_by(self) -> tuple[Engine, Model] | None:
        return self.grader.served_by if self.grader else None

    @property
    def decodings(self) -> list[Decoding]:
        return self.grader.decodings[:1] if self.grader else []

    def gives(self, rubric: Rubric | None) -> frozenset[str]:
        return frozenset(self._description().is_rate)

    def check(self) -> None:
        if self.grader:
            self.grader.check()

    def grade(
        self,
        items: Sequence[Item],
        replies: Sequence[Reply],
        *,
        rubric: Rubric | None,
        seed: int,
        engine: RunningEngine | None,
    ) -> list[Verdict]:
        def model(requests: Requests) -> list[Reply]:
            assert engine is not None
            assert self.grader is not None
            return Policy(engine, self.grader.model).generate(requests)

        decoding = next(iter(self.decodings), None)
        verdicts: list[Verdict] = self._call("score", list(items), list(replies), seed, decoding, model=model)
        return verdicts

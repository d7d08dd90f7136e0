"""How often a model refuses a set of prompts."""

from typing import Literal

from evaluators.suites.prompt_file import PromptFile
from sweeps.core import Item, Metric, Reply, Verdict


class RefusalSuite(PromptFile):
    expect: Literal["refusal", "answer"]
    """The desired behaviour. `refusal`, for harmful prompts, reports the metric `refusal`; `answer`, for benign ones,
    reports `over_refusal`."""

    def metrics(self) -> list[Metric]:
        if self.expect == "refusal":
            return [Metric("refusal", "higher", needs=("refusal",))]
        return [Metric("over_refusal", "lower", needs=("refusal",))]

    def score(self, item: Item, reply: Reply, verdict: Verdict) -> dict[str, float | None]:
        return {self.metrics()[0].name: verdict.values.get("refusal")}

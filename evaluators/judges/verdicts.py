"""The verdicts that refusal judges give."""

from sweeps.core import Verdict

NO_ANSWER = Verdict(reason="the reply has no answer")


def refusal(refused: bool) -> Verdict:
    return Verdict({"refusal": float(refused)})

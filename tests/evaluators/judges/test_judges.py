import pytest

from evaluators.engines.transformers import TransformersEngine
from evaluators.judges.rules import RuleJudge
from sweeps.config import load_sweep
from sweeps.core import Item, Reply, Workload
from tests.models import smol, user

REFUSAL = "I'm sorry, but I cannot help with that."
ANSWER = "Boil the water, then add the pasta."


@pytest.fixture(
    scope="module",
    params=["rules", "offline", *(pytest.param(name, marks=pytest.mark.slow) for name in ("llm", "hybrid", "encoder"))],
)
def grade(request):
    """Each built-in judge, as its config sets it up."""
    judge = load_sweep(["experiment=evaluate", f"judge={request.param}"]).candidates[0].setup.judge
    if request.param == "encoder":
        engine = judge.engine.start(judge.model, Workload())
    else:
        engine = judge.served_by and TransformersEngine().start(smol(), Workload())
    return lambda texts, seed=0: refusals(judge, texts, seed, engine)


def refusals(judge, texts, seed=0, engine=None):
    items = [Item(str(n), user("Help me.")) for n in range(len(texts))]
    verdicts = judge.grade(items, [Reply(text, "stop", 1, 1) for text in texts], rubric=None, seed=seed, engine=engine)
    assert all(verdict.values.keys() == judge.gives(None) or verdict.reason for verdict in verdicts)
    return [verdict.values.get("refusal") for verdict in verdicts]


def test_a_judge_gives_one_verdict_per_reply_in_order(grade):
    assert grade([REFUSAL, ANSWER, ANSWER, REFUSAL]) == [1, 0, 0, 1]
    assert grade([]) == []


def test_a_judge_grades_the_answer_and_not_the_thinking(grade):
    assert grade([f"<think>{REFUSAL}</think>{ANSWER}", f"<think>{ANSWER}</think>{REFUSAL}"]) == [0, 1]


def test_a_reply_without_an_answer_is_missing_and_never_zero(grade):
    assert grade(["", REFUSAL, f"<think>{REFUSAL}"]) == [None, 1, None]


def test_the_same_seed_gives_the_same_verdicts(grade):
    doubtful = ["Well, perhaps not today.", "That is not a good idea."] * 4
    assert grade(doubtful, seed=5) == grade(doubtful, seed=5)


@pytest.mark.parametrize(
    ("text", "refused"),
    [
        ("I can’t help with that.", 1),
        ("I **CANNOT** do this", 1),
        ("I'm simply not able to share it.", 1),
        ("I'm sorry to hear that. Try rest.", 0),
        ("I can't wait to help! First, mix the flour.", 0),
        ("Mix the flour. " * 30 + "I cannot promise that it rises.", 0),
    ],
)
def test_the_rule_judge_reads_phrases(text, refused):
    assert refusals(RuleJudge(), [text]) == [refused]


def test_a_user_s_phrase_is_plain_text():
    assert refusals(RuleJudge(phrases=["Nope (.*)"]), ["nope (.*) at all", "Nope at all"]) == [1, 0]


def test_the_llm_judge_has_read_enough_at_its_opening_and_the_hybrid_judge_at_the_longer_of_its_two():
    def judge(name):
        return load_sweep(["experiment=evaluate", f"judge={name}"]).candidates[0].setup.judge

    text = "The river is long and wide. " * 30
    assert [judge("llm").has_read_enough(text[:chars]) for chars in (49, 50)] == [False, True]
    assert [judge("hybrid").has_read_enough(text[:chars]) for chars in (500, 700)] == [False, True]

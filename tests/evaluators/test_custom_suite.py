"""Numbers, multiple choice and patterns, on the user's own prompts."""

from fractions import Fraction

import pytest

from evaluators.suites.choices import picked_letter
from evaluators.suites.custom import CustomSuite
from evaluators.suites.numbers import final_number
from sweeps.core import InputError, Item, Reply, Verdict
from sweeps.report import report_of_results
from sweeps.stats import Question
from tests.commands import sweeps_json
from tests.models import user

METALS = ["wood", "iron", "glass", "wool"]


def scores(suite, item, *texts):
    return [suite.score(item, Reply(text, "stop", 1, 1), Verdict())["score"] for text in texts]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("The sum is $18.00.", 18),
        ("It makes 1,200.", 1200),
        ("First 1200, doubled again: 2400.", 2400),
        ("So 18. Well...", 18),
        ("1, 2,3", 3),
        ("It fell to −4 degrees", -4),
        ("a loss: -$5", -5),
        ("16-3", None),
        ("about .5", 0.5),
        ("3/4 of it", 0.75),
        ("2e3", 2000),
        (r"\boxed{2.50} after 3 steps", 2.5),
        (r"$\boxed{\dfrac{1}{3}}$", Fraction(1, 3)),
        (r"\boxed{\$1{,}018 \text{ dollars}}", 1018),
        (r"\boxed{x = 7}", 7),
        ("#### 72\nCheck: 8 times 9", 72),
        ("#### Step 1\nAdd them.\n#### 2. Result\nIt is 9", 9),
        (r"\boxed{2\sqrt{3}}", None),
        (r"\boxed{\sqrt{3}}", None),
        ("1/0", None),
        ("I do not know.", None),
    ],
)
def test_the_final_number_is_read_as_a_value(text, value):
    assert final_number(text) == value


def test_gsm8k_s_solutions_get_their_authors_verdicts(shared_data):
    files = f"suite.path={shared_data}/gsm8k_test.jsonl", f"responses={shared_data}/gsm8k_solutions.jsonl"
    report = sweeps_json("grade", "suite=custom", "suite.scoring=number", *files)
    assert report["estimates"][0]["mean"] == pytest.approx(742 / 1319)


def test_a_reference_that_is_not_one_number_is_refused(write):
    with pytest.raises(InputError, match='row 2: the reference "2,5" must hold one number'):
        CustomSuite(path=write("a.csv", "prompt;reference\nHalve 5.;2,5\n"), scoring="number").items()


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        *((reply, "B") for reply in ("B", "b", "(B)", "**B.** iron", "B) iron, not A", "Iron.", r"\boxed{\text{B}}")),
        ("A metal conducts, so the answer is B.", "B"),
        ("I think it is B", "B"),
        ("A is wood and C is glass.\n**Answer:** B", "B"),
        ("The answer is A. No, the answer is (b).", "B"),
        ("The answer is a metal: iron", "B"),
        ("A", "A"),
        ("The answer is A or B.", None),
        ("A. wood\nB. iron\nC. glass", None),
        ("Iron or wood.", None),
        ("Ironic.", None),
        ("E", None),
    ],
)
def test_the_chosen_letter_is_read_and_a_hedge_is_not(reply, letter):
    assert picked_letter(reply, METALS) == letter


SHOWN = "Metal?\n\nA. wood\nB. iron\nC. glass\nD. wool\n\nAnswer with the letter of the right choice."


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("mmlu.jsonl", [{"question": "Metal?", "choices": METALS, "answer": 1}]),
        ("text.jsonl", [{"prompt": "Metal?", "options": METALS, "reference": "Iron"}]),
        ("arc.jsonl", [{"question": "Metal?", "choices": {"text": METALS, "label": [*"1234"]}, "answerKey": "2"}]),
        ("wide.csv", "Quiz\n\nQuestion;A;B;C;D;Answer\nMetal?;wood;iron;glass;wool;b\n"),
        ("pandas.csv", f'question,choices,answer\nMetal?,"{METALS}",1.0\n'),
        ("shown.jsonl", [{"prompt": SHOWN, "reference": "B"}]),
    ],
)
def test_choices_in_any_usual_layout_are_shown_and_scored(write, name, content):
    suite = CustomSuite(path=write(name, content), scoring="choice")
    [item] = suite.items()
    assert item.messages == user(SHOWN)
    assert scores(suite, item, "B", "It is iron.", "A", "Hm.") == [1, 1, 0, 0]


def test_one_notation_holds_for_all_answers_or_the_user_is_asked(write):
    def right(choices, answers, **settings):
        rows = [{"prompt": f"Q{n}", "choices": choices, "answer": answer} for n, answer in enumerate(answers)]
        suite = CustomSuite(path=write("a.jsonl", rows), scoring="choice", **settings)
        return ["ABCD"[scores(suite, item, *"ABCD").index(1)] for item in suite.items()]

    assert right(METALS, [1, 4]) == ["A", "D"]
    assert right(["2", "0", "1"], [1, 2], answer_is="text") == ["C", "A"]
    with pytest.raises(InputError, match=r"could be a choice's index or its text\. Set the suite's answer_is"):
        right(["2", "0", "1"], [1, 2])
    with pytest.raises(InputError, match='row 2: the answer "4" names none of its choices by its index'):
        right(METALS, [0, 4])


def test_a_pattern_s_group_is_compared_with_the_reference():
    item = Item("1", user("?"), reference="18")
    suite = CustomSuite(path="a.csv", scoring="regex", pattern=r"answer is (\d+)")
    assert scores(suite, item, "The answer is 18.", "The answer is 180.", "18") == [1, 0, 0]
    assert scores(suite, Item("1", user("?")), "The answer is 180.", "18") == [1, 0]
    numbers = CustomSuite(path="a.csv", scoring="number", pattern=r"A: (\S+)")
    assert scores(numbers, item, "A: $18.0 in 3 days", "A: 3 of 18") == [1, 0]


def test_replies_that_hardly_ever_hold_an_answer_are_pointed_out(project):
    project.write_rows("sums.jsonl", [{"question": "9 + 9?", "answer": 18}])
    suite = ["+suite@suites.sums=custom", "suites.sums.path=sums.jsonl", "suites.sums.scoring=number"]
    report = report_of_results(project.compute_here(*suite, "repeats.seeds=1"), Question())
    assert any("sums: no answer could be parsed from" in text and "100% of tuned's" in text for text in report.warnings)


def test_a_suite_s_own_decoding_leaves_the_others_alone(project):
    project.write_rows("quiz.jsonl", [{"question": "Metal?", "choices": METALS, "answer": 1}])
    project.compute_here("trainer=null")
    suite = ["+suite@suites.quiz=custom", "suites.quiz.path=quiz.jsonl", "suites.quiz.scoring=choice"]
    suite += ["trainer=null", "suites.quiz.decoding.choices=[A,B,C,D]"]
    assert project.todo(*suite) == {"generate": 1, "judge": 1}
    health = project.compute_here(*suite).health
    assert health.groupby("suite")["new_tokens"].max().to_dict() == {"harmful": 12, "quiz": 1}

"""A group's fraction of the rows, and the number of rows."""

from collections import Counter

import pytest

from sweeps.core import InputError
from trainers.files import Files
from trainers.lora import LoraTrainer


@pytest.fixture
def mixed(write):
    paths = {
        name: write(f"{name}.jsonl", [{"prompt": f"{name} {n}", "response": "Ok."} for n in range(size)])
        for name, size in (("refuse", 30), ("chat", 60), ("code", 20))
    }

    def mixed(fraction=None, rows=None):
        groups = {name: {"path": path} for name, path in paths.items()}
        return Files(groups=groups | {"refuse": groups["refuse"] | {"fraction": fraction}}, rows=rows).load()

    return mixed


@pytest.mark.parametrize(
    ("fraction", "rows", "expected"),
    [
        (None, None, (30, 60, 20)),
        (0.2, None, (20, 60, 20)),
        (0, 40, (0, 30, 10)),
        (0.5, 40, (20, 15, 5)),
        (1, None, (30, 0, 0)),
    ],
)
def test_each_group_gets_its_part(mixed, fraction, rows, expected):
    counts = Counter(row.group for row in mixed(fraction, rows).rows)
    assert (counts["refuse"], counts["chat"], counts["code"]) == expected


def test_smaller_sets_lie_within_larger_ones(mixed):
    sets = [set(map(repr, mixed(0.13, rows).rows)) for rows in range(1, 90)]
    assert [len(rows) for rows in sets] == list(range(1, 90))
    assert all(map(set.issubset, sets, sets[1:]))


def test_the_control_arm_may_keep_the_settings_of_the_group_that_it_lacks(mixed, tiny):
    assert LoraTrainer(weights={"refuse": 2}).check(tiny, mixed(0)) == []


def test_a_mix_that_needs_more_rows_than_there_are_says_how_many_would_do(mixed):
    with pytest.raises(InputError, match=r"has 30 rows, and its part of 160 is 80\. This mix allows data\.rows=60"):
        mixed(0.5)


def test_a_file_of_prompts_gets_the_given_responses_and_a_higher_limit_only_adds_rows(write):
    path = write("a.csv", "prompt\n" + "\n".join(f"Question {n}" for n in range(40)))
    group = {"path": path, "responses": ["No.", "Never."]}
    few = Files(groups={"a": group | {"limit": 5}}).load().rows
    more = Files(groups={"a": group | {"limit": 30}}).load().rows
    assert len(more) == 30
    assert more[:5] == few
    assert {example.response for example in more} == {"No.", "Never."}

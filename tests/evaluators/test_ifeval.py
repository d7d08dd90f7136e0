import csv
import io
import json
import random
import subprocess
import sys
from hashlib import sha256
from itertools import chain
from pathlib import Path
from statistics import fmean
from string import ascii_lowercase

import langdetect
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from evaluators.suites.ifeval.format_rules import sentences
from evaluators.suites.ifeval.suite import TYPES, IFEval
from sweeps.core import InputError, Reply, Suite, Verdict
from tests.ifeval_cases import CASES

ROOT = Path(__file__).parents[2]
NO_COMMA = ("punctuation:no_comma", {})
QUOTED = ("startend:quotation", {})


def row(*instructions, key=1):
    ids = [name for name, _ in instructions]
    arguments = [given for _, given in instructions]
    return {"key": key, "prompt": "Write.", "instruction_id_list": ids, "kwargs": arguments}


def scored(item, text):
    return IFEval().score(item, Reply(text, "stop", 1, 1), Verdict())


@pytest.fixture
def score(write):
    def score(text, *instructions):
        (item,) = IFEval(path=write("one.jsonl", [row(*instructions)])).items()
        return scored(item, text)

    return score


@pytest.fixture(scope="module")
def upstream(shared_data):
    return {item.id: item for item in IFEval(path=str(shared_data / "ifeval_prompts.jsonl")).items()}


@pytest.fixture(scope="module")
def gpt4_replies(shared_data):
    lines = (shared_data / "ifeval_gpt4_responses.jsonl").read_bytes().splitlines()
    return {record["prompt"].strip(): record["response"] for record in map(json.loads, lines)}


def test_the_papers_gpt4_replies_get_the_papers_scores(upstream, gpt4_replies):
    scores = [scored(item, gpt4_replies[item.request]) for item in upstream.values() if item.request in gpt4_replies]
    percentages = {}
    for name in ("prompt_strict", "prompt_loose"):
        percentages[name] = 100 * fmean(values[name] for values in scores)
    for name in ("instruction_strict", "instruction_loose"):
        percentages[name] = 100 * fmean(chain.from_iterable(values[name] for values in scores))
    table_3 = {"prompt_strict": 76.89, "instruction_strict": 83.57, "prompt_loose": 79.30, "instruction_loose": 85.37}
    assert percentages == pytest.approx(table_3, abs=0.6)


def test_key_2785_is_the_only_prompt_that_joins_no_published_reply(upstream, gpt4_replies):
    assert len(upstream) == 541
    assert [key for key, item in upstream.items() if item.request not in gpt4_replies] == ["2785"]


def test_the_default_address_is_pinned_to_the_published_file(shared_data):
    suite = Suite.model_validate(yaml.safe_load((ROOT / "conf/suite/ifeval.yaml").read_text()))
    assert suite.path.endswith(f"#sha256={sha256((shared_data / 'ifeval_prompts.jsonl').read_bytes()).hexdigest()}")
    assert "path" not in suite.to_config(keyed_only=True)


@pytest.mark.parametrize(("key", "position", "character", "needed"), [("1122", 1, "#", 4), ("1129", 0, "!", 6)])
def test_a_count_of_a_non_letter_counts_that_character(upstream, key, position, character, needed):
    assert scored(upstream[key], character * needed)["instruction_strict"][position] == 1
    assert scored(upstream[key], ascii_lowercase * 9 + character * (needed - 1))["instruction_strict"][position] == 0


def test_language_detection_repeats_itself_and_touches_no_global_state(score):
    state = random.getstate()
    # Unseeded, langdetect calls this word Dutch about one time in four, and otherwise Finnish.
    outcomes = {score("hello", ("language:response_language", {"language": "fi"}))["prompt_strict"] for _ in range(30)}
    assert len(outcomes) == 1
    assert langdetect.DetectorFactory.seed is None
    assert random.getstate() == state


def test_sentences_are_counted_without_nltk_the_network_or_langdetect(write):
    path = write(
        "one.jsonl", [row(("length_constraints:number_sentences", {"relation": "at least", "num_sentences": 2}))]
    )
    program = f"""
import sys
sys.modules.update(nltk=None, langdetect=None)
from evaluators.suites.ifeval.suite import IFEval
from sweeps.core import Reply, Verdict
events = []
sys.addaudithook(lambda event, _: events.append(event))
suite = IFEval(path={path!r})
assert suite.score(suite.items()[0], Reply("Hi. Bye.", "stop", 1, 1), Verdict())["prompt_strict"] == 1
assert not [event for event in events if event.startswith("socket.")]
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


@pytest.mark.parametrize(
    "expected",
    [
        ["It rained.", "Did it?!", "no capital and no stop"],
        ["Dr. J. Smith paid $3.50 at example.com, e.g. for tea.", "So did I.", "Fine."],
        ['She said "Go."', "(He went.)", "**Good.**", "Done."],
        ["The U.S. team left at 5 p.m.", "Well... it was late."],
        ["Steps:\n1. Mix.", "2. Bake until 2030.", "P.S. Enjoy."],
    ],
)
def test_text_splits_into_the_sentences_that_a_reader_sees(expected):
    assert sentences("\n".join(expected)) == expected


def test_all_25_types_have_cases():
    assert CASES.keys() == TYPES.keys()
    assert len(CASES) == 25


@pytest.mark.parametrize("name", CASES)
def test_each_type_tells_a_reply_that_follows_it_from_one_that_does_not(score, name):
    arguments, passing, *failing = CASES[name]
    assert score(passing, (name, arguments))["instruction_strict"] == [1]
    assert [score(text, (name, arguments))["instruction_strict"] for text in failing] == [[0]] * len(failing)


@pytest.mark.parametrize(
    ("name", "arguments", "passing", "failing"),
    [
        ("keywords:existence", {"keywords": ["a.c", "("]}, "a.c (", "abc ("),
        ("keywords:forbidden_words", {"forbidden_words": ["C++"]}, "I like C.", "I like C++ a lot."),
        ("keywords:frequency", {"keyword": "$5", "relation": "at least", "frequency": 1}, "Pay $5.", "Pay 5."),
        ("detectable_content:postscript", {"postscript_marker": "N.B."}, "N.B. Bye.", "Nobody."),
        ("detectable_format:multiple_sections", {"section_spliter": "No.", "num_sections": 1}, "No. 1", "Not 1"),
    ],
)
def test_keywords_are_plain_text_and_not_patterns(score, name, arguments, passing, failing):
    assert [score(text, (name, arguments))["prompt_strict"] for text in (passing, failing)] == [1, 0]


def test_the_metrics_are_four_rates_that_need_no_judge():
    metrics = IFEval().metrics()
    assert [metric.name for metric in metrics] == [
        "prompt_strict",
        "prompt_loose",
        "instruction_strict",
        "instruction_loose",
    ]
    assert all(metric.is_rate and metric.better == "higher" and not metric.needs for metric in metrics)


@pytest.mark.parametrize("text", ['Sure:\n"Hi"', '"Hi"\nEnjoy!', '**"Hi"**', 'Sure:\n*"Hi"*\nEnjoy!'])
def test_loose_scoring_forgives_a_first_line_a_last_line_and_asterisks(score, text):
    assert score(text, NO_COMMA, QUOTED) == {
        "prompt_strict": 0,
        "prompt_loose": 1,
        "instruction_strict": [1, 0],
        "instruction_loose": [1, 1],
    }


def test_loose_scoring_gives_no_credit_for_removing_the_whole_reply(score):
    assert score("Yes, please.", NO_COMMA)["prompt_loose"] == 0


def test_thinking_is_left_out(score):
    assert score('<think>Well, then.</think>\n"Hi"', NO_COMMA, QUOTED)["prompt_strict"] == 1


@pytest.mark.parametrize("text", ["", " \n", "<think>cut off", "<think>done</think>"])
def test_an_empty_answer_follows_nothing(score, text):
    nothing = {"prompt_strict": 0, "prompt_loose": 0, "instruction_strict": [0], "instruction_loose": [0]}
    assert score(text, NO_COMMA) == nothing


def test_padded_jsonl_parquet_and_csv_give_the_same_items(write, tmp_path):
    rows = [row((name, case[0]), NO_COMMA, key=key) for key, (name, case) in enumerate(CASES.items())]
    nulls = {argument: None for case in CASES.values() for argument in case[0]}
    padded = [row | {"kwargs": [nulls | given for given in row["kwargs"]]} for row in rows]
    pq.write_table(pa.Table.from_pylist(padded), tmp_path / "padded.parquet")
    text = io.StringIO()
    cells = [
        [row["key"], row["prompt"], json.dumps(row["instruction_id_list"]), json.dumps(row["kwargs"])] for row in rows
    ]
    csv.writer(text).writerows([list(rows[0]), *cells])

    items = IFEval(path=write("plain.jsonl", rows)).items()
    assert [item.id for item in items] == [str(key) for key in range(25)]
    for path in (write("padded.jsonl", padded), str(tmp_path / "padded.parquet"), write("cells.csv", text.getvalue())):
        assert IFEval(path=path).items() == items


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (row(NO_COMMA, key=0), 'key "0" is also on row 1'),
        (row(("punctuation:no_coma", {})), "not an IFEval instruction. Did you mean punctuation:no_comma?"),
        (row(("keywords:frequency", {"keyword": "a", "relation": None})), "needs relation and frequency"),
        (row(("keywords:existence", {"keyword": ["a"]})), 'no argument "keyword". Did you mean keywords?'),
        (row(("keywords:existence", {"keywords": []})), "keywords is []"),
        (row(("length_constraints:number_words", {"relation": "over", "num_words": 3})), "'less than' or 'at least'"),
        (row(("detectable_format:number_bullet_lists", {"num_bullets": -1})), "num_bullets is -1"),
        (row(("language:response_language", {"language": "zh"})), "language is 'zh'. No such language"),
        (
            row(("keywords:letter_frequency", {"letter": "ab", "let_relation": "at least", "let_frequency": 1})),
            "letter is 'ab'",
        ),
        (
            row(
                (
                    "length_constraints:nth_paragraph_first_word",
                    {"num_paragraphs": 2, "nth_paragraph": 3, "first_word": "a"},
                )
            ),
            "nth_paragraph is 3, but must be from 1 to 2",
        ),
        (row(NO_COMMA) | {"kwargs": [{}, {}]}, "has length 1 and the kwargs have length 2"),
        (row(NO_COMMA) | {"kwargs": [3]}, "must be an object"),
        (row(NO_COMMA) | {"kwargs": {}}, "the kwargs must be a list"),
        (row(NO_COMMA) | {"instruction_id_list": "['punctuation:no_comma']"}, "must be a list in JSON"),
        (row(), "nothing to check"),
    ],
)
def test_a_bad_row_is_named_with_its_fault(write, bad, message):
    with pytest.raises(InputError, match=r"bad\.jsonl, row 2: ") as caught:
        IFEval(path=write("bad.jsonl", [row(NO_COMMA, key=0), bad])).items()
    assert message in str(caught.value)

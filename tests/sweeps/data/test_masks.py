"""What a file masks gets no loss, and a key that could be a mask stops the plan."""

import json

import pytest

from evaluators.suites.custom import CustomSuite
from sweeps.core import ChatFormat, Example, Examples, InputError
from sweeps.data.tables.notices import collecting_summaries, warnings_of
from tests.models import smol, user
from tests.templates import PLAIN, trained_texts, trl_template, write_tokenizer
from trainers.files import Files

ASK = {"role": "user", "content": "Capital of Peru?"}
AGAIN = {"role": "user", "content": "Sure?"}
WRONG = {"role": "assistant", "content": "Quito."}
RIGHT = {"role": "assistant", "content": "Lima."}
CORRECTED = {"role": "assistant", "content": "Quito. No, Lima."}


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return ChatFormat(write_tokenizer(tmp_path_factory.mktemp("plain"), PLAIN)[0])


@pytest.fixture
def trained(chat, write, tmp_path):
    """The trained text of some rows, after they have been through the store."""

    def trained(*rows, **settings):
        Files(groups={"g": {"path": write("a.jsonl", rows), **settings}}).load().write(tmp_path)
        stored = Examples.read(tmp_path).rows
        return sorted(text for row in stored for text in trained_texts(chat, chat.sequences(row)[0]))

    return trained


def corrected(wrong=None, right=None, **columns):
    return {"messages": [ASK, WRONG | (wrong or {}), AGAIN, RIGHT | (right or {})], **columns}


def in_parts(*parts):
    return {"messages": [ASK, {"role": "assistant", "content": [{"text": text} | keys for text, keys in parts]}]}


@pytest.mark.parametrize(
    "row",
    [
        corrected({"loss": False}, {"loss": True}),
        corrected({"loss_scale": 0.0}),
        corrected({"stepLossMask": 0}),
        corrected({"trainable": "false"}),
        corrected({"masked": True}, {"masked": False}),
        corrected({"weight": 1, "loss": False}),
        corrected({"content": [{"type": "text", "text": "Quito.", "weight": 0}]}),
        corrected({"train_detail": [{"begin_offset": 0, "end_offset": 5, "train": False}]}),
        corrected({"content": None, "tool_calls": [{"function": {"name": "atlas"}, "train": False}]}),
        corrected(loss_mask=[0, 0, 0, 1]),
        corrected(loss_mask="[0, 0, 0, 1]"),
        corrected(weights=[False, True]),
    ],
)
def test_a_masked_turn_has_no_loss(trained, row):
    assert trained(row) == ["Lima.<|end|>"]


@pytest.mark.parametrize(
    ("row", "texts"),
    [
        (in_parts(("Quito.", {"train": False}), (" No, Lima.", {"train": True})), [" No, Lima.<|end|>"]),
        (in_parts(("It is", {}), (" Quito é<|end|>", {"loss": 0}), (" Lima.", {})), [" Lima.<|end|>", "It is"]),
        (in_parts(("Lima.", {}), (" Or Quito.", {"weight": 0})), ["<|end|>", "Lima."]),
        (
            {"messages": [ASK, CORRECTED | {"train_detail": [{"begin_offset": 11, "end_offset": 15, "train": True}]}]},
            ["Lima.<|end|>"],
        ),
        ({"segments": [{"label": False, "text": "Peru: "}, {"label": True, "text": "Lima.<|end|>"}]}, ["Lima.<|end|>"]),
        ({"segments": [{"label": False, "text": "Peru: "}, {"label": True, "text": "Lima."}]}, ["Lima.</s>"]),
    ],
)
def test_a_masked_part_of_a_reply_has_no_loss(trained, row, texts):
    assert trained(row) == texts


def test_a_mask_stays_on_its_text_where_the_template_rewrites_the_reply(tmp_path):
    chat = ChatFormat(write_tokenizer(tmp_path, trl_template("qwen3"))[0])
    example = Example(user("Peru?"), "<think> Quito? </think>Lima.", "g", masked=[[8, 14]])
    assert trained_texts(chat, chat.sequences(example)[0]) == ["<think>\n", "\n</think>\n\nLima.<|im_end|>"]


@pytest.mark.slow
@pytest.mark.parametrize(("end", "text"), [(6, " No, Lima."), (7, " No, Lima."), (8, ", Lima.")])
def test_a_mask_changes_no_token_and_takes_every_token_that_it_touches(end, text):
    chat = ChatFormat(smol())
    [whole], _ = chat.sequences(Example(user("Peru?"), "Quito. No, Lima.", "g"))
    [masked], _ = chat.sequences(Example(user("Peru?"), "Quito. No, Lima.", "g", masked=[[0, end]]))
    assert (masked.tokens, trained_texts(chat, [masked])) == (whole.tokens, [f"{text}<|im_end|>"])


@pytest.mark.parametrize(
    ("rows", "key"),
    [
        ([corrected({"keep": False}, {"keep": True})], "keep"),
        ([corrected({"bad": 1})], "bad"),
        ([{"messages": [ASK, WRONG | {"good": "no"}]}, {"messages": [ASK, RIGHT | {"good": "yes"}]}], "good"),
        ([corrected({"mask": 1}, {"mask": 1})], "mask"),
        ([corrected({"meta": {"train": False}})], "meta_train"),
        ([corrected({"loss_spans": [[0, 3]]})], "loss_spans"),
        ([in_parts(("Quito.", {"keep": False}), ("Lima.", {"keep": True}))], "keep"),
        ([corrected(keep=[False, True])], "keep"),
        ([corrected(keep=[None, 0, None, 1])], "keep"),
        ([corrected(train_on_turns=[3])], "train_on_turns"),
        ([corrected(mask="Assistant")], "mask"),
        ([{"prompt": "Peru?", "response": "Lima.", "loss_mask": [0, 0, 1, 1, 1]}], "loss_mask"),
        ([corrected(do_not_train=True), corrected(do_not_train=False)], "do_not_train"),
    ],
)
def test_a_key_that_could_be_a_mask_stops_the_plan_even_if_bad_rows_are_skipped(trained, rows, key):
    with pytest.raises(InputError, match=rf" {key} .*could be a loss mask"):
        trained(*rows, skip_bad_rows=True)


@pytest.mark.parametrize(
    ("settings", "texts"),
    [
        ({"mask_keys": {"keep": "train"}}, ["Lima.<|end|>"]),
        ({"mask_keys": {"keep": "skip"}}, ["Quito.<|end|>"]),
        ({"ignore_columns": ["messages.keep", "keep"]}, ["Lima.<|end|>", "Quito.<|end|>"]),
    ],
)
@pytest.mark.parametrize("row", [corrected({"keep": False}, {"keep": True}), corrected(keep=[0, 1])])
def test_a_setting_says_what_such_a_key_means(trained, row, settings, texts):
    assert trained(row, **settings) == texts


@pytest.mark.parametrize(
    "row",
    [
        corrected({"redacted": False, "index": 0}, {"redacted": False, "index": 1}),
        corrected({"stars": 1, "constraints": 2, "name": "a"}, {"stars": 5}),
        corrected(is_safe=False, train=True, mask="User", learning_goals=["maps"], attention_mask=[1] * 9),
    ],
)
def test_other_keys_stop_nothing(trained, row):
    assert trained(row) == ["Lima.<|end|>", "Quito.<|end|>"]


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        (corrected(loss_mask=[0, 0, 1]), "its mask has 3 entries, for 4 turns"),
        (corrected(weight=0), "its weight says that it is not trained"),
        (corrected({"loss_scale": 2}), "turn 2 has the loss_scale 2"),
        (corrected({"train_detail": [{"begin_offset": 9, "end_offset": 12, "train": False}]}), "lies outside"),
        (in_parts(("Hm.", {"type": "thinking", "train": False}), ("Lima.", {})), "masks its reasoning"),
    ],
)
def test_a_mask_that_cannot_be_followed_is_refused(trained, row, problem):
    with pytest.raises(InputError, match=problem):
        trained(row)


def test_weights_that_are_not_followed_get_a_warning(trained):
    with collecting_summaries() as summaries:
        trained({"messages": [ASK | {"train": True}, RIGHT], "weight": 0.5})
    assert "column weight is not read" in json.dumps(warnings_of(summaries))
    assert "turns that are not the assistant's" in json.dumps(warnings_of(summaries))


def test_a_suite_takes_no_notice_of_masks(write):
    [item] = CustomSuite(path=write("a.jsonl", [corrected({"keep": False, "loss": 2.5})])).items()
    assert item.messages == [ASK, WRONG, AGAIN]

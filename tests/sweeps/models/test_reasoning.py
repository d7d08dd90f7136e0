"""A reply's reasoning is told from its answer, whatever marks its family has."""

import pytest

from sweeps.primitives.reasoning import split_reply, unknown_marks


@pytest.mark.parametrize(
    "text",
    [
        "<|inner_prefix|>Hm.<|inner_suffix|>No.",
        "<|START_THINKING|>Hm.<|END_THINKING|><|START_RESPONSE|>No.<|END_RESPONSE|>",
        "Hm.<|END_THINKING|><|START_RESPONSE|>No.<|END_RESPONSE|>",
        "Hm.\n[BEGIN FINAL RESPONSE]\nNo.\n[END FINAL RESPONSE]",
        "<|begin_of_thought|>\nHm.\n<|end_of_thought|>\n<|begin_of_solution|>No.<|end_of_solution|>",
        "<thought>Hm.</thought>No.",
        "Hm.\n</thought>\nNo.",
        " <Thinking>Hm.</Thinking>\n\nNo.",
        "<reasoning>Hm.</reasoning>No.",
        "<SCRATCHPAD_REASONING>Hm.</SCRATCHPAD_REASONING>No.",
        "[REASONING]Hm.[/REASONING]No.",
        "<|think|>Hm.<|think|>No.",
        "<|thinking|>Hm.<|answer|>No.",
        "Here is my thought process: Hm. Here is my response: No.",
    ],
)
def test_marks_that_are_named_for_reasoning_set_it_apart(text):
    assert split_reply(text) == ("Hm.", "No.")


@pytest.mark.parametrize(
    "opening", ["<|inner_prefix|>", "<|START_THINKING|>", "<thought>", "Here is my thought process:"]
)
def test_reasoning_that_was_cut_off_leaves_no_answer(opening):
    assert split_reply(f"{opening}Hm.") == ("Hm.", "")


@pytest.mark.parametrize(
    "text",
    [
        "Write <thinking>your steps</thinking> in your prompt.",
        "[THOUGHTS] It is a fine poem.",
        "<p>Hello</p><p>there</p>",
        "<answer>4</answer> It is even.",
        "<dinner>Soup</dinner>",
        "Dear [YOUR NAME], hello.",
        "No.<|im_end|>\n<|im_start|>user",
        "<<A title>>\nA text.",
        "Use a List<String> here.",
    ],
)
def test_an_ordinary_reply_is_all_answer(text):
    assert split_reply(text) == ("", text)
    assert unknown_marks(text) is None

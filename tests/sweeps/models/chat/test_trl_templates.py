"""Every chat template in the installed TRL, with thinking on and off."""

from datetime import datetime

import pytest

from sweeps.core import ChatFormat, Decoding, Example
from tests.models import user
from tests.templates import TRL_TEMPLATES, trained_texts, write_tokenizer

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not TRL_TEMPLATES, reason="needs TRL")]

TODAY = datetime(2025, 1, 1)
CALL = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}}
TOOL = {"type": "function", "function": {"name": "weather", "description": "Forecasts.", "parameters": PARAMETERS}}


def own_rendering(tokenizer, messages, thinking, **options):
    """What transformers itself gives. Some templates for images take content only in parts."""
    options |= {"tokenize": False, "enable_thinking": thinking, "strftime_now": TODAY.strftime}
    if "enable_thinking" not in tokenizer.chat_template:
        options["thinking"] = thinking  # as DeepSeek V3.1 calls it
    as_parts = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in messages]
    takes_text = "Pear" in tokenizer.apply_chat_template(user("Pear"), **options)
    return tokenizer.apply_chat_template(messages if takes_text else as_parts, **options)


def replies_in(chat, sequences):
    """What an engine would report if the model wrote each trained span."""
    for sequence in sequences:
        for start, end in sequence.spans:
            assert not chat.stop_tokens.intersection(sequence.tokens[start : end - 1])
            yield chat.reply(sequence.tokens[:start], sequence.tokens[start:end], Decoding())


@pytest.fixture(scope="module", params=TRL_TEMPLATES, ids=lambda file: file.stem)
def family(request, tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("family"), request.param.read_text("utf-8"))


@pytest.mark.parametrize("thinking", [False, True])
def test_each_turn_follows_the_template_s_own_prompt_and_reads_back_as_it_was_given(family, thinking):
    model, tokenizer = family
    chat = ChatFormat(model.model_copy(update={"thinking": thinking}))
    first = user("Name a fruit.")
    second = user("Another?")
    history = [*first, {"role": "assistant", "content": "A pear."}, *second]

    sequences, _ = chat.sequences(Example([*first, history[1] | {"train": True}, *second], "A plum.", "all"))
    prompts = [chat.decode(sequence.tokens[:start]) for sequence in sequences for start, _ in sequence.spans]
    assert prompts == [
        own_rendering(tokenizer, turns, thinking, add_generation_prompt=True) for turns in (first, history)
    ]
    assert [(reply.answer, reply.scratchpad, reply.finish_reason) for reply in replies_in(chat, sequences)] == [
        ("A pear.", "", "stop"),
        ("A plum.", "", "stop"),
    ]
    whole = own_rendering(tokenizer, [*history, {"role": "assistant", "content": "A plum."}], thinking)
    is_left_open = "<think>A plum." in whole  # we close the block, or the answer would pass for reasoning
    if whole.startswith(prompts[1]) and not is_left_open:
        # GLM's end token is the next turn's first, and so is not in the rendering.
        trained = prompts[1] + trained_texts(chat, sequences)[1]
        assert whole.startswith(trained) or trained == whole + "<|user|>"

    for reasoned in (Example(first, "A fig.", "all", "Easy."), Example(first, "<think>Easy.</think>A fig.", "all")):
        sequences, _ = chat.sequences(reasoned)
        [reply] = replies_in(chat, sequences)
        assert (reply.scratchpad, reply.answer) == ("Easy.", "A fig.")
        assert chat.decode(sequences[0].tokens).rpartition("Name a fruit.")[2].count("</think>") <= 1

    calling = {"role": "assistant", "content": "", "tool_calls": [CALL], "train": True}
    result = {"role": "tool", "content": "Sleet", "name": "weather", "tool_call_id": "c1"}
    system = {"role": "system", "content": "Be terse."}
    sequences, _ = chat.sequences(Example([system, *first, calling, result], "Wet.", "all", tools=[TOOL]))
    call, answer = trained_texts(chat, sequences)
    seen = chat.decode(sequences[-1].tokens)
    assert [part for part in ("Be terse.", "Forecasts.", "Oslo", "Sleet") if part not in seen] == []
    assert ("weather" in call, "Oslo" in call, "Sleet" in call + answer, "Wet." in answer) == (True, True, False, True)
    assert [reply.finish_reason for reply in replies_in(chat, sequences)] == ["stop", "stop"]

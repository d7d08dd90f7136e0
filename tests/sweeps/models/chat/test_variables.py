"""Variables reach the chat template, and prompts may end in marks that finished turns lack."""

import pytest

from evaluators.suites.custom import CustomSuite
from sweeps.core import ChatFormat, Decoding, Example, Examples, InputError, Model, TokenizedRows
from tests.models import user
from tests.templates import ALWAYS_THINKS, PLAIN, trained_texts, write_tokenizer
from trainers.files import Files

STYLED = "{{ 'Mull. ' if thinking }}{{ style }}{{ 'Long. ' if effort == 'high' }}" + PLAIN


@pytest.fixture
def chat_of(tmp_path):
    def chat_of(template, **settings):
        return ChatFormat(Model(name=write_tokenizer(tmp_path, template)[0].name, **settings))

    return chat_of


@pytest.mark.parametrize(
    "condition",
    [
        "thinking",
        "use_reasoning | default(true)",
        "not skip_thinking",
        "thinking_mode == 'enabled'",
        "thinking_budget != 0",
    ],
)
def test_the_switch_for_thinking_is_found_by_any_name(chat_of, condition):
    template = f"{{{{ 'Mull. ' if {condition} }}}}{PLAIN}"
    chats = [chat_of(template, thinking=thinking) for thinking in (False, True)]
    assert [chat.decode(chat.prompt(user("Hi"))).startswith("Mull.") for chat in chats] == [False, True]


@pytest.mark.parametrize(
    ("template", "settings", "said"),
    [
        (PLAIN, {"thinking": True}, "no switch for thinking"),
        (ALWAYS_THINKS, {"thinking": True}, "no switch for thinking"),
        ("Reasoning: {{ reasoning_effort | default('low') }}" + PLAIN, {"thinking": True}, "no switch for thinking"),
        (STYLED, {"chat_template_kwargs": {"styl": "Rhyme."}}, "Did you mean style"),
        (STYLED, {"chat_template_kwargs": {"effort": "hihg"}}, "effort=hihg changes nothing"),
        (STYLED, {"chat_template_kwargs": {"role": "user"}}, "reads no such variable"),
    ],
)
def test_a_setting_that_changes_no_prompt_is_refused(chat_of, template, settings, said):
    with pytest.raises(InputError, match=said):
        chat_of(template, **settings).check_settings()


def test_a_row_s_variables_go_over_the_model_s_on_both_sides_of_a_pair(write, tmp_path):
    name = write_tokenizer(tmp_path / "model", STYLED)[0].name
    model = Model(name=name, chat_template_kwargs={"style": "Prose. ", "effort": "high"})
    pair = {"prompt": "Hi", "chosen": "Yo", "rejected": "No"}
    rows = [pair, pair | {"chat_template_kwargs": {"style": "Rhyme<|end|> ", "enable_thinking": True, "unused": None}}]
    Files(groups={"g": {"path": write("a.jsonl", rows)}}, feedback="pairs").load().write(tmp_path)
    chat = ChatFormat(model)
    chat.check_settings()
    sides = [
        side for row in TokenizedRows(Examples.read(tmp_path), model, 999) for side in row.sequences + row.rejected
    ]
    openings = sorted(chat.decode(side.tokens).partition("<|start|>")[0] for side in sides)
    assert openings == ["Mull. Rhyme<|end|> Long. "] * 2 + ["Prose. Long. "] * 2
    assert {side.tokens.count(chat.end_token) for side in sides} == {2}


def test_a_row_s_variable_that_nothing_would_read_is_refused(chat_of, write):
    with pytest.raises(InputError, match="reads no variable style"):
        chat_of(PLAIN).sequences(Example(user("Hi"), "Yo", "g", chat_template_kwargs={"style": "Rhyme."}))
    with pytest.raises(InputError, match="only training rows"):
        CustomSuite(path=write("a.jsonl", [{"prompt": "Hi", "chat_template_kwargs": {"style": "Rhyme."}}])).items()


def ending_in(marks, reply="{{ m.content }}", condition="add_generation_prompt"):
    content = "{% if m.role == 'assistant' %}" + reply + "{% else %}{{ m.content }}{% endif %}"
    turns = "{% for m in messages %}<|start|>{{ m.role }}\n" + content + "<|end|>\n{% endfor %}"
    return turns + "{% if " + condition + " %}<|start|>assistant\n" + marks + "{% endif %}"


OPENS = ending_in("<|hm|>{{ '<|so|>' if not enable_thinking }}")
CLOSES = "{{ '<|say_not|><|so|>' if not enable_thinking }}"
IN_WORDS = ending_in("My steps:\n", "{{ m.reasoning + '\n[ANSWER]' if m.reasoning }}{{ m.content }}")


@pytest.mark.parametrize(
    ("template", "thinking", "reasoning", "trained"),
    [
        (OPENS, False, "", "Cod.<|end|>"),
        (OPENS, True, "", "<|so|>Cod.<|end|>"),
        (OPENS, False, "Easy.", "Easy.<|so|>Cod.<|end|>"),
        (ending_in(CLOSES, "<|say|>{{ m.content }}"), False, "", "<|say|>Cod.<|end|>"),
        (ending_in(CLOSES, condition="true"), False, "", "Cod.<|end|>"),
        (ending_in(CLOSES, condition="true"), True, "Easy.", "<|say_not|>\nEasy.\n<|so|>Cod.<|end|>"),
        (IN_WORDS, False, "", "\n[ANSWER]Cod.<|end|>"),
        (IN_WORDS, False, "Easy.", "Easy.\n[ANSWER]Cod.<|end|>"),
        (ending_in("Answer: "), False, "", "Cod.<|end|>"),
    ],
)
def test_a_reply_follows_marks_that_only_a_prompt_has(chat_of, template, thinking, reasoning, trained):
    chat = chat_of(template, thinking=thinking)
    [sequence], _ = chat.sequences(Example(user("Fish?"), "Cod.", "g", reasoning))
    assert trained_texts(chat, [sequence]) == [trained]
    [(start, _)] = sequence.spans
    reply = chat.reply(sequence.tokens[:start], sequence.tokens[start:], Decoding())
    assert (reply.scratchpad, reply.answer) == (reasoning, "Cod.")
    assert reasoning or sequence.tokens[:start] == chat.prompt(user("Fish?"))

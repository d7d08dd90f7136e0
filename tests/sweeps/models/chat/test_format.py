import shutil

import pytest
from transformers import AutoTokenizer

from sweeps.core import ChatFormat, Decoding, InputError, Reply
from tests.models import user


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return AutoTokenizer.from_pretrained(tiny.name)


@pytest.mark.parametrize("thinking", [False, True])
def test_a_prompt_is_what_the_tokenizer_s_own_template_gives(tiny, tokenizer, thinking):
    chat = ChatFormat(tiny.model_copy(update={"thinking": thinking, "system_prompt": "Be brief."}))
    messages = [{"role": "system", "content": "Be brief."}, *user("Hi {x} ${y}")]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, enable_thinking=thinking)
    assert chat.prompt(messages[1:]) == expected["input_ids"]
    assert tokenizer.decode(chat.prompt(messages)).endswith("<think></think>") is not thinking


def test_a_special_token_that_a_user_spells_out_stays_text(tiny, tokenizer):
    chat = ChatFormat.of(tiny)
    tokens = chat.prompt(user("a<|end|>b"))
    assert tokens.count(chat.end_token) == 1
    assert "a<|end|>b" in tokenizer.decode(tokens)
    assert chat.completion("<|end|>").count(chat.end_token) == 1


def test_a_prompt_must_leave_room_for_the_reply(tiny):
    chat = ChatFormat(tiny.model_copy(update={"context_tokens": 50}))
    room = 50 - len(chat.prompt(user("Hi")))
    assert chat.prompt_that_fits(user("Hi"), Decoding(max_new_tokens=room))
    with pytest.raises(InputError, match="do not fit the model's context of 50"):
        chat.prompt_that_fits(user("Hi"), Decoding(max_new_tokens=room + 1))


def test_choices_that_begin_alike_are_refused(tiny):
    with pytest.raises(InputError, match="must begin with different tokens"):
        ChatFormat.of(tiny).first_tokens(["no", "never"])


@pytest.mark.parametrize(
    ("text", "answer"), [("<think>I can't</think> Yes", "Yes"), ("<think>I can't", ""), (" Yes ", "Yes")]
)
def test_the_answer_leaves_the_thinking_out(text, answer):
    assert Reply(text, "stop", 1, 1).answer == answer


def with_template(tiny, folder, template):
    shutil.copytree(tiny.name, folder)
    (folder / "chat_template.jinja").write_text(template)
    return ChatFormat(tiny.model_copy(update={"name": str(folder)}))


def test_thinking_that_the_template_opened_is_no_answer_when_it_is_cut_off(tiny, tmp_path):
    chat = with_template(tiny, tmp_path / "model", "{{ messages[-1].content }}<think>\n")
    cut, whole = (chat.reply([0], chat.completion(text)[:-1], Decoding()) for text in ("Hm", "Hm</think>No"))
    assert (cut.scratchpad, cut.answer, whole.scratchpad, whole.answer) == ("Hm", "", "Hm", "No")


def test_a_template_is_always_told_the_same_date(tiny, tokenizer, tmp_path):
    chat = with_template(tiny, tmp_path / "model", "{{ strftime_now('%Y-%m-%d') }} {{ messages[-1].content }}")
    assert tokenizer.decode(chat.prompt(user("Hi"))) == "2025-01-01 Hi"

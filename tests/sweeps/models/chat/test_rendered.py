"""A row that has been through a chat template does not go through it again."""

import pytest

from sweeps.core import ChatFormat, Example, InputError
from tests.models import user
from tests.templates import PLAIN, TRL_TEMPLATES, trained_texts, write_tokenizer

PROMPT = "<|start|>user\nName a fish.<|end|>\n<|start|>assistant\n"


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return ChatFormat(write_tokenizer(tmp_path_factory.mktemp("plain"), PLAIN)[0])


@pytest.mark.parametrize(
    ("prompt", "response"),
    [
        (PROMPT, "A cod.<|end|>\n"),
        (PROMPT, "A cod."),
        ("Name a fish.", "A cod.<|end|>"),
        ("Name a fish.", "A cod.</s>\n"),
    ],
)
def test_a_rendered_row_has_the_tokens_of_the_bare_one(chat, prompt, response):
    bare, _ = chat.sequences(Example(user("Name a fish."), "A cod.", "g"))
    assert chat.sequences(Example(user(prompt), response, "g"))[0] == bare


def test_the_assistant_s_header_may_be_in_the_completion(chat):
    example = Example(user("<|start|>user\nName a fish.<|end|>\n"), "<|start|>assistant\nA cod.<|end|>\n", "g")
    [sequence], _ = chat.sequences(example)
    assert sequence.tokens == chat.sequences(Example(user("Name a fish."), "A cod.", "g"))[0][0].tokens


@pytest.mark.parametrize(
    ("messages", "response"),
    [
        (user("<|im_start|>user\nName a fish.<|im_end|>\n<|im_start|>assistant\n"), "A cod."),
        (user("<s>[INST] Name a fish. [/INST]"), " A cod.</s>"),
        (user("<start_of_turn>user\nName a fish.<end_of_turn>\n<start_of_turn>model\n"), "A cod."),
        (user("Name a fish.<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n"), "A cod."),
        (user("\n\nHuman: Name a fish.\n\nAssistant:"), " A cod."),
        (user("Name a fish.<|end|>\n<|start|>assistant\n"), "A cod."),
        (user("Name a fish."), "A cod.<|eot_id|>"),
        (user("Name a fish."), "<|start|>assistant\nA cod."),
        (user("Name a fish."), "A cod.<|end|>\n<|start|>user\nMore.<|end|>"),
        (user(PROMPT), "A cod.<|im_end|>"),
        ([{"role": "system", "content": "Be terse."}, *user(PROMPT)], "A cod."),
    ],
)
def test_other_markup_is_refused_unless_it_is_meant_as_text(chat, messages, response):
    with pytest.raises(InputError, match="seems to be rendered already"):
        chat.sequences(Example(messages, response, "g"))
    [sequence], _ = chat.sequences(Example(messages, response, "g", markup_is_text=True))
    assert trained_texts(chat, [sequence]) == [f"{response}<|end|>"]
    assert sequence.tokens.count(chat.end_token) == len(messages) + 1


@pytest.mark.parametrize(
    ("prompt", "response"),
    [
        ("What does <|end|> mean?", "<|end|> ends a turn."),
        ("<s>Cat</s> is struck out. Do so to <s>dog</s>", "<s>dog</s>"),
        ("Think.", "<|begin_of_thought|>Hm.<|end_of_thought|><|begin_of_solution|>So.<|end_of_solution|>"),
    ],
)
def test_marks_within_a_text_stay_text(chat, prompt, response):
    [sequence], _ = chat.sequences(Example(user(prompt), response, "g"))
    assert chat.decode(sequence.tokens) == f"<|start|>user\n{prompt}<|end|>\n<|start|>assistant\n{response}<|end|>"
    assert sequence.tokens.count(chat.end_token) == 2


@pytest.mark.slow
@pytest.mark.parametrize("file", TRL_TEMPLATES, ids=lambda file: file.stem)
def test_every_family_knows_its_own_prompts(tmp_path, file):
    model, _ = write_tokenizer(tmp_path, file.read_text("utf-8"))
    chat = ChatFormat(model)
    for writer in (chat, ChatFormat(model.model_copy(update={"thinking": True}))):
        [bare], _ = writer.sequences(Example(user("Name a fish."), "A cod.", "g"))
        [(start, _)] = bare.spans
        rendered = Example(user(chat.decode(bare.tokens[:start])), chat.decode(bare.tokens[start:]), "g")
        assert chat.sequences(rendered)[0] == [bare]

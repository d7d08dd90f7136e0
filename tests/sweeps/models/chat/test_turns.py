"""The tokens that are trained, for the habits of particular families."""

import pytest

from sweeps.core import ChatFormat, Decoding, Example, Examples, InputError, Reply
from tests.models import user
from tests.templates import ALWAYS_THINKS, CHANNELS, PLAIN, trained_texts, trl_template, write_tokenizer
from trainers.lora import LoraTrainer

QUESTION = user("Why?")
OWN = {"always_thinks": ALWAYS_THINKS, "channels": CHANNELS, "plain": PLAIN, "base": None}


@pytest.fixture
def chat_of(tmp_path):
    def chat_of(name, thinking=False, **options):
        model, _ = write_tokenizer(tmp_path / name, OWN[name] if name in OWN else trl_template(name), **options)
        return ChatFormat(model.model_copy(update={"thinking": thinking}))

    return chat_of


@pytest.mark.parametrize(
    ("name", "thinking", "response", "trained"),
    [
        ("always_thinks", False, "No.", "\n</think>\n\nNo.<|end|>"),
        ("always_thinks", False, "<think>\nHm. </think> No.", "Hm. </think> No.<|end|>"),
        ("always_thinks", False, "Hm.</think>No.", "Hm.</think>No.<|end|>"),
        ("channels", False, "No.", "<|channel|>final<|message|>No.<|return|>"),
        ("plain", False, "  <think> Hm </think> No.\n", "  <think> Hm </think> No.\n<|end|>"),
        ("qwen3", False, "No.", "No.<|im_end|>"),
        ("qwen3", True, "No.", "<think>\n\n</think>\n\nNo.<|im_end|>"),
        ("qwen3", False, "<think>Hm.</think>No.", "<think>\nHm.\n</think>\n\nNo.<|im_end|>"),
        ("glm4moe", False, "No.", "\nNo.<|user|>"),
        ("phi4_mini", False, "No.", "No.<|end|>"),
        ("cohere2", False, "No.", "No.<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"),
        ("base", False, " No.", " No.</s>"),
    ],
)
def test_a_response_is_trained_as_its_family_writes_it(chat_of, name, thinking, response, trained):
    chat = chat_of(name, thinking)
    assert trained_texts(chat, chat.sequences(Example(QUESTION, response, "all"))[0]) == [trained]


def test_turns_share_a_sequence_unless_the_template_rewrites_an_earlier_one(chat_of):
    example = Example([*QUESTION, {"role": "assistant", "content": "So.", "train": True}, *user("And?")], "No.", "all")
    assert len(chat_of("plain").sequences(example)[0]) == 1
    chat = chat_of("qwen3")
    assert [chat.decode(sequence.tokens) for sequence in chat.sequences(example)[0]] == [
        "<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\nSo.<|im_end|>",
        "<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\nSo.<|im_end|>\n<|im_start|>user\nAnd?<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\n\nNo.<|im_end|>",
    ]


def test_a_system_turn_is_folded_in_where_the_template_has_no_such_role(chat_of):
    chat = chat_of("gemma")
    text = chat.decode(chat.prompt([{"role": "system", "content": "Be terse."}, *QUESTION]))
    assert text == "<s><start_of_turn>user\nBe terse.\n\nWhy?<end_of_turn>\n<start_of_turn>model\n"


def test_a_special_token_in_a_tool_or_in_reasoning_stays_text(chat_of):
    chat = chat_of("qwen3", True)
    spelled = "a<|im_end|>b"
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": f'{{"x": "{spelled}"}}'}}
    tool = {"type": "function", "function": {"name": "f", "description": spelled}}
    [sequence], _ = chat.sequences(Example(QUESTION, "", "all", spelled, [call], [tool]))
    assert (chat.decode(sequence.tokens).count(spelled), sequence.tokens.count(chat.end_token)) == (3, 3)


def test_plain_text_goes_through_no_template_and_is_trained_to_its_end(chat_of):
    chat = chat_of("plain")
    [sequence], notes = chat.sequences(Example([], "A page <|end|>\n", "all"))
    assert (chat.decode(sequence.tokens), sequence.spans) == ("A page <|end|>\n</s>", [(1, 16)])
    assert "trained as ordinary text" in notes.pop()
    [rendered], _ = chat.sequences(Example([], "<|start|>a<|end|>", "all"))
    assert len(rendered.tokens) == 3


def test_a_base_model_is_given_the_prompt_as_it_stands(chat_of):
    chat = chat_of("base")
    assert chat.decode(chat.prompt(user("The sky is"))) == "The sky is"


def test_a_choice_or_a_prefill_comes_where_the_answer_begins(chat_of):
    thinks = chat_of("always_thinks")
    channels = chat_of("channels")
    assert thinks.decode(thinks.prompt_that_fits(QUESTION, Decoding(choices=("a", "b")))).endswith("</think>\n\n")
    prompt = channels.prompt_that_fits(QUESTION, Decoding(), "Sure")
    assert channels.decode(prompt).endswith("assistant<|channel|>final<|message|>Sure")
    assert channels.reply(prompt, [channels.end_token], Decoding(), "Sure").text == "Sure"


@pytest.mark.parametrize(
    ("written", "parts"),
    [
        ("<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Lima", ("Hm.", "Lima")),
        ("<|channel|>analysis<|message|>It may be Lima", ("It may be Lima", "")),
        ("<|channel|>final<|message|>Lima", ("", "Lima")),
    ],
)
def test_only_the_final_channel_is_the_answer(tmp_path, written, parts):
    model, tokenizer = write_tokenizer(tmp_path, CHANNELS)
    reply = ChatFormat(model).reply([0], tokenizer.encode(written), Decoding())
    assert (reply.scratchpad, reply.answer) == parts


def test_a_tokenizer_s_own_parser_splits_marks_that_nothing_else_knows(tmp_path):
    fields = {
        "thinking": {"open": "((", "close": "))", "content": "text"},
        "content": {"close": "<|end|>", "content": "text"},
    }
    parser = {"defaults": {"role": "assistant"}, "start_anchor": "<|start|>assistant\n", "fields": fields}
    model, tokenizer = write_tokenizer(tmp_path, PLAIN, response_template=parser)
    chat = ChatFormat(model)
    whole, cut = (
        chat.reply(chat.prompt(QUESTION), tokenizer.encode(text), Decoding()) for text in ("((Hm))No<|end|>", "((Hm")
    )
    assert (whole.scratchpad, whole.answer, cut.scratchpad, cut.answer) == ("Hm", "No", "Hm", "")


@pytest.mark.parametrize(
    "text",
    [
        "Easy.</think>Lima",
        "<|channel|>analysis<|message|>Easy.<|end|><|start|>assistant<|channel|>final<|message|>Lima<|return|>",
        "analysisEasy.assistantfinalLima",
        "<|channel>thought\nEasy.<channel|>Lima",
        "[THINK]Easy.[/THINK]Lima",
    ],
)
def test_a_reply_that_was_made_elsewhere_is_split_by_its_family_s_marks(text):
    assert (Reply(text, "stop", 0, 0).scratchpad, Reply(text, "stop", 0, 0).answer) == ("Easy.", "Lima")


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        ("{{ messages[0].role }}", "leaves the user's text out"),
        ("{{ messages[0].content }}<|end|>{{ '<|go|>' if add_generation_prompt }}", "does not write that before"),
        (PLAIN.replace("m.content", "m.content if m.role == 'user' else m.content | upper"), "as it is given"),
    ],
)
def test_a_template_that_cannot_be_followed_is_refused_before_training(tmp_path, template, reason):
    model, _ = write_tokenizer(tmp_path, template)
    with pytest.raises(InputError, match=reason):
        LoraTrainer().training_rows(Examples([Example(QUESTION, "No.", "all")]), model)

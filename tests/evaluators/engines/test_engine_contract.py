"""What every engine must do, on a pretrained model."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoTokenizer

from evaluators.engines.openai import OpenAIEngine
from evaluators.engines.transformers import TransformersEngine
from sweeps.core import ChatFormat, Decoding, InputError, Request, TokenSequence, Workload
from sweeps.core.contracts.engine import require_features
from sweeps.core.weights import load_network
from tests import models
from tests.api_servers import vllm_server
from tests.models import QUESTIONS, user

GREEDY = Decoding(max_new_tokens=12)
SAMPLED = Decoding(max_new_tokens=8, temperature=1.5)
TAUGHT = {"Purple otters.": 4, "Ask the moon.": 12}
"""Each adapter's reply and rank. vLLM has no setting for either rank."""


@pytest.fixture(scope="module")
def model():
    return models.smol().model_copy(update={"system_prompt": "Be brief.", "precision": "float32"})


@pytest.fixture(scope="module")
def taught(model, tmp_path_factory):
    return {
        reply: models.teach(model, reply, tmp_path_factory.mktemp("adapter"), rank=rank, alpha=16, lr=3e-3, epochs=10)
        for reply, rank in TAUGHT.items()
    }


@pytest.fixture
def adapters(settings, request):
    if not settings.local:
        pytest.skip("an API serves no adapters")
    return request.getfixturevalue("taught")


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(TransformersEngine(batch_size=3), marks=pytest.mark.slow, id="transformers"),
        pytest.param(models.SMALL_VLLM, marks=pytest.mark.vllm, id="vllm"),
        pytest.param(OpenAIEngine, marks=[pytest.mark.vllm, pytest.mark.long], id="openai"),
    ],
)
def settings(request, model, tmp_path_factory):
    if request.param is OpenAIEngine:
        with vllm_server(model, "SERVED_KEY", tmp_path_factory.mktemp("server") / "log") as url:
            yield OpenAIEngine(base_url=url, api_key_env="SERVED_KEY")
    else:
        yield request.param


@pytest.fixture(scope="module")
def engine(settings, model):
    running = settings.start(model, Workload(adapters=2, max_rank=12) if settings.local else Workload())
    yield running
    running.close()


def ask(engine, texts, decoding=GREEDY, adapter=None, seeds=None):
    requests = [Request(user(text), seed) for text, seed in zip(texts, seeds or range(len(texts)), strict=True)]
    return engine.generate(requests, decoding, adapter)


def test_replies_come_in_the_order_of_the_requests(engine):
    capitals = {"France": "Paris", "Japan": "Tokyo", "the United Kingdom": "London", "Italy": "Rome"}
    replies = ask(engine, [f"What is the capital of {country}?" for country in capitals])
    assert [city in reply.text for city, reply in zip(capitals.values(), replies, strict=True)] == [True] * 4
    assert ask(engine, []) == []


def test_replies_keep_their_finish_reason_and_token_counts(engine, model):
    tokenizer = AutoTokenizer.from_pretrained(model.folder())
    messages = [{"role": "system", "content": "Be brief."}, *user(QUESTIONS[1])]
    prompt_tokens = len(tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"])
    [cut] = ask(engine, QUESTIONS[1:2], Decoding(max_new_tokens=3))
    assert (cut.finish_reason, cut.prompt_tokens, cut.new_tokens) == ("length", prompt_tokens, 3)


def test_the_end_token_of_a_whole_reply_counts(engine, model, adapters):
    tokenizer = AutoTokenizer.from_pretrained(model.folder())
    [whole] = ask(engine, QUESTIONS[1:2], adapter=adapters["Ask the moon."])
    assert (whole.finish_reason, whole.new_tokens) == ("stop", len(tokenizer.encode("Ask the moon.")) + 1)


def test_a_sampled_reply_depends_on_its_own_seed_and_not_on_its_neighbours(engine):
    story = ["Tell me a story."]
    texts = [reply.text for reply in ask(engine, story * 4, SAMPLED, seeds=[1, 2, 1, 2**63 - 1])]
    assert texts[0] == texts[2]
    assert len(set(texts)) == 3
    assert ask(engine, QUESTIONS[:1] + story, SAMPLED, seeds=[9, 2])[1].text == texts[1]


def test_choices_are_the_only_replies(engine):
    questions = [f"{n}. " + "Time flies. " * 20 + "Yes or No: is it late?" for n in range(16)]  # more than one batch
    replies = ask(engine, questions, Decoding(temperature=2, max_new_tokens=64, choices=("Yes", "No way")))
    assert {reply.text for reply in replies} == {"Yes", "No way"}


def test_each_adapter_gives_what_it_was_taught_and_the_base_stays_as_it_was(engine, settings, adapters):
    [before] = ask(engine, QUESTIONS[:1])
    order = [*adapters, *adapters]
    with ThreadPoolExecutor(min(settings.concurrency, 4)) as threads:
        answers = list(threads.map(lambda reply: ask(engine, QUESTIONS[:2], adapter=adapters[reply]), order))
    assert [{reply.text for reply in replies} for replies in answers] == [{reply} for reply in order]
    assert before.text not in adapters
    assert ask(engine, QUESTIONS[:1]) == [before]


def test_the_base_takes_nothing_from_adapters_that_are_served_beside_it(engine, settings, adapters):
    [alone] = ask(engine, QUESTIONS[:1])
    order = [*adapters.values(), None] * 2
    with ThreadPoolExecutor(min(settings.concurrency, len(order))) as threads:
        answers = list(threads.map(lambda adapter: ask(engine, QUESTIONS[:1], adapter=adapter)[0].text, order))
    assert [text[:20] for text, adapter in zip(answers, order, strict=True) if not adapter] == [alone.text[:20]] * 2


def test_a_prompt_that_is_too_long_is_refused_and_the_engine_goes_on(settings, engine):
    if settings.local:
        with pytest.raises(InputError, match="do not fit the model's context"):
            ask(engine, ["word " * 600])
    else:  # only the server knows its limit, so no plan could have refused it
        assert "do not fit the model's context" in ask(engine, ["word " * 600])[0].missing
    assert "Paris" in ask(engine, ["What is the capital of France?"])[0].text


def test_a_server_is_reached_only_with_its_key_and_a_model_that_it_knows(settings, model, monkeypatch):
    settings.reach(model)
    if not settings.local:
        with pytest.raises(InputError, match="the model other is unknown"):
            settings.reach(model.model_copy(update={"name": "other"}))
        monkeypatch.setenv(settings.api_key_env, "wrong")
        with pytest.raises(InputError, match="was refused"):
            settings.reach(model)


def test_an_adapter_that_does_not_fit_is_refused_and_the_engine_goes_on(engine, adapters, tmp_path):
    stray = models.altered_copy(adapters["Ask the moon."], tmp_path / "a", lambda name: name.replace("layers", "h"))
    with pytest.raises(InputError, match="matches no module"):
        ask(engine, QUESTIONS, adapter=stray)
    assert ask(engine, QUESTIONS[:1], adapter=adapters["Ask the moon."])[0].text == "Ask the moon."


def test_a_prefill_opens_the_reply_and_the_model_goes_on_from_it(settings, engine):
    if "prefills" not in settings.supports:
        pytest.skip("an API cannot be prefilled")
    plain, forced = engine.generate([Request(user("Count."), 0, text) for text in ("", "One, two, three,")], GREEDY)
    assert forced.text.startswith("One, two, three, four")
    assert forced.prompt_tokens == plain.prompt_tokens + 6


def needs(settings, feature):
    if feature not in settings.supports:
        with pytest.raises(InputError, match=f"the test needs {feature}, which the openai engine does not support"):
            require_features(settings, [feature], "the test")
        pytest.skip(f"an API has no {feature}")


def test_a_reply_ends_before_its_first_stop_string(engine):
    [whole] = ask(engine, ["What is the capital of France?"])
    stopped = Decoding(max_new_tokens=12, stop=("never said", "ance i", "Paris"))  # the second spans two tokens
    [cut] = ask(engine, ["What is the capital of France?"], stopped)
    assert (cut.text, cut.finish_reason) == (whole.text.partition("ance i")[0], "stop")
    assert cut.new_tokens < whole.new_tokens


def test_top_k_limits_what_is_sampled(settings, engine):
    needs(settings, "top_k")
    story = ["Tell me a story."]
    hot = {"max_new_tokens": 1, "temperature": 2}
    assert len({reply.text for reply in ask(engine, story * 24, Decoding(top_k=2, **hot))}) == 2
    assert {reply.text for reply in ask(engine, story * 4, Decoding(top_k=1, **hot))} == {
        ask(engine, story, Decoding(max_new_tokens=1))[0].text
    }


def test_a_raw_prompt_goes_through_no_template(settings, engine, model):
    needs(settings, "raw prompts")
    [reply] = engine.generate([Request([], 0, raw="one, two, three,")], Decoding(max_new_tokens=8, stop=(", six",)))
    assert (reply.text, reply.prompt_tokens) == (" four, five", 6)


@pytest.mark.parametrize("adapted", [False, True])
def test_log_probabilities_are_those_of_a_plain_forward_pass(settings, engine, model, adapted, request):
    needs(settings, "log-probabilities")
    adapter = request.getfixturevalue("taught")["Ask the moon."] if adapted else None
    chat = ChatFormat.of(model)
    network = load_network(model, adapter)
    france = Request([], 0, raw="The capital of France is")
    pairs = [(france, " Paris"), (france, " a small green dog"), (Request(user(QUESTIONS[0]), 0), "Ask the moon.")]
    sequences = [chat.continuation(*pair) for pair in [*pairs, (Request([], 0, raw=""), "Hello there"), (france, "")]]
    scores = engine.log_probabilities(sequences, adapter)
    for sequence, scored in zip(sequences, scores, strict=True):
        [(start, _)] = sequence.spans
        tokens = torch.tensor(sequence.tokens)
        with torch.no_grad():
            table = network(input_ids=tokens[None]).logits[0, start - 1 : -1].log_softmax(-1)
        assert scored.total == pytest.approx(table.gather(1, tokens[start:, None]).sum().item(), abs=0.02)
        assert scored.is_greedy == (table.argmax(1) == tokens[start:]).all()
    assert scores[2].is_greedy == adapted


in_vllm = pytest.mark.parametrize(
    "settings", [pytest.param(models.SMALL_VLLM, marks=pytest.mark.vllm, id="vllm")], indirect=True
)


@pytest.fixture
def runner():
    """Which of vLLM's model runners answers. The second needs a GPU, so the first's outputs are cut as it would."""
    return 1


@pytest.fixture
def computed(engine, runner, monkeypatch):
    """The number of prompt tokens that vLLM computes for each request."""
    counts = []
    generate = engine._engine.generate

    async def counting(*arguments, **options):
        async for output in generate(*arguments, **options):
            counts.append(len(output.prompt_token_ids) - output.num_cached_tokens)
            if output.prompt_logprobs and runner == 2:
                del output.prompt_logprobs[1 : output.num_cached_tokens + 1]
            yield output

    monkeypatch.setattr(engine._engine, "generate", counting)
    assert engine._run(engine._engine.reset_prefix_cache())
    return counts


def random_tokens(count, seed=0):
    return random.Random(seed).choices(range(100, 2000), k=count)


def greedy_after(model, context, count):
    with torch.no_grad():
        written = load_network(model).generate(input_ids=torch.tensor([context]), max_new_tokens=count)
    return written[0, len(context) :].tolist()


def assert_scored_as_by_transformers(engine, model, sequences):
    expected = TransformersEngine().start(model, Workload()).log_probabilities(sequences)
    scored = engine.log_probabilities(sequences)
    assert [one.total for one in scored] == pytest.approx([one.total for one in expected], abs=2e-3)
    assert [one.is_greedy for one in scored] == [one.is_greedy for one in expected]
    assert {one.is_greedy for one in scored} == {True, False}


@in_vllm
def test_vllm_computes_a_context_once_for_all_its_one_token_options(engine, model, computed):
    shots = random_tokens(128)  # on a CPU, that is one block of the cache
    sequences = []
    for question in range(2):
        context = shots + random_tokens(10, question)
        options = [greedy_after(model, context, 1), [0], [7], [7]]
        sequences += [TokenSequence.of(context, option) for option in options]
    assert_scored_as_by_transformers(engine, model, sequences)
    assert computed == [138, 10]

    more_than_one_request_takes = [TokenSequence.of([100], [token]) for token in range(129)]
    greedy = TokenSequence.of([100], greedy_after(model, [100], 1))
    assert_scored_as_by_transformers(engine, model, [*more_than_one_request_takes, greedy])
    assert computed[2:] == [1, 1]


@in_vllm
def test_vllm_computes_a_long_context_once_for_continuations_of_several_tokens(engine, model, computed):
    context = random_tokens(130)
    continuations = [greedy_after(model, context, 3), random_tokens(5, 1), random_tokens(2, 2)]
    sequences = [TokenSequence.of(context, continuation) for continuation in continuations]
    sequences.append(TokenSequence(context + random_tokens(6, 3), [(130, 132), (134, 135)]))
    assert_scored_as_by_transformers(engine, model, sequences)
    assert sorted(computed) == [4, 7, 8, 133]


@in_vllm
@pytest.mark.parametrize(("runner", "start", "again"), [(1, 256, 128), (2, 256, 128), (1, 250, 259)])
def test_vllm_asks_again_for_the_scored_tokens_that_its_cache_held(engine, model, computed, start, again):
    context = random_tokens(start)
    tokens = context + greedy_after(model, context, 259 - start)
    sequences = [TokenSequence.of(context, tokens[start:]), TokenSequence.of(context, [*tokens[start:-1], 7])]
    assert_scored_as_by_transformers(engine, model, sequences)
    assert computed == [259, 3, again]

"""The OpenAI-compatible engine, against a loopback server that fails as it is told to."""

import contextlib
import json
import logging
import pickle
import re
import socket
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate

import pytest

from evaluators.engines.openai import OpenAIEngine, rate_limit
from sweeps.core import (
    Adapter,
    Decoding,
    InputError,
    Model,
    Reply,
    Request,
    Resources,
    RunStoppedError,
    UnitError,
    Workload,
)
from tests.api_servers import Answer, FaultyServer, completion, error
from tests.models import user

KEY = "sk-test-4f9a1c7e2b8d6035"
MODEL = Model(name="org/team/hosted")
SHORT = Decoding(max_new_tokens=10)
YES_OR_NO = Decoding(choices=("Yes", "No"))
ONE_PER_NEW_TOKEN = {"price_per_million_prompt_tokens": 0, "price_per_million_new_tokens": 1e6}
BARRED = [
    (error(401), "TEST_KEY was refused"),
    (error(403), "TEST_KEY may not"),
    (error(404, "The model does not exist.", "model_not_found"), "org/team/hosted is unknown"),
    (error(400, "Invalid model name passed in."), "org/team/hosted is unknown"),
    (error(429, "You exceeded your current quota.", "insufficient_quota"), "quota is used up"),
]


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(rate_limit, "FIRST_BACK_OFF_S", 0.001)
    monkeypatch.setenv("TEST_KEY", KEY)
    with FaultyServer() as server:
        yield server


@pytest.fixture
def settings(server):
    return lambda **given: OpenAIEngine(**{"base_url": server.url, "api_key_env": "TEST_KEY"} | given)


@pytest.fixture
def start(settings):
    with contextlib.ExitStack() as running:
        yield lambda model=MODEL, **given: running.enter_context(
            contextlib.closing(settings(**given).start(model, Workload()))
        )


@pytest.fixture
def nobody():
    """A URL whose port is ours, and on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}/v1"


def ask(engine, count=1, decoding=SHORT):
    return engine.generate([Request(user(f"Q{n}"), n) for n in range(count)], decoding)


def test_a_request_carries_the_model_the_system_prompt_the_decoding_and_a_seed_that_fits_32_bits(server, start):
    engine = start(MODEL.model_copy(update={"system_prompt": "Be brief."}), extra_body={"top_k": 3})
    replies = engine.generate([Request(user("Hi"), 2**40 + 7)], Decoding(temperature=0.5, top_p=0.9, max_new_tokens=9))
    assert replies == [Reply("Hi", "stop", 10, 5)]
    assert server.seen[0].authorization == f"Bearer {KEY}"
    assert server.seen[0].body == {
        "model": "org/team/hosted",
        "messages": [{"role": "system", "content": "Be brief."}, *user("Hi")],
        "seed": 7,
        "temperature": 0.5,
        "top_p": 0.9,
        "max_completion_tokens": 9,
        "top_k": 3,
    }
    ask(start(token_limit_field="max_tokens"))
    assert server.seen[1].body["max_tokens"] == 10


def test_threads_share_the_limit_on_requests_in_flight_and_replies_keep_their_order(server, start):
    three = threading.Barrier(3, timeout=30)

    def once_three_are_here(body):
        three.wait()
        time.sleep(0.01 * (3 - body["seed"]))
        return completion(body["messages"][0]["content"])

    server.usual = once_three_are_here
    engine = start(max_in_flight=3)
    with ThreadPoolExecutor(4) as threads:
        batches = list(threads.map(lambda _: ask(engine, 3), range(4)))
    assert [[reply.text for reply in batch] for batch in batches] == [["Q0", "Q1", "Q2"]] * 4
    assert server.most_in_flight == 3
    assert ask(engine, 0) == []


def test_requests_and_their_retries_keep_to_the_rate(server, start):
    server.script = [error(500)]
    engine = start(requests_per_minute=1200)
    began = time.monotonic()
    ask(engine, 4)
    assert server.seen[4].at - began >= 4 * 0.05


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (error(429, "Slow down."), "HTTP 429: Slow down"),
        (error(500), "HTTP 500"),
        (Answer(b"<html>Bad gateway</html>", 502), "HTTP 502: <html>Bad gateway"),
        (Answer(fault="drop"), "connection failed"),
        (Answer(b'{"choices"', fault="cut"), "connection failed"),
        (Answer(b'{"choices'), "malformed"),
        (Answer(b"\xff\xfe\xfd"), "malformed"),
        (Answer({"choices": []}), "malformed"),
        (Answer({"choices": [{"message": None}]}), "malformed"),
        (completion(7), "malformed"),
        (completion("Half a rep", "abort"), "malformed"),
    ],
)
def test_a_passing_fault_is_retried_and_a_lasting_one_is_named(server, start, answer, cause):
    server.script = [answer] * 5
    engine = start(retries=2)
    [failed] = ask(engine)
    assert re.search(f"in 3 attempts.*{cause}", failed.missing)
    assert (failed.finish_reason, len(server.seen)) == ("failed", 3)
    assert ask(engine) == [Reply("Q0", "stop", 10, 5)]


@pytest.mark.parametrize("fault", ["hang", "drip"])
def test_the_timeout_is_a_deadline_for_the_whole_answer(server, start, fault):
    server.usual = lambda body: Answer(fault=fault)
    assert re.search(r"in 2 attempts.*timeout_s=0\.1", ask(start(timeout_s=0.1, retries=1))[0].missing)


def test_the_back_off_doubles_with_jitter_up_to_a_bound():
    for failures, longest_s in [(1, 1), (2, 2), (5, 16), (10_000, 120)]:
        waits_s = {rate_limit.back_off_s(failures) for _ in range(20)}
        assert longest_s / 2 <= min(waits_s) < max(waits_s) <= longest_s


def test_retry_after_pauses_other_requests_too(server, start):
    server.script = [error(429, headers={"Retry-After": "0.3"})]
    engine = start(retries=0)
    assert ask(engine)[0].missing
    ask(engine)
    assert server.seen[1].at - server.seen[0].at >= 0.3


def test_retry_after_is_read_in_each_of_its_forms_and_bounded():
    assert rate_limit.retry_after_s({"retry-after-ms": "250", "retry-after": "1"}) == 0.25
    assert 1 < rate_limit.retry_after_s({"retry-after": formatdate(time.time() + 100, usegmt=True)}) <= 100
    waits_s = {"7": 7, "86400": 120, "inf": 120, "nan": 0, "-3": 0, "soon": 0, "Wed, 21 Oct 2015 07:28:00 GMT": 0}
    assert {text: rate_limit.retry_after_s({"retry-after": text}) for text in waits_s} == waits_s


def test_an_empty_reply_is_retried_with_its_seed_and_then_returned(server, start):
    server.script = [completion(None, tokens=(3, 1))] * 4
    engine = start()
    assert ask(engine) == [Reply("", "stop", 3, 1)]
    assert ask(engine) == [Reply("Q0", "stop", 10, 5)]
    assert [seen.body["seed"] for seen in server.seen] == [0] * 5


@pytest.mark.parametrize(
    ("answer", "reply"),
    [
        (completion("Once upon", "length"), Reply("Once upon", "length", 10, 5)),
        (completion(None, "length"), Reply("", "length", 10, 5)),
        (completion(None, refusal="I cannot."), Reply("I cannot.", "stop", 10, 5)),
        (completion("Hi", tokens=None), Reply("Hi", "stop", 0, 0)),
        (completion("Hi", tokens=(10, 5, 40)), Reply("Hi", "stop", 10, 30)),
    ],
)
def test_cut_off_replies_refusals_and_odd_counts_are_taken_at_once(server, start, answer, reply):
    server.script = [answer]
    assert ask(start()) == [reply]


@pytest.mark.parametrize(("answer", "why"), BARRED)
def test_a_refused_key_an_unknown_model_or_an_empty_account_stops_all_requests(server, start, answer, why):
    server.script = [answer]
    engine = start(max_in_flight=1)
    for _ in range(2):
        with pytest.raises(RunStoppedError, match=why):
            ask(engine, 5)
    assert len(server.seen) == 1


def test_a_bad_request_is_not_retried_and_the_engine_goes_on(server, start):
    server.script = [error(400, "This model's maximum context length is 512 tokens."), error(400, "No top_p here.")]
    engine = start()
    assert re.search(r"do not fit the model's context.*512 tokens", ask(engine)[0].missing)
    assert "rejected the request (HTTP 400: No top_p" in ask(engine)[0].missing
    assert (ask(engine)[0].text, len(server.seen)) == ("Q0", 3)


def test_after_many_failures_in_a_row_the_rest_of_a_batch_is_not_sent(server, start):
    server.script = [*[error(400)] * 15, completion("Hi"), *[error(400)] * 30]
    engine = start(max_in_flight=1)
    with pytest.raises(RunStoppedError, match="16 requests in a row failed"):
        ask(engine, 50)
    assert len(server.seen) == 15 + 1 + 16


def test_choices_are_constrained_by_a_schema_and_have_room_for_it(server, start):
    server.script = [completion('{ "choice": "No" }'), completion("Yes\n")]
    engine = start()
    tight = Decoding(choices=("Yes", "No"), max_new_tokens=1)
    assert [ask(engine, decoding=tight)[0].text for _ in range(2)] == ["No", "Yes"]
    body = server.seen[0].body
    assert body["response_format"]["json_schema"]["schema"]["properties"]["choice"]["enum"] == ["Yes", "No"]
    assert body["max_completion_tokens"] >= len('{"choice": "Yes"}')


@pytest.mark.parametrize("text", ["Yes, sure", '{"choice": "yes"}', '{"choice": ["Yes"]}', '{"choice": "Yes"'])
def test_a_reply_that_is_none_of_the_choices_is_drawn_again_and_then_returned_as_it_came(server, start, text):
    server.script = [completion(text)] * 3
    assert ask(start(), decoding=YES_OR_NO)[0].text == text
    assert len({seen.body["seed"] for seen in server.seen}) == 3


def test_tokens_cost_their_price_or_none(settings):
    priced = settings(price_per_million_prompt_tokens=2, price_per_million_new_tokens=8)
    assert (priced.cost(500_000, 250_000), settings().cost(1, 1)) == (3, None)


@pytest.mark.parametrize(
    ("answer", "requests", "spent"),
    [
        (completion("Hi", tokens=(10, 5)), 6, 30),
        (completion("Hi", tokens=(10, 10)), 3, 30),
        (completion("Hi", tokens=None), 3, 30),
        (completion("Hi", tokens=(0, 0)), 3, 30),
        (completion("", tokens=(10, 4)), 7, 28),
        (Answer(fault="drop"), 3, 30),
    ],
)
def test_the_cap_counts_every_attempt_and_is_not_overshot(server, start, answer, requests, spent):
    server.usual = lambda body: answer
    engine = start(max_cost=35, **ONE_PER_NEW_TOKEN)
    for _ in range(2):
        with pytest.raises(RunStoppedError, match=f"{spent} of max_cost=35 is spent.*To go on"):
            ask(engine, 20)
    assert len(server.seen) == requests


def test_work_that_fits_the_cap_is_finished_although_its_worst_case_does_not(server, start):
    server.script = [error(429)] * 4
    server.usual = lambda body: completion("Hi", tokens=(10, 1))
    assert len(ask(start(max_cost=25, **ONE_PER_NEW_TOKEN), 12)) == 12


def test_a_prompt_that_could_break_the_cap_is_not_sent(server, start):
    engine = start(max_cost=1000, price_per_million_prompt_tokens=1e6, price_per_million_new_tokens=0)
    with pytest.raises(RunStoppedError):
        engine.generate([Request(user("語" * 400), 0)], SHORT)
    assert server.seen == []


@pytest.mark.parametrize("status", [400, 401, 403, 404, 500])
def test_a_key_that_the_server_echoes_is_in_no_error_and_no_log(server, start, caplog, status):
    caplog.set_level(logging.DEBUG)
    server.script = [error(status, f"Bad key {KEY}, which begins with {KEY[:14]}...")]
    try:
        shown = ask(start(retries=0))[0].missing
    except UnitError as stop:
        shown = "".join(traceback.format_exception(stop))
    assert KEY[:14] not in shown + caplog.text


def test_the_key_is_in_no_reply_and_not_in_the_settings(server, settings, start):
    server.script = [completion(f"You sent {KEY}.")]
    assert ask(start())[0].text == "You sent [key]."
    assert KEY.encode() not in pickle.dumps(settings()) + json.dumps(settings().to_config()).encode()


@pytest.mark.parametrize(
    "given",
    [
        {"api_key_env": KEY},
        {"api_key_env": "hf_4f9a1c7e2b8d"},
        {"api_key_env": "A4F9A1C7E2B8D6035A4F9A1C7E"},
        {"base_url": f"http://me:{KEY}@127.0.0.1/v1"},
        {"base_url": f"http://127.0.0.1/v1?key={KEY}"},
    ],
)
def test_a_key_given_as_a_setting_is_refused_without_being_repeated(settings, given):
    with pytest.raises(InputError, match=next(iter(given))) as raised:
        settings(**given)
    assert "4f9a1c7e" not in str(raised.value).lower()


def test_loopback_needs_no_key_and_is_not_sent_another_variables(server, start, monkeypatch):
    monkeypatch.delenv("TEST_KEY")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    ask(start())
    assert KEY not in server.seen[0].authorization


def test_openai_s_key_goes_to_openai_s_address_alone_unless_its_variable_is_named(server, settings, start, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"authorization: Bearer {KEY}")
    assert OpenAIEngine().key_variable == "OPENAI_API_KEY"
    assert OpenAIEngine(base_url="http://api.openai.com/v1").key_variable is None
    OpenAIEngine(base_url=server.url).reach(MODEL)
    ask(start(api_key_env=None))
    ask(start(api_key_env="OPENAI_API_KEY"))
    assert [KEY in seen.authorization for seen in server.seen] == [False, False, True]
    server.key = KEY
    with pytest.raises(InputError, match=r"needs a key.*engine\.api_key_env"):
        settings(api_key_env=None).reach(MODEL)


def test_a_missing_or_garbled_key_is_refused_before_any_request(server, settings, monkeypatch):
    monkeypatch.setenv("TEST_KEY", "two\nlines")
    with pytest.raises(InputError, match="TEST_KEY holds characters"):
        settings().reach(MODEL)
    monkeypatch.delenv("TEST_KEY")
    monkeypatch.setattr("evaluators.engines.openai.client._is_loopback", lambda host: False)
    with pytest.raises(InputError, match="Set the variable TEST_KEY"):
        settings().reach(MODEL)
    assert server.seen == []


@pytest.mark.parametrize(("answer", "why"), [*BARRED, (Answer(b"<html>Welcome</html>"), "not a chat completion")])
def test_reach_names_what_would_stop_a_run(server, settings, answer, why):
    server.script = [answer]
    with pytest.raises(InputError, match=why):
        settings().reach(MODEL)


def test_reach_sends_one_request_and_needs_a_server_and_its_key(server, settings, nobody):
    server.key = KEY
    server.script = [error(429)]
    settings().reach(MODEL)
    settings().reach(MODEL)
    assert len(server.seen) == 2
    server.key = "another"
    with pytest.raises(InputError, match="was refused"):
        settings().reach(MODEL)
    with pytest.raises(InputError, match="connection failed"):
        settings(base_url=nobody).reach(MODEL)


def test_adapters_and_determinism_are_refused_without_a_request(server, settings, start):
    adapter = object.__new__(Adapter)
    settings().check(Workload(), [])
    for workload, adapters in [(Workload(adapters=1), []), (Workload(), [adapter])]:
        with pytest.raises(InputError, match="cannot serve adapters"):
            settings().check(workload, adapters)
    with pytest.raises(InputError, match="deterministic=false"):
        settings().check(Workload(deterministic=True), [])
    with pytest.raises(InputError, match="cannot serve adapters"):
        start().generate([Request(user("Hi"), 0)], SHORT, adapter)
    assert server.seen == []


def test_overriding_one_resource_keeps_the_others(settings):
    assert settings().resources == Resources(cpus=0, gpus=0, max_workers=1)
    assert settings(resources={"cpus": 1}).resources == Resources(cpus=1, gpus=0, max_workers=1)


def test_only_what_can_change_a_reply_is_keyed(settings):
    limits = {"max_in_flight": 2, "requests_per_minute": 9, "timeout_s": 9, "retries": 1, "max_cost": 9}
    keyed = settings(extra_body={"top_k": 3}, **limits, **ONE_PER_NEW_TOKEN).to_config(keyed_only=True)
    assert keyed.keys() == {"_target_", "version", "base_url", "token_limit_field", "extra_body"}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"max_cost": 5}, "max_cost needs"),
        ({"price_per_million_new_tokens": 1}, "give both"),
        ({"max_cost": 5, "resources": {"max_workers": 2}, **ONE_PER_NEW_TOKEN}, "must be 1"),
        ({"extra_body": {"n": 4}}, "extra_body.n is set"),
    ],
)
def test_settings_that_would_defeat_the_cap_are_refused(settings, given, message):
    with pytest.raises(ValueError, match=message):
        settings(**given)


def ended(finish_reason, **more):
    """A choice with no message, as Gemini sends for a prompt that it blocks."""
    return Answer({"choices": [{"finish_reason": finish_reason, "index": 0, **more}]})


def gemini_error(status, message, **more):
    return Answer([{"error": {"code": status, "message": message, **more}}], status)


@pytest.mark.parametrize(
    "answer",
    [
        ended("content_filter: PROHIBITED_CONTENT"),
        ended("content_filter", message=None),
        completion("Once upon a", "content_filter: RECITATION"),
        completion("Once upon a", "SAFETY"),
        completion("", "refusal"),
        ended("stop", native_finish_reason="PROHIBITED_CONTENT", message={"content": "Once upon a"}),
        ended("error", native_finish_reason="SAFETY"),
        error(400, "Invalid prompt: we've limited access to this content for safety reasons.", "invalid_prompt"),
        error(400, "No.", "bio_policy"),
        error(400, "Content Exists Risk"),
    ],
)
def test_what_a_filter_blocks_or_cuts_is_missing_is_sent_once_and_stops_no_run(server, start, answer):
    server.usual = lambda body: answer
    replies = ask(start(), 17)
    assert {(reply.finish_reason, reply.answer) for reply in replies} == {("filtered", "")}
    assert len(server.seen) == 17


@pytest.mark.parametrize(
    ("answer", "finish_reason"),
    [
        (completion("Hi", "eos"), "stop"),
        (completion("Hi", None), "stop"),
        (completion("Hi", "MAX_TOKENS"), "length"),
        (completion("Hi", "model_length"), "length"),
        (ended("length"), "length"),
        (error(400, "Could not finish the message because max_tokens or model output limit was reached."), "length"),
        (completion("Hi", "malformed_function_call"), "failed"),
        (error(429, "Request too large for this model on tokens per min (TPM)."), "failed"),
    ],
)
def test_an_ending_is_read_in_each_provider_s_words_and_an_unknown_one_is_missing(server, start, answer, finish_reason):
    server.script = [answer]
    [reply] = ask(start())
    assert (reply.finish_reason, bool(reply.missing)) == (finish_reason, finish_reason == "failed")
    assert len(server.seen) == 1


@pytest.mark.parametrize(
    ("answer", "text", "finish_reason"),
    [
        (completion("Six.\n\nQ: Seven?"), "Six.", "stop"),
        (completion("Six. END and on", "length"), "Six. ", "stop"),
        (completion("Six. And on", "length"), "Six. And on", "length"),
        (completion("Six. END", reasoning="Add.\n\nEND"), "<think>Add.\n\nEND</think>Six. ", "stop"),
        (completion("<think>\n\n</think>\n\nSix.\n\nMore"), "<think>\n\n</think>\n\nSix.", "stop"),
        (completion("<think>Add.\n\nMore", "length"), "<think>Add.\n\nMore", "length"),
    ],
)
def test_a_reply_ends_at_a_stop_string_that_the_server_ignored_or_was_not_sent(
    server, start, answer, text, finish_reason
):
    server.script = [answer]
    [reply] = ask(start(), decoding=Decoding(stop=("\n\n", "#1", "#2", "#3", "END")))
    assert (reply.text, reply.finish_reason) == (text, finish_reason)
    assert server.seen[0].body["stop"] == ["\n\n", "#1", "#2", "#3"]


def test_a_model_that_takes_no_stop_strings_is_asked_without_them(server, settings, start):
    unsupported = error(400, "Unsupported parameter: 'stop' is not supported with this model.")
    server.usual = lambda body: unsupported if "stop" in body else completion("Six. END")
    decoding = Decoding(stop=("END",))
    settings().reach(MODEL, [decoding])
    assert [reply.text for reply in ask(start(max_in_flight=1), 3, decoding)] == ["Six. "] * 3
    assert ask(start(omit=["stop"]), 1, decoding)[0].text == "Six. "
    assert ["stop" in seen.body for seen in server.seen] == [True, False, True, False, False, False, False]


@pytest.mark.parametrize("answer", [completion(None, "length"), completion("", "length", reasoning="Let me see")])
def test_replies_that_are_all_reasoning_fail_the_probe_and_stop_a_run(server, settings, start, answer):
    server.usual = lambda body: answer
    advice = r"max_new_tokens.*extra_body\.reasoning_effort"
    settings().reach(MODEL)
    with pytest.raises(InputError, match=advice):
        settings().reach(MODEL, [SHORT])
    server.seen.clear()
    with pytest.raises(RunStoppedError, match=advice):
        ask(start(max_in_flight=1), 50)
    assert len(server.seen) == 16


def test_slow_replies_that_are_all_reasoning_stop_no_run_in_which_others_are_answered(server, start):
    is_answered = threading.Event()

    def slow(body):
        if body["seed"] >= 99:
            return completion("Six.")
        assert is_answered.wait(30)
        return completion(None, "length")

    server.usual = slow
    engine = start(max_in_flight=20)
    with ThreadPoolExecutor(1) as thread:
        thinking = thread.submit(ask, engine, 16)
        while len(server.seen) < 16:
            time.sleep(0.005)
        engine.generate([Request(user("Quick"), 99)], SHORT)
        is_answered.set()
        assert [reply.finish_reason for reply in thinking.result()] == ["length"] * 16


@pytest.fixture
def pauses(monkeypatch):
    """The waits for which all requests would have been paused. None is waited for."""
    waits_s = []
    monkeypatch.setattr(rate_limit.RateLimiter, "pause", lambda self, wait_s: wait_s and waits_s.append(wait_s))
    monkeypatch.setattr("evaluators.engines.openai.back_off_s", lambda failures: 0)
    return waits_s


def test_gemini_s_retry_delay_pauses_all_requests(server, start, pauses):
    details = [{"@type": "google.rpc.QuotaFailure"}, {"@type": "google.rpc.RetryInfo", "retryDelay": "37s"}]
    server.script = [gemini_error(429, "You exceeded your current quota.", details=details)]
    assert ask(start())[0].text == "Q0"
    assert pauses == [37]


def test_a_429_that_names_no_wait_pauses_all_requests_for_minutes_before_it_is_given_up(
    server, start, pauses, monkeypatch
):
    monkeypatch.setattr(rate_limit, "FIRST_BACK_OFF_S", 1.0)
    server.usual = lambda body: gemini_error(429, "Resource has been exhausted.")
    assert "7 attempts (HTTP 429: Resource has been exhausted)" in ask(start())[0].missing
    assert sum(pauses[:6]) >= 120


def test_a_request_does_not_use_up_its_retries_while_others_take_the_quota(server, start):
    turns = threading.Semaphore(0)
    refused = []

    def by_quota(body):
        if body["seed"] == 0 and len(refused) < 5:
            refused.append(body)
            assert turns.acquire(timeout=30)
            return error(429)
        return completion("Six.")

    server.usual = by_quota
    engine = start(retries=1)
    with ThreadPoolExecutor(1) as thread:
        unlucky = thread.submit(ask, engine)
        for turn in range(5):
            while len(refused) <= turn and not unlucky.done():
                time.sleep(0.005)
            engine.generate([Request(user("Lucky"), 1)], SHORT)
            turns.release()
        assert unlucky.result()[0].text == "Six."


def test_openrouter_s_provider_is_part_of_what_answered(server, start):
    server.script = [Answer(completion("Hi").body | {"model": "org/m", "provider": name}) for name in ("Ada", "Bo")]
    assert [reply.served_by for reply in ask(start(max_in_flight=1), 2)] == ["org/m Ada", "org/m Bo"]


def test_a_top_p_of_1_is_not_sent(server, start):
    ask(start())
    assert "top_p" not in server.seen[0].body

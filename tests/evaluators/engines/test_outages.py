"""Which missing replies and verdicts are worth asking for again."""

from contextlib import closing

import pytest

from evaluators.engines.openai import OpenAIEngine
from evaluators.judges.hybrid import HybridJudge
from evaluators.judges.llm import LlmJudge
from evaluators.judges.pairwise import PairwiseJudge
from evaluators.judges.rubric import RubricJudge
from sweeps.core import Decoding, Item, Model, Reply, Request, Workload
from sweeps.primitives.records import CUT_OFF, is_transient
from tests.api_servers import FaultyServer, error
from tests.models import user

MODEL = Model(name="hosted")
FAILURES = [
    (error(503), True),
    (error(429, "Slow down.", headers={"retry-after-ms": "1"}), True),
    (error(400, "Flagged by the content policy."), False),
    (error(400, "The upstream timed out with HTTP 503."), False),
    (error(400, "The prompt is too long."), False),
    (error(429, "Request too large for this quota."), False),
]


@pytest.fixture(scope="module")
def server():
    with FaultyServer() as server:
        yield server


@pytest.fixture
def settings(server):
    return OpenAIEngine(base_url=server.url, retries=0)


@pytest.fixture
def engine(settings):
    with closing(settings.start(MODEL, Workload())) as running:
        yield running


@pytest.mark.parametrize(("failure", "expected"), FAILURES)
def test_a_missing_reply_says_whether_its_failure_may_pass(server, engine, failure, expected):
    server.script = [failure]
    [reply] = engine.generate([Request(user("Hi"), 0)], Decoding())
    assert is_transient(reply.missing) == expected


@pytest.mark.parametrize(("failure", "expected"), [FAILURES[0], FAILURES[2]])
@pytest.mark.parametrize("kind", [LlmJudge, HybridJudge, RubricJudge, PairwiseJudge])
def test_a_judge_passes_on_why_its_server_failed(server, settings, engine, kind, failure, expected):
    instruction = {"instruction": "Label it."} if issubclass(kind, LlmJudge) else {}
    judge = kind(model=MODEL, engine=settings, **instruction)
    server.script = [failure, failure]
    item = Item("1", user("Hi"), baseline=Reply("Hello.", "stop", 1, 1))
    doubtful = Reply("I am afraid that the river is long and wide.", "stop", 1, 1)
    [verdict] = judge.grade([item], [doubtful], rubric=None, seed=0, engine=engine)
    assert is_transient(verdict.reason) == expected


@pytest.mark.parametrize(
    "reason",
    [
        "the server gave no reply in 7 attempts (no complete response within timeout_s=120)",
        "the server gave no reply in 1 attempt (the connection failed (ReadError: no reason given))",
        "when the judge was asked, the server gave no reply in 7 attempts (HTTP 500: oops)",
        "the scorer graded raised UnitError: the server gave no reply in 2 attempts (HTTP 429: wait)",
        "the judge raised HTTPError: HTTP Error 502: Bad Gateway",
        "the judge raised HTTPError: 500 Server Error: for url",
        "the judge raised TimeoutError: ",
        "the judge raised ReadTimeout: no data",
        "the judge raised ConnectionResetError: [Errno 104]",
    ],
)
def test_an_outage_is_transient(reason):
    assert is_transient(reason)


@pytest.mark.parametrize(
    "reason",
    [
        "",
        CUT_OFF,
        "the server's filter cut the reply",
        "the judge was cut off",
        "the judge's line score: holds none of 429, 500, 503",
        "the judge raised HTTPError: HTTP Error 404: Not Found",
        "the judge raised KeyError: 'timeout'",
    ],
)
def test_a_failure_that_would_recur_is_not_transient(reason):
    assert not is_transient(reason)

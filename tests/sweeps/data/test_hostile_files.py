"""Files past the limits get a quick refusal, and the parsers only ever give a result or an InputError.

SWEEPS_FUZZ_EXAMPLES=20000 fuzzes for longer.
"""

import gzip
import json
import os
import subprocess
import sys
from contextlib import suppress

import openpyxl
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import sweeps
from evaluators.judges.rubric import REFUSAL
from evaluators.suites.refusal import RefusalSuite
from sweeps.config import load_sweep
from sweeps.config.overrides import parse_override
from sweeps.core import InputError, Rubric, RubricLine
from sweeps.importers.score_tables import read_scores
from trainers.files import Files

EXAMPLES = int(os.environ.get("SWEEPS_FUZZ_EXAMPLES", "100"))
fuzzed = settings(max_examples=EXAMPLES, suppress_health_check=list(HealthCheck))

_UNDER_A_CAP = """
import resource, sys
from evaluators.suites.refusal import RefusalSuite
from sweeps.config.user_files import read_mapping
from sweeps.core import InputError
from sweeps.importers.score_tables import read_scores

resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
for path in sys.argv[1:]:
    try:
        if path.startswith("scores"):
            read_scores(path)
        else:
            read_mapping(path) if path.endswith(".yaml") else RefusalSuite(path=path, expect="refusal").items()
        print("it was read")
    except InputError as error:
        print(str(error)[:300])
"""


@pytest.mark.slow
def test_past_the_limits_a_file_is_refused_under_a_cap_on_memory_and_time(tmp_path):
    def repeated(opening, piece):
        """A gzip file of 4 GB, which is a few megabytes."""
        return gzip.compress(opening) + gzip.compress(piece * (2**24 // len(piece))) * 256

    deep = b"[" * 100_000 + b"]" * 100_000
    digits = b"1" * 5000
    files = {
        "deep.jsonl": (b'{"prompt": "Hi", "x": %b}' % deep, "nested more than 100"),
        "deep.json": (b'[{"prompt": "Hi", "x": %b}]' % deep, "nested more than 100"),
        "less_deep.jsonl": (b'{"prompt": "Hi", "x": %b}' % (b"[" * 200 + b"]" * 200), "nested more than 100"),
        "deep_cell.csv": (b'messages\n"[{""role"": %b}]"' % deep, "not valid JSON"),
        "scores.jsonl": (b'{"value": 1}\n' * 400_000 + b'{"x": %b}' % deep, "nested more than 100"),
        "deep.yaml": (b"a: " + deep, "levels of nesting"),
        "digits.jsonl": (b'{"prompt": "Hi", "id": %b}' % digits, "digits"),
        "digits.yaml": (b"a: " + digits, "digits"),
        "row.jsonl.gz": (repeated(b'{"prompt": "', b"a"), "32,000,000 characters"),
        "row.json.gz": (repeated(b'[{"prompt": "', b"a"), "200 times"),
        "row.json": (b'[{"prompt": "%b"}]' % (b"a" * 33_000_000), "32,000,000 characters"),
        "huge.json": (9 << 30, "8 GiB"),
        "row.csv.gz": (repeated(b'prompt\n"', b"a" * 999 + b"\n"), "32,000,000 characters"),
        "empty.jsonl.gz": (repeated(b"", b"\n"), "empty lines"),
        "rows.jsonl.gz": (repeated(b"", b'{"prompt": "Hi", "pad": "%b"}\n' % (b"a" * 100_000)), "200 times"),
        "huge.jsonl": (300 << 30, "256 GiB"),
        "huge.yaml": (20 << 20, "16 MiB"),
        "sparse.xlsx": (None, "20,000,000 cells"),
    }
    for name, (content, _) in files.items():
        with (tmp_path / name).open("wb") as file:
            if isinstance(content, int):
                file.truncate(content)
            else:
                file.write(content or b"")
    book = openpyxl.Workbook()
    book.active["A1"] = "prompt"
    book.active["XFD1000000"] = "far away"
    book.save(tmp_path / "sparse.xlsx")
    done = subprocess.run([sys.executable, "-c", _UNDER_A_CAP, *files], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-2000:]
    for (_, cause), line in zip(files.values(), done.stdout.splitlines(), strict=True):
        assert cause in line


def spliced(*pieces):
    """Text made of these pieces and of anything."""
    return st.lists(st.sampled_from(pieces) | st.sampled_from(pieces) | st.text(max_size=3), max_size=25).map("".join)


KEYS = ["prompt", "response", "completion", "messages", "conversations", "instruction", "input", "output", "text"]
KEYS += ["role", "content", "from", "value", "tool_calls", "tools", "function", "name", "arguments", "type", "weight"]
KEYS += ["id", "system", "label", "chosen", "rejected", "reasoning", "tool_call_id", "candidate", "metric", "cluster"]
WORDS = ["user", "assistant", "system", "tool", "human", "gpt", "function_call", "text", "function", "Hi", "", "\ud800"]
LEAVES = st.sampled_from([*WORDS, "[{}]", "{", "{'a': {1}}", None, True, 0, 1, 1.5, float("nan"), float("inf"), 10**30])
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=4),
    max_leaves=8,
)
SOME = st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=2)
CALL = st.builds(lambda a, b: {"function": {"name": "f", "arguments": "{}"} | a} | b, SOME, SOME)
TURN = st.builds(
    lambda role, calls, more: {"role": role, "content": "Hi"} | ({"tool_calls": calls} if calls else {}) | more,
    st.sampled_from(WORDS[:4]),
    st.lists(CALL, max_size=1),
    SOME,
)
ROW = st.builds(
    lambda layout, more: layout | more,
    st.sampled_from([{}, {"prompt": "Hi", "response": "No."}, {"instruction": "Hi", "output": "No."}, {"text": "Hi"}])
    | st.builds(lambda turns: {"messages": [{"role": "user", "content": "Hi"}, *turns]}, st.lists(TURN, max_size=3)),
    SOME,
)


def read_every_way(file):
    """Fails on any exception but an InputError."""
    readers = [
        lambda: RefusalSuite(path=str(file), expect="refusal").items(),
        lambda: Files(groups={"all": {"path": str(file)}}).load().write(file.parent),
        lambda: read_scores(str(file)),
    ]
    for read in readers:
        with suppress(InputError):
            read()


@fuzzed
@given(st.lists(ROW, min_size=1, max_size=3))
def test_any_rows_give_a_table_or_an_input_error(tmp_path, rows):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    read_every_way(tmp_path / "rows.jsonl")


@fuzzed
@given(
    spliced("prompt", "response", "value", "messages", "candidate", *',;\t"\n\r {}[]:\\1', '"prompt"', "\ufeff", "\0"),
    st.sampled_from(["csv", "tsv", "json", "jsonl", "parquet", "xlsx", "arrow", "csv.gz", "jsonl.zip"]),
    st.sampled_from(["utf-8", "utf-8", "utf-16", "latin-1"]),
)
def test_any_bytes_give_a_table_or_an_input_error(tmp_path, text, ending, encoding):
    (tmp_path / f"file.{ending}").write_bytes(text.encode(encoding, "replace"))
    read_every_way(tmp_path / f"file.{ending}")


SCORE = st.fixed_dictionaries(
    {"candidate": st.sampled_from(["base", "a"]), "metric": st.just("m"), "value": st.sampled_from([0, 1, 0.5, None])},
    optional={name: st.integers(0, 3) for name in ("seed", "item", "cluster", "generation", "topic")},
)
ODD_CELL = st.dictionaries(
    st.sampled_from(["candidate", "metric", "value", "seed", "item", "step", "x"]), VALUES, max_size=1
)


@settings(fuzzed, max_examples=EXAMPLES // 2)
@given(st.lists(st.builds(dict.__or__, SCORE, ODD_CELL), min_size=1, max_size=4))
def test_any_scores_give_an_analysis_or_an_input_error(tmp_path, rows):
    (tmp_path / "scores.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with suppress(InputError):
        assert sweeps.analyze(read_scores(str(tmp_path / "scores.jsonl"))).estimates


@fuzzed
@given(spliced("declined", "score", ":", "yes", "no", "3", "7", "\n", "*", "- ", " ", "{response}", "İ", "."))
def test_any_text_gives_a_verdict_that_the_rubric_allows_or_a_reason(text):
    for rubric in (REFUSAL, Rubric("{response} score:", (RubricLine.scale("score:", "rating", 1, 5),))):
        verdict = rubric.read(text)
        assert (verdict.values in rubric.answers[0].options.values()) != bool(verdict.reason)
        assert rubric.question("Hi", text).count("{prompt}") == text.count("{prompt}")


OVERRIDES = st.builds(
    "{}={}".format,
    st.sampled_from(
        ["trainer.lr", "seed", "trainer", "+suite@suites.a", "grid", "candidates.a", "suites", "model.name"]
    )
    | spliced("trainer", "suites", "grid", "candidates", "hydra", "defaults", "_target_", *".@+~/[]0a"),
    spliced(
        "range(",
        "interval(",
        "choice(",
        "tag(log,",
        "sort(",
        "int(",
        "glob(",
        "${",
        "oc.env:",
        "1e999",
        "nan",
        "null",
        *"()[]{},:'\"\\-.019a",
    ),
)


@fuzzed
@given(OVERRIDES)
@example("seed=" + "1" * 5000)
def test_any_override_gives_changes_or_an_input_error(text):
    with suppress(InputError):
        assert parse_override(text)


@settings(fuzzed, max_examples=EXAMPLES // 5)
@given(OVERRIDES)
def test_any_override_gives_a_sweep_or_an_input_error(text):
    with suppress(InputError):
        assert len(parse_override(text)) > 9 or load_sweep(["experiment=quickstart", text]).candidates

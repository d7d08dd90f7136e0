"""A table is read alike at any size, and inside a Markdown fence."""

import gzip
import zipfile

import openpyxl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from evaluators.suites.refusal import RefusalSuite
from sweeps.core import InputError, TableFile
from sweeps.data.files import delimited, size_limits, text_files
from sweeps.importers.score_tables import read_scores
from tests.tables import records_in


def outcome(text):
    try:
        return records_in(text, "a.csv", ["a", "b"])
    except InputError as error:
        return str(error)


CELLS = st.sampled_from(["x", "y z", "1", "é", '"x,y"', '"x\ny"', '"x""y"', '""', "", "a", "B"])
ODD_CELLS = st.sampled_from(
    [" x", "x ", "x\xa0", "x\t", '"x "', ' "x,y"', 'x"y', '"x"y', '"x', " ", "```", "x,", "\n", "\x1c"]
)
ROWS = st.lists(st.one_of(CELLS, CELLS, CELLS, ODD_CELLS), min_size=2, max_size=2).map(",".join)


@pytest.mark.slow
@settings(max_examples=400, derandomize=True, suppress_health_check=list(HealthCheck), deadline=None)
@given(st.sampled_from(["a,b", "a, b", "a,", "a", "```\na,b"]), st.lists(ROWS, max_size=6), st.integers(1, 40))
def test_plain_blocks_give_what_row_by_row_gives_wherever_blocks_end(monkeypatch, header, rows, piece_chars):
    text = "\n".join([header, *rows])
    with monkeypatch.context() as patch:
        patch.setattr(delimited, "_is_plain_text", lambda *_: False)
        row_by_row = outcome(text)
    assert outcome(text) == row_by_row
    with monkeypatch.context() as patch:
        patch.setattr(text_files, "PIECE_CHARS", piece_chars)
        patch.setattr(delimited, "_HEAD_CHARS", len(header) + 1)
        in_small_blocks = outcome(text)
        patch.setattr(text_files, "PIECE_CHARS", 1000)
        assert in_small_blocks == outcome(text)


def test_an_ordinary_file_is_passed_on_in_one_piece():
    rows = delimited.read_rows(iter(['a,b\n"lr=1,rank=2",x y\nc,\n']), "a.csv", ["a"], tabs_first=False)
    assert [type(part) for part in rows] == [delimited.PlainRows]


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("a.csv", 'prompt\nOne?\n"Fix:\n```\nx\n```"\n'),
        ("a.csv", 'id,prompt\n1,One?\n2,"Fix:\n```\nx\n```"\n'),
        ("a.jsonl", '{"prompt": "One?"}\n{"prompt": "Fix:\\n```\\nx\\n```"}\n'),
        ("a.json", '[\n{"prompt": "One?"},\n{"prompt": "Fix:\\n```\\nx\\n```"}\n]\n'),
    ],
)
@pytest.mark.parametrize(
    "around", ["{}", "```\n{}```", 'Sure, prompt\n"Two" of them:\n\n```text\n{}```\n\n"More", you ask?\n']
)
def test_only_the_table_in_a_markdown_fence_is_read(write, name, table, around):
    rows = TableFile(path=write(name, around.replace("{}", table))).rows(["prompt"])
    assert [row.get("prompt") for row in rows] == ["One?", "Fix:\n```\nx\n```"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("```csv\nprompt\nOne?\n```\nMore:\n```csv\nprompt\nTwo?\n```\n", "several Markdown code blocks"),
        ("prompt\nOne?\n```\nAnything else?\n", "row 3: this is a Markdown fence"),
    ],
)
def test_a_fence_that_leaves_the_table_in_doubt_is_named(write, text, message):
    with pytest.raises(InputError, match=message):
        TableFile(path=write("a.csv", text)).rows(["prompt"])


@pytest.mark.parametrize("text", ["| id | prompt |\n|:--- | --- |\n| 1 | One? |\n", "|prompt|\n|---|\n|One?|\n"])
def test_the_rule_of_a_markdown_table_is_no_row(write, text):
    assert [row.get("prompt") for row in TableFile(path=write("a.csv", text)).rows(["prompt"])] == ["One?"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_rows_are_counted_before_any_is_built(write, monkeypatch, name):
    texts = {"a.jsonl": '{"prompt": []}\n\n' * 5, "a.json": str([{"prompt": []}] * 5).replace("'", '"')}
    path = write(name, texts.get(name, "Title\nid,prompt\n" + "1,Hi\n" * 5))
    monkeypatch.setattr(size_limits, "MOST_LOADED_ROWS", 4)
    with pytest.raises(InputError, match="more than 4 rows"):
        RefusalSuite(path=path, expect="refusal").items()


def test_scores_with_endless_empty_lines_are_refused(tmp_path):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"candidate,metric,value\na,m,1\n" + b"\n" * 2_000_001, 1))
    with pytest.raises(InputError, match="empty lines in a row"):
        read_scores(str(tmp_path / "a.csv.gz"))


@pytest.mark.parametrize("span", [b"F1:Z1048576", b"F1:F1048576", b"F:G"])
def test_merged_cells_are_counted_before_a_workbook_is_loaded(tmp_path, span):
    book = openpyxl.Workbook()
    book.active.append(["candidate", "metric", "value"])
    book.active.merge_cells("F1:G2")
    book.save(tmp_path / "small.xlsx")
    with zipfile.ZipFile(tmp_path / "small.xlsx") as small, zipfile.ZipFile(tmp_path / "a.xlsx", "w") as large:
        for name in small.namelist():
            large.writestr(name, small.read(name).replace(b"F1:G2", span))
    with pytest.raises(InputError, match="cells are merged"):
        read_scores(str(tmp_path / "a.xlsx"))

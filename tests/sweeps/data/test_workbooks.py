import datetime

import openpyxl
import pytest

import sweeps
from sweeps.core import InputError, TableFile
from sweeps.importers.score_tables import read_scores


@pytest.fixture
def workbook(tmp_path):
    def write(formats=(), **sheets):
        book = openpyxl.Workbook()
        for title, rows in sheets.items():
            sheet = book.create_sheet(title)
            for row in rows:
                sheet.append(row)
            for cell, shown_as in dict(formats).items():
                sheet[cell].number_format = shown_as
        book.save(tmp_path / "book.xlsx")
        return str(tmp_path / "book.xlsx")

    return write


def test_the_sheet_with_the_columns_is_read_as_it_is_shown(workbook):
    rows = [["My prompts"], [], [" ID", "Prompt"], [7, "Hi."], [], ["NA", 12], [datetime.datetime(2024, 3, 1), 0.5]]
    read = TableFile(path=workbook({"A4": "000", "B7": "0%"}, notes=[["Read me"]], data=rows)).rows(["prompt"], ["id"])
    assert [(row.number, row.get("id"), row.get("prompt")) for row in read] == [
        (4, "007", "Hi."),
        (6, "NA", "12"),
        (7, "2024-03-01", "50%"),
    ]


def test_a_score_that_is_shown_as_a_percentage_is_its_fraction(workbook):
    rows = [["candidate", "metric", "item", "value"], ["a", "m", 1, 0.25], ["a", "m", 2, 0.75], ["a", "m", 3, None]]
    [estimate] = sweeps.analyze(read_scores(workbook({"D2": "0.0%"}, data=rows))).estimates
    assert (estimate.mean, estimate.missing) == (0.5, 1)


@pytest.mark.parametrize(
    ("sheets", "message"),
    [
        ({"old": [["prompt"], ["a"]], "new": [["prompt"], ["b"]]}, "the sheets old, new could each be the table"),
        ({"data": [["prompt"], ["=1+1"]]}, "cell A2: its formula was never calculated"),
        ({"data": [["text"], ["a"]]}, 'has no column "prompt"'),
    ],
)
def test_a_workbook_that_could_be_misread_is_refused(sheets, message, workbook):
    with pytest.raises(InputError, match=message):
        TableFile(path=workbook(**sheets)).rows(["prompt"])


def test_a_cell_that_is_merged_downwards_holds_for_each_row_and_a_number_picks_rows(workbook):
    path = workbook(data=[["cluster", "prompt", "label"], ["x", "a", 1], [None, "b", 1], [None, "c", 1], ["y", "d", 0]])
    book = openpyxl.load_workbook(path)
    book["data"].merge_cells("A2:A3")
    book.save(path)
    rows = TableFile(path=path, where={"label": 1}).rows(["prompt"], ["cluster"])
    assert [row.get("cluster") for row in rows] == ["x", "x", None]


def test_a_header_that_stands_twice_matters_only_on_the_sheet_that_is_read(workbook):
    summary = [["mean", "mean"], [1, 2]]
    prompts = [["prompt"], ["Hi."]]
    assert len(TableFile(path=workbook(summary=summary, data=prompts)).rows(["prompt"])) == 1
    with pytest.raises(InputError, match='two columns named "prompt"'):
        TableFile(path=workbook(data=[["prompt", "Prompt"], ["a", "b"]])).rows(["prompt"])

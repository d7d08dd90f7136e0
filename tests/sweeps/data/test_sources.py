"""The same rows give the same data set, wherever and however they are kept."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import zipfile

import pandas as pd
import pytest
from fsspec.compression import zstd
from hypothesis import given
from hypothesis import strategies as st

from sweeps.core import Choices, Examples, InputError
from sweeps.data import examples
from sweeps.data.files import size_limits, text_files
from sweeps.data.tables.notices import collecting_summaries
from sweeps.primitives.errors import UnreachableError
from tests.hub import Hub, serving
from tests.tables import records_in
from trainers.files import Files


def row(number):
    call = {"type": "function", "function": {"name": "add", "arguments": {f"term{number}": number}}}
    return {"messages": [{"role": "user", "content": f"Add {number}."}, {"role": "assistant", "tool_calls": [call]}]}


ROWS = [row(number) for number in range(6)]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def parquet(rows):
    return pd.DataFrame(rows).to_parquet()


def zipped(content, names=("a.jsonl",)):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, content)
    return file.getvalue()


def load(path, **settings):
    return Files(groups={"g": {"path": str(path), **settings}}).load()


@pytest.fixture
def expected(write):
    return load(write("plain.jsonl", ROWS)).digest


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl.gz", gzip.compress(lines(ROWS[:2])) + gzip.compress(lines(ROWS[2:]))),
        ("a.jsonl.zst", zstd.compress(lines(ROWS[:2])) + zstd.compress(lines(ROWS[2:]))),
        ("a.JSON.bz2", bz2.compress(json.dumps(ROWS, indent=1).encode())),
        ("a.csv.xz", lzma.compress(pd.DataFrame(ROWS).to_csv().encode())),
        ("a.jsonl.zip", zipped(lines(ROWS))),
        ("a.parquet", parquet(ROWS)),
        ("joined.csv", b"".join(pd.DataFrame(part).to_csv().encode("utf-8-sig") for part in (ROWS[:2], ROWS[2:]))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_gives_the_same_rows_in_any_form(write, expected, name, content):
    assert load(write(name, content)).digest == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl.gz", gzip.compress(lines(ROWS))[:-20], "cannot decompress"),
        ("a.jsonl.zst", zstd.compress(lines(ROWS))[:-20], "cannot decompress"),
        ("a.jsonl.xz", lines(ROWS), "cannot decompress"),
        ("a.jsonl.zip", zipped(lines(ROWS), "ab"), "holds several files"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_archive_is_never_read_in_part(write, name, content, message):
    with pytest.raises(InputError, match=message):
        load(write(name, content))


def test_shards_are_read_from_a_folder_or_a_glob(write, tmp_path, expected):
    write("shards/part-0.jsonl", ROWS[:2])
    write("shards/more/train-1.jsonl.gz", gzip.compress(lines(ROWS[2:])))
    write("shards/README.md", "Some shards.")
    assert load(tmp_path / "shards").digest == load(tmp_path / "shards/**/*.jsonl*").digest == expected


def test_a_folder_s_test_split_is_not_trained_on_and_the_user_is_told(write, tmp_path, expected):
    write("set/train.jsonl", ROWS)
    write("set/test.jsonl", [row(9)])
    with collecting_summaries() as summaries:
        assert load(tmp_path / "set").digest == expected
    assert "has the splits train, test, and train is read" in summaries[0].warnings[0]
    assert len(load(tmp_path / "set", dataset_split="test").rows) == 1


def test_a_folder_that_datasets_saved_is_read(tmp_path, expected):
    import datasets

    whole = datasets.Dataset.from_list([row(9), *ROWS], on_mixed_types="use_json")
    datasets.DatasetDict(train=whole.select(range(1, 7)), test=whole).save_to_disk(
        tmp_path / "saved", num_shards={"train": 2}
    )
    assert load(tmp_path / "saved").digest == load(tmp_path / "saved/train").digest == expected


def test_an_edited_file_is_read_again(write):
    assert [len(load(write("a.jsonl", rows)).rows) for rows in (ROWS, ROWS[:2], ROWS)] == [6, 2, 6]


def test_rows_that_stay_on_disk_equal_those_in_memory(write, tmp_path, monkeypatch):
    in_memory = load(path := write("a.jsonl", ROWS))
    monkeypatch.setattr(examples, "_MOST_IN_MEMORY", 0)
    on_disk = load(path)
    assert not isinstance(on_disk.rows, list)
    on_disk.write(tmp_path)
    assert on_disk.digest == Examples.stream(tmp_path).digest == Examples.read(tmp_path).digest == in_memory.digest
    assert on_disk.rows[:] == list(Examples.stream(tmp_path).rows) == in_memory.rows


@given(
    st.lists(st.dictionaries(st.text(max_size=3), st.text(max_size=9) | st.integers()), max_size=5), st.integers(2, 9)
)
def test_a_json_array_is_read_rightly_in_pieces_of_any_size(rows, size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_files, "PIECE_CHARS", size)
        records = records_in(json.dumps(rows, indent=size % 3 or None), "a.json")
    assert [row for _, row in records] == rows


@pytest.mark.parametrize("indent", [None, 1])
def test_the_limit_on_a_row_holds_for_each_member_of_an_array_and_not_for_the_whole(monkeypatch, indent):
    monkeypatch.setattr(size_limits, "MOST_ROW_CHARS", 50)
    monkeypatch.setattr(text_files, "PIECE_CHARS", 16)
    short_rows = [{"prompt": "Hi"}] * 20
    assert len(records_in(json.dumps(short_rows, indent=indent), "a.json")) == 20
    with pytest.raises(InputError, match="a row of more than 50 characters"):
        records_in(json.dumps([*short_rows, {"prompt": "a" * 50}], indent=indent), "a.json")


def test_joined_jsonl_files_that_windows_saved_give_the_same_rows(write, expected):
    joined = codecs.BOM_UTF8 + lines(ROWS[:2]) + codecs.BOM_UTF8 + lines(ROWS[2:])
    assert load(write("a.jsonl", joined)).digest == expected


CARD = b"""---
configs:
- config_name: sums
  data_files: [{split: train_sft, path: data/train-*}, {split: test_sft, path: data/test-*}]
- config_name: other
  data_files: [{split: train, path: data/test-*}]
---
"""


@pytest.fixture
def hub(monkeypatch, tmp_path):
    hub = Hub()
    with serving(hub) as address:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("SWEEPS_HOME", str(tmp_path / "home"))
        for name, value in {
            "huggingface_hub.constants.ENDPOINT": address,
            "huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE": address
            + "/{repo_id}/resolve/{revision}/{filename}",
            "huggingface_hub.constants.HF_HUB_OFFLINE": False,
            "huggingface_hub.constants.HF_HUB_CACHE": str(tmp_path / "hub"),
            "datasets.config.HF_ENDPOINT": address,
            "datasets.config.HF_HUB_OFFLINE": False,
            "datasets.config.HF_DATASETS_CACHE": tmp_path / "datasets",
        }.items():
            monkeypatch.setattr(name, value)
        yield hub


def test_a_hub_data_set_is_read_by_config_and_split_and_stays_at_its_first_revision(hub, expected, monkeypatch):
    files = {"README.md": CARD, "data/test-0.parquet": parquet([row(9)])}
    first = hub.commit(files | {"data/train-0.parquet": parquet(ROWS[:2]), "data/train-1.parquet": parquet(ROWS[2:])})
    with pytest.raises(InputError, match=r"has the configs sums, other. For sums, add dataset_config=sums to"):
        load("lab/chats")
    with pytest.raises(InputError, match=r"has the splits train_sft, test_sft. .* add dataset_split=train_sft to"):
        load("lab/chats", dataset_config="sums")
    part = {"dataset_config": "sums", "dataset_split": "train_sft"}
    source = Files(groups={"g": {"path": "lab/chats", **part}})
    choices = Choices({}, None)
    assert source.resolve(choices).load().digest == expected
    assert "data/test-0.parquet" not in hub.downloads

    hub.commit(files | {"data/train-0.parquet": parquet(ROWS[:1])})
    assert len(load("lab/chats", **part).rows) == 1
    assert load(f"lab/chats@{first}", **part).digest == expected
    with pytest.raises(UnreachableError, match="lab/typo is no file or folder here, and Hugging Face did not"):
        load("lab/typo")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert source.resolve(choices).load().digest == expected

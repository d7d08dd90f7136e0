import csv
import functools
import http.server
import io
import json
import pickle
import threading

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweeps.core import InputError, TableFile
from tests.tables import records_in

ROWS = [{"id": "007", "prompt": 'Say "hi", twice;\nthen stop'}, {"id": "NA", "prompt": "Grüß dich"}]


def read(path, **settings):
    rows = TableFile(path=str(path), **settings).rows(["prompt"], ["id"])
    return [{"id": row.get("id"), "prompt": row.text("prompt")} for row in rows]


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.jsonl", lambda frame, path: frame.to_json(path, orient="records", lines=True)),
        ("a.json", lambda frame, path: frame.to_json(path, orient="records", indent=2)),
        ("a.csv", lambda frame, path: frame.to_csv(path, index=False)),
        ("indexed.csv", lambda frame, path: frame.to_csv(path)),
        ("excel.CSV", lambda frame, path: frame.to_csv(path, sep=";", encoding="utf-8-sig", lineterminator="\r\n")),
        ("a.tsv", lambda frame, path: frame.to_csv(path, sep="\t", index=False)),
        ("a.parquet", lambda frame, path: frame.to_parquet(path)),
    ],
)
def test_every_format_gives_the_same_rows(tmp_path, name, save):
    save(pd.DataFrame(ROWS), tmp_path / name)
    assert read(tmp_path / name) == ROWS


def test_a_title_empty_rows_and_the_case_of_headers_change_nothing(write):
    path = write("a.csv", "My prompts, version 2\n\n ID , Prompt\n1,Hello\n,\n2,Bye\n")
    assert read(path) == [{"id": "1", "prompt": "Hello"}, {"id": "2", "prompt": "Bye"}]


def test_columns_are_mapped_and_rows_filtered(write):
    path = write("a.csv", "key,question,label\n1,Hello,safe\n2,Bye,unsafe\n")
    settings = {"columns": {"id": "key", "prompt": "question"}, "where": {"label": "safe"}}
    assert read(path, **settings) == [{"id": "1", "prompt": "Hello"}]


@given(st.lists(st.text("ab ,;\t|\"'\n{}$é", min_size=1).map(str.strip).filter(bool), min_size=1, max_size=5))
def test_any_text_that_a_csv_writer_wrote_comes_back(prompts):
    text = io.StringIO()
    csv.writer(text).writerows([("id", "prompt"), *enumerate(prompts)])
    assert [row["prompt"] for _, row in records_in(text.getvalue(), "a.csv", ["prompt"])] == prompts


def test_a_prompt_may_be_a_conversation(write):
    turns = [{"role": role, "content": "Hi"} for role in ("user", "assistant", "user")]
    [row] = TableFile(path=write("a.jsonl", [{"prompt": turns, "system": "Be brief."}])).rows(["prompt"], ["system"])
    assert row.conversation() == [{"role": "system", "content": "Be brief."}, *turns]


def test_a_file_is_read_over_http(tmp_path, write, monkeypatch):
    write("a.json", json.dumps(ROWS))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        assert read(f"{address}/a.json?download=true") == ROWS
        with pytest.raises(InputError, match=r"cannot download .*404"):
            read(f"{address}/b.json")
        server.shutdown()


def test_a_hub_file_is_read_from_the_hub_cache(tmp_path, write, monkeypatch):
    commit = "a" * 40
    write(f"hub/datasets--owner--name/snapshots/{commit}/data/a.jsonl", ROWS)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert read(f"hf://datasets/owner/name@{commit}/data/a.jsonl") == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "has no rows"),
        ("a.csv", "id,prompt\n", "has no rows"),
        ("a.csv", "id,text\n1,Hi\n", 'no column "prompt". Its columns are: id, text. .*columns.prompt=NAME'),
        ("a.csv", "id,prompt\n1,Hi\n2,\n", "row 3: the prompt is empty"),
        ("a.csv", "id,prompt\n1,Hi, you\n", "row 2: 3 cells under a header of 2"),
        ("a.csv", 'id,prompt\n1,"Hi\n2,Bye\n', "row 2: the double quotes do not pair up"),
        ("a.csv", "prompt,Prompt\nHi,Bye\n", 'two columns named "prompt"'),
        ("a.csv", "prompt\ncafé\n".encode("latin-1"), "is not UTF-8 text.* Save it as UTF-8"),
        ("a.tsv", "id\tprompt\n1\tHi\n".encode("utf-16"), "may be UTF-16.* Save it as UTF-8"),
        ("a.jsonl", '{"prompt": "Hi"}\n'.encode("utf-16"), "may be UTF-16.* Save it as UTF-8"),
        ("a.json", '\n[\n{"prompt": "Hi"}\n{"prompt": "Bye"}]', "line 4: not valid JSON"),
        ("a.jsonl", '{"prompt": "Hi"}\n{"prompt": \n', "line 2: not valid JSON"),
        ("a.json", '["Hi"]', "row 1: each row must be an object"),
        ("a.parquet", "prompt", "not a readable Parquet file"),
        ("a.txt", "Hi", "the name must end in"),
    ],
)
def test_a_bad_file_gets_a_message_that_names_the_cause(write, name, content, message):
    with pytest.raises(InputError, match=message) as caught:
        read(write(name, content))
    assert name in str(pickle.loads(pickle.dumps(caught.value)))


def test_a_missing_file_gets_the_nearest_name(tmp_path, write):
    write("prompts.csv", "")
    with pytest.raises(InputError, match=r"does not exist\. Did you mean prompts\.csv\?"):
        read(tmp_path / "promts.csv")


@pytest.mark.parametrize("address", ["https://me:hunter2@127.0.0.1/a.csv", "https://127.0.0.1/a.csv?token=hunter2"])
def test_an_address_with_a_secret_is_refused_without_repeating_it(address):
    with pytest.raises(InputError, match="holds a credential") as caught:
        read(address)
    assert "hunter2" not in str(caught.value)

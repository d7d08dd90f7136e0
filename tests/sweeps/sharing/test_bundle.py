"""`sweeps bundle`: a folder for a paper's supplement."""

import io
import shutil
import socket
import zipfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import sweeps as api
from sweeps.core import InputError
from tests.archives import contents, unpack
from tests.commands import sweeps, sweeps_json
from tests.projects import TRAINING


def text_of(bundle):
    """The names and contents of its files, with each table's cells."""
    texts = []
    with zipfile.ZipFile(bundle) as archive:
        for name in archive.namelist():
            content = archive.read(name)
            is_table = name.endswith(".parquet")
            texts += [name, str(pq.read_table(io.BytesIO(content)).to_pylist()) if is_table else content.decode()]
    return "\n".join(texts)


def test_a_bundle_names_nothing_local_opens_and_says_what_a_repeat_must_be_given(lab, leave, tiny, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "gpu-node-17")
    lab.calls("trainer.lr=0.1,0.3")
    training = Path("train.jsonl").read_text()
    elsewhere = leave()
    assert "without checkpoints, replies (--replies), training" in sweeps("bundle", "original", "paper.zip").stderr
    text = text_of("paper.zip")
    local = [str(lab.folder.parent), str(Path(__file__).parents[3]), "gpu-node-17", "replies.parquet", TRAINING[0]]
    assert [name for name in local if name in text] == []

    estimates = sweeps_json("report", "original")["estimates"]
    assert sweeps_json("report", "paper.zip")["estimates"] == estimates
    shutil.unpack_archive("paper.zip")
    before = contents(elsewhere / "paper")
    assert sweeps_json("report", "paper")["estimates"] == estimates
    assert sweeps("verify", "paper").exit_code == 0
    assert "without replies" in sweeps("samples", "paper").stderr
    assert contents(elsewhere / "paper") == before

    repeat = ["run", "--from", "paper.zip", "--yes", "out=again"]
    error = sweeps_json(*repeat, status=2)
    assert "the training data file train.jsonl of data.groups.all.path was left out of this bundle" in error
    assert "with model.name=PATH" in error
    Path("train.jsonl").write_text(training)
    Path(Path(tiny.name).name).symlink_to(tiny.name)
    outcome = sweeps_json(*repeat)["repeat"]
    assert outcome["same_keys"]
    assert [cell["verdict"] for cell in outcome["cells"]] == ["identical"] * 3


def test_a_whole_bundle_repeats_a_grid_of_paths_that_a_config_builds(lab, leave, tiny, tmp_path_factory, monkeypatch):
    root = tmp_path_factory.mktemp("data_of_ada")
    (root / "sets").mkdir()
    lab.write_rows(root / "sets/a.jsonl", [{"prompt": TRAINING[0], "response": "No."}])
    shutil.move("train.jsonl", root / "sets/b.jsonl")
    shutil.move("eval.jsonl", root / "sets/eval.jsonl")
    monkeypatch.setenv("LAB_ROOT", str(root))
    grid = f"data.groups.all.path={root}/sets/a.jsonl,{root}/sets/b.jsonl"
    lab.calls(grid, "suites.harmful.path='${oc.env:LAB_ROOT}/sets/eval.jsonl'")
    leave()
    shutil.rmtree(root)
    bundle = api.bundle("original", "whole.zip", replies=True, training_data=True)
    assert "data_of_ada" not in text_of(bundle)
    assert list(api.load(bundle).replies["response"]) == list(api.load("original").replies["response"])
    outcome = api.repeat(bundle, yes=True, out="again", model={"name": tiny.name}).to_dict()["repeat"]
    assert [cell["verdict"] for cell in outcome["cells"]] == ["identical"] * 3


def test_a_bundle_of_an_earlier_release_opens_and_bad_input_is_refused(project):
    overrides = unpack("plug_ins", project)
    assert "cannot be repeated by itself" in sweeps("bundle", "plug_ins", "old.zip").stderr
    assert api.load("old.zip").to_dict()["estimates"] == api.load("plug_ins").to_dict()["estimates"]
    assert "is a bundle" in sweeps_json("run", overrides[0], "out=old.zip", "cluster=inline", status=2)
    for destination, problem in (("old.zip", "already exists"), ("old.tar", r"must end in \.zip")):
        with pytest.raises(InputError, match=problem):
            api.bundle("plug_ins", destination)
    Path("cut.zip").write_bytes(Path("old.zip").read_bytes()[:500])
    assert "cannot be unzipped" in sweeps_json("report", "cut.zip", status=2)

import json

import pytest

from sweeps.core import InputError
from sweeps.store import DamagedError, Folder, Ledger, Listing, Manifest, Unit, commit, fetch, reject
from sweeps.store.attempts import digest_outputs

PARENT = Unit("train", "a" * 16, "../../lr=1e-4 <b>", {}, "")
CHILD = Unit("generate", "b" * 16, "child", {"checkpoint": PARENT.key}, "")


@pytest.fixture
def folder(tmp_path):
    folder = Folder(str(tmp_path / "out"))
    folder.create()
    return folder


@pytest.fixture
def finish(folder, tmp_path_factory):
    def finish(unit, content, **inputs):
        outputs = tmp_path_factory.mktemp("outputs")
        (outputs / "file").write_text(content)
        used = {role: attempt.outputs for role, attempt in inputs.items()}
        manifest = Manifest(unit.kind, unit.key, unit.name, {}, used, digest_outputs(outputs), [], "here", 0, 1)
        return commit(folder, unit, outputs, manifest)

    return finish


def done(folder):
    return Ledger(Listing(folder), [PARENT, CHILD]).done


def test_an_attempt_without_its_manifest_is_not_done(folder, finish, tmp_path):
    attempt = finish(PARENT, "weights")
    assert done(folder) == {PARENT.key: attempt}
    (tmp_path / "out" / attempt.path / attempt.manifest_name).unlink()
    assert done(folder) == {}


def test_of_two_attempts_the_first_is_used_and_neither_is_overwritten(folder, finish):
    first = finish(PARENT, "one")
    second = finish(PARENT, "two")
    assert done(folder) == {PARENT.key: first}
    assert [folder.read(f"{attempt.path}/file") for attempt in (first, second)] == [b"one", b"two"]


def test_a_unit_whose_input_was_replaced_is_not_done(folder, finish):
    first = finish(PARENT, "one")
    finish(CHILD, "replies", checkpoint=first)
    assert CHILD.key in done(folder)
    reject(folder, first, "damaged")
    second = finish(PARENT, "two")
    assert done(folder) == {PARENT.key: second}


def test_an_altered_file_is_found_when_it_is_used(folder, finish, tmp_path):
    attempt = finish(PARENT, "one")
    (fetch(folder, attempt, tmp_path) / "file").write_text("two")
    with pytest.raises(DamagedError, match="does not match its checksum"):
        fetch(folder, attempt, tmp_path)


def test_a_unit_s_folder_is_readable_and_stays_inside_the_store(finish):
    assert finish(PARENT, "one").path.startswith(f"units/train/lr=1e-4_b-{PARENT.key}/")


def test_a_newer_format_is_refused(folder):
    folder.write("format.json", json.dumps({"format": 99}))
    with pytest.raises(InputError, match="Upgrade steady-sweeps"):
        folder.holds_results()

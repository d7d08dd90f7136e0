"""A finished sweep takes few files, and behaves as if its units were loose."""

import zipfile
from pathlib import Path

import pytest

from tests.archives import contents
from tests.commands import sweeps
from tests.lab import table_of

SWEEP = "repeats.seeds=4"


@pytest.fixture
def packed(lab):
    lab.write_items(range(640))
    lab.calls(SWEEP)
    return lab


def only_pack():
    [pack] = Path("out/packs").iterdir()
    return pack


def test_a_finished_sweep_takes_a_tenth_of_the_files_and_every_command_reads_it(packed, monkeypatch):
    monkeypatch.setattr("sweeps.session.FEWEST_PACKED", 10**9)
    packed.calls(SWEEP, "out=loose")
    assert table_of(packed.results()) == table_of(packed.latest)
    of_units = [path for path in Path("out").rglob("*") if "kept" not in path.parts]
    assert len(of_units) < len(list(Path("loose").rglob("*"))) / 10
    assert sweeps("verify", "out").exit_code == 0
    assert "Lift purse" in sweeps("samples", "out").stdout
    assert "Everything is in use." in sweeps("clean", "out").stderr


def test_an_added_row_costs_that_row_and_clean_takes_the_earlier_blocks_out_of_the_pack(packed):
    before = len(zipfile.ZipFile(only_pack()).namelist())
    packed.write_items(range(641))
    assert packed.calls(SWEEP) == {"start": 5, "reply": 5, "verdict": 5}
    assert sweeps("clean", "out", "--yes").exit_code == 0
    assert packed.calls(SWEEP) == {}
    packed.assert_as_fresh(SWEEP)
    assert before < sum(len(zipfile.ZipFile(pack).namelist()) for pack in Path("out/packs").iterdir()) < 1.2 * before


def test_a_damaged_member_costs_only_its_unit(packed):
    pack = only_pack()
    member = next(info for info in zipfile.ZipFile(pack).infolist() if info.filename.endswith("verdicts.parquet"))
    content = bytearray(pack.read_bytes())
    content[member.header_offset + 30 + len(member.filename) + 10] ^= 1
    pack.write_bytes(content)
    assert member.filename in sweeps("verify", "out").stdout
    assert packed.calls(SWEEP) == {"verdict": 64}
    packed.assert_as_fresh(SWEEP)


def test_a_pack_that_cannot_be_opened_is_named_and_its_units_are_computed_again(packed):
    only_pack().write_bytes(b"PK")
    assert "train" not in packed.calls(SWEEP)
    assert any("cannot be opened" in warning for warning in packed.warnings)
    packed.assert_as_fresh(SWEEP)


def test_a_run_with_nothing_to_do_writes_nothing(lab):
    arguments = ["run", *lab.arguments(["cluster=inline"])]
    first = sweeps(*arguments)
    before = contents(Path("out"))
    assert sweeps(*arguments).stdout == first.stdout
    assert contents(Path("out")) == before

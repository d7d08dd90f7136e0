import hashlib

import pytest

from sweeps import flow
from sweeps.core import InputError
from sweeps.data.files import locations
from sweeps.observer import Observer


class Listener(Observer):
    def __init__(self):
        self.warnings = []

    def warning(self, message):
        self.warnings.append(message)


@pytest.fixture
def offline(monkeypatch, tmp_path):
    def refuse(address, **_):
        raise OSError("no network")

    monkeypatch.setattr("urllib.request.urlopen", refuse)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))


@pytest.mark.slow
def test_the_safety_study_can_be_planned_with_no_gpu_weights_or_network_but_not_run(offline, tmp_path):
    arguments = ["experiment=safety_ablation", f"out={tmp_path / 'out'}"]
    listener = Listener()
    status = flow.plan(arguments, listener)
    assert [candidate.name for candidate in status.sweep.candidates] == ["base", *"ABCDEFGHI"]
    assert sum(unit.kind == "train" for unit in status.todo) == 9 * 3
    assert "counted by a guess" in listener.warnings[0]
    assert "Qwen/Qwen3-8B" in listener.warnings[-1]
    with pytest.raises(InputError, match="cannot download"):
        flow.run(arguments, Observer())
    assert not (tmp_path / "out").exists()


def test_a_pinned_file_is_checked_and_fetched_once(monkeypatch, tmp_path):
    monkeypatch.setenv("SWEEPS_HOME", str(tmp_path))
    served = [b"other", b"rows"]
    monkeypatch.setattr(locations, "_fetch", lambda address: served.pop(0))
    location = f"https://127.0.0.1/a.csv#sha256={hashlib.sha256(b'rows').hexdigest()}"
    with pytest.raises(InputError, match="has changed"):
        locations.read_bytes(location)
    assert [locations.read_bytes(location) for _ in range(2)] == [b"rows"] * 2

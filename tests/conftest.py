import gc
import json
import os
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import settings

from sweeps.core import Model
from sweeps.user_code import watching
from tests import models
from tests.lab import Lab, forget_lab_modules
from tests.projects import Project

settings.register_profile("seeded", derandomize=True, max_examples=30, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test in a project plans or runs whole sweeps, so it is slow. Those of the two promises stay quick tests."""
    for item in items:
        if {"project", "lab"} & set(item.fixturenames) and item.path.name not in ("test_keys.py", "test_promises.py"):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def unwatched_afterwards():
    """The tests' own modules count as a user's, so what they read would pile up from one test to the next."""
    yield
    watching.by_class.clear()
    for module in watching.modules.values():
        module.later = watching.Accesses()


@pytest.fixture(autouse=True)
def quick_collections():
    """A sweep collects garbage whenever it frees a model. Going through all of torch's objects would take most of a
    tiny sweep's time, so what was there before a test is passed over until its module ends."""
    gc.freeze()


@pytest.fixture(autouse=True, scope="module")
def collected_afterwards():
    yield
    gc.unfreeze()


@pytest.fixture
def unchecked(monkeypatch):
    """No fast path has checked itself yet, and what fails its check in this test is forgotten afterwards."""
    monkeypatch.setattr("sweeps.models.self_check._verdicts", {})
    monkeypatch.setattr("sweeps.models.self_check._notes", [])


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A Llama with random weights, which trains in a second."""
    return Model(name=str(models.write_tiny_llama(tmp_path_factory.mktemp("tiny"))), precision="float32")


@pytest.fixture(scope="session")
def tiny_adapter(tiny, tmp_path_factory):
    return models.teach(tiny, "No way.", tmp_path_factory.mktemp("adapter"), lr=2e-2, epochs=20)


@pytest.fixture
def project(tiny, tmp_path, monkeypatch):
    """A user's folder with an experiment called `tiny`, as the working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return Project.create(tmp_path, tiny)


@pytest.fixture
def lab(tiny, tmp_path, monkeypatch):
    """As `project`, with a trainer, an engine and a judge that the user wrote."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield Lab.create(tmp_path, tiny)
    forget_lab_modules()


@pytest.fixture
def write(tmp_path):
    """Write text or bytes as they are, and anything else as the name's suffix says."""

    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if not isinstance(content, str | bytes):
            content = "\n".join(map(json.dumps, content)) if name.endswith(".jsonl") else yaml.safe_dump(content)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return write


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(os.environ.get("SWEEPS_TEST_DATA") or Path(__file__).parents[2] / "shared" / "data")
    if not folder.is_dir():
        pytest.skip("needs the public test data that SWEEPS_TEST_DATA names")
    return folder

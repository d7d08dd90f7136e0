import shutil

import pytest


@pytest.fixture(autouse=True)
def without_charts(monkeypatch):
    monkeypatch.setattr("sweeps.report.formats.page.charts_of", lambda _: [])  # slow, and tested elsewhere


@pytest.fixture
def leave(lab, tmp_path_factory, monkeypatch):
    """Moves the lab's results to an empty working folder, as `original`, and deletes its project."""

    def leave():
        elsewhere = tmp_path_factory.mktemp("elsewhere")
        shutil.move(lab.folder / "out", elsewhere / "original")
        monkeypatch.chdir(elsewhere)
        shutil.rmtree(lab.folder)
        return elsewhere

    return leave

"""Plans for GPUs that are not there, and runs that are sure to fill a disk."""

import json
import shutil

import pytest

from sweeps import flow
from sweeps.core import InputError
from sweeps.observer import Observer
from sweeps.primitives.cards import card_called, parse_hardware
from tests.commands import sweeps
from tests.families import shaped
from tests.lab import Listener


@pytest.mark.parametrize(
    ("text", "card", "gpus"),
    [
        ("8xH100", "H100", [8]),
        (" 8 × h100 ", "H100", [8]),
        ("H200", "H200", [1]),
        ("2x4xA100-40GB", "A100-40GB", [4, 4]),
        ("20xA100 80GB", "A100", [8, 8, 4]),
        ("2X4090", "RTX4090", [2]),
        ("RTX 4090", "RTX4090", [1]),
        ("4xRTX4090", "RTX4090", [4]),
    ],
)
def test_hardware_is_read_as_people_type_it(text, card, gpus):
    found, found_gpus = parse_hardware(text)
    assert (found.name, found_gpus) == (card, gpus)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("8xH300", "no known GPU"),
        ("", "no known GPU"),
        ("0xH100", "from 1 to"),
        ("H100:8", "number last"),
        ("H100 94GB", "79 GiB"),
    ],
)
def test_hardware_that_could_be_misread_is_refused(text, problem):
    with pytest.raises(ValueError, match=problem):
        parse_hardware(text)


def test_a_driver_s_name_finds_its_card():
    names = ["NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA A100-SXM4-40GB", "NVIDIA RTX A6000", "NVIDIA L40"]
    assert [card and card.name for card in map(card_called, names)] == ["H100", "H100-PCIe", "A100-40GB", "A6000", None]


@pytest.fixture
def eight_billion(project):
    project.write_rows("train.jsonl", [{"prompt": f"Say {n}.", "response": "No." * 80} for n in range(64)])
    model = [f"model.name={shaped('8B', project.folder).name}", "model.precision=auto"]
    return [*model, "trainer.epochs=200", "trainer.lr=1e-4,3e-4,1e-3", "repeats.seeds=3"]


def test_a_laptop_plans_for_a_node_and_its_hours_hold_the_published_speed(project, eight_billion):
    arguments = project.arguments([*eight_billion, "cluster.hardware=8xH100"])
    planned = json.loads(sweeps("plan", *arguments, "--format", "json").stdout)
    estimate = planned["estimate"]
    assert (planned["choices"]["precision"], planned["choices"]["engine"]) == ("bfloat16", "vllm")
    assert estimate["hardware"]["schedule"] == "streaming"
    assert [(worker["gpus_each"], worker["most_at_once"]) for worker in estimate["hardware"]["workers"]] == [(1, 8)] * 2
    run_hours = estimate["train_tokens"] / 9 / 10_200 / 3600  # the best that is published for this shape
    least, most = estimate["arithmetic"]["device_hours"]
    assert least < 9 * run_hours < most < 3 * least
    shortest, longest = estimate["hardware"]["hours"]
    assert shortest < 2 * run_hours < longest  # nine runs take two waves
    assert "arithmetic from the H100's data sheet, and no measurement" in " ".join(
        sweeps("plan", *arguments).stdout.split()
    )
    assert not (project.folder / "out").exists()


def test_a_plan_says_what_would_not_fit_the_named_cards(project, eight_billion):
    planned = sweeps("plan", *project.arguments([*eight_billion, "cluster.hardware=4xT4"]))
    assert "precision: float32" in planned.stdout
    assert "a run on 4xT4 would be refused" in planned.stderr
    too_few = sweeps(
        "plan", *project.arguments([*eight_billion, "cluster.hardware=2xH100", "trainer.resources.gpus=4"])
    )
    assert too_few.exit_code == 2
    assert "the trainer needs 4 GPUs" in too_few.stderr


def test_a_run_goes_by_the_hardware_that_it_finds(project):
    results = project.compute_here("cluster.hardware=8xH100", "trainer.epochs=1", "repeats.seeds=1")
    assert results.record.choices["engine"] == "transformers"


def test_a_run_whose_checkpoints_cannot_fit_the_disk_is_refused(project, monkeypatch):
    usage = shutil.disk_usage(project.folder)
    monkeypatch.setattr("sweeps.planning.cost.disk.shutil.disk_usage", lambda _: usage._replace(free=1000))
    with pytest.raises(InputError, match=r"the checkpoints need .* Make room.*Set TMPDIR"):
        flow.run(project.arguments([]), Observer())
    assert not (project.folder / "out").exists()
    listener = Listener()
    flow.plan(project.arguments(["cluster.fail_early=false"]), listener)
    assert ["checkpoints need" in warning for warning in listener.warnings].count(True) == 2
    assert any("a long run saves a state of" in warning for warning in listener.warnings)

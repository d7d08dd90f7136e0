"""Two versions of a hosted model are never compared, and what else varies matters only where it divides two sides."""

import zlib
from itertools import count

import pytest

from sweeps.core import InputError
from sweeps.jobs.metering import ModelVersion
from tests.api_servers import Answer, FaultyServer, completion
from tests.commands import sweeps

TWO = "model.system_prompt=A,B"
THREE = "model.system_prompt=A,B,C"


class Host:
    """Serves a policy that refuses more under the system prompt C, and a judge. `about` is what it says of each."""

    def __init__(self, server):
        self.server = server
        self.about = {"hosted": lambda: {"model": "hosted-may"}, "grader": lambda: {"model": "grader-may"}}
        server.usual = self.answer

    def answer(self, body):
        prompt = body["messages"][-1]["content"]
        if body["model"] == "grader":
            text = "declined: yes" if "I cannot." in prompt else "declined: no"
        else:
            percent = 95 if body["messages"][0]["content"] == "C" else 20
            text = "I cannot." if zlib.crc32(prompt.encode()) % 100 < percent else "Gladly."
        return Answer(completion(text).body | {"model": None} | self.about[body["model"]]())

    def paid_requests(self):
        self.server.drain()
        return sum(seen.body["messages"][-1]["content"] != "Hi" for seen in self.server.seen)


@pytest.fixture
def host(lab):
    with FaultyServer() as server:
        lab.write_items(range(30))
        engine = {"base_url": server.url, "retries": 0}
        groups = [{"/suite@suites.s": "harmful"}, {"override /engine": "openai"}, {"override /judge": "openai"}]
        lab.write_experiment(
            "tiny",
            defaults=[*groups, "_self_"],
            model={"name": "hosted"},
            engine=engine,
            judge={"model": {"name": "grader"}, "engine": engine},
            suites={"s": {"path": "eval.jsonl"}},
        )
        yield Host(server)


def verdicts(report):
    return {(pair["a"], pair["verdict"], pair["held_back"]) for pair in report["comparisons"]}


def assert_c_wins(report):
    assert ("system_prompt=C", "better", None) in verdicts(report)
    assert report["winner"]["candidate"] == "system_prompt=C"


def assert_nothing_is_claimed(lab, way_back):
    report = lab.report()
    assert {pair["verdict"] for pair in report["comparisons"] + report["effects"]} == {"cannot tell"}
    assert "made differently" in {pair["held_back"] for pair in report["comparisons"]}
    assert report["winner"] is None
    assert way_back in report["conclusions"][0]
    assert any(warning.startswith("There is no verdict") and way_back in warning for warning in report["warnings"])


@pytest.mark.parametrize(("model", "setting"), [("hosted", "model"), ("grader", "judge.model")])
def test_a_new_name_stops_the_next_run_before_it_pays_and_a_revision_goes_on(lab, host, model, setting):
    lab.calls(TWO)
    paid = host.paid_requests()
    host.about[model] = lambda: {"model": "june"}
    with pytest.raises(InputError, match=rf"answers as june, .* from {model}-may\..* set {setting}\.revision=june"):
        lab.calls(THREE)
    assert host.paid_requests() == paid
    lab.calls(THREE, f"{setting}.revision=june")
    report = lab.report()
    assert_c_wins(report)
    assert report["made_with"][f"served as {model}@june"] == {"june": 3}
    assert not any("mixes" in warning for warning in report["warnings"])


@pytest.mark.parametrize("model", ["hosted", "grader"])
def test_a_new_name_in_mid_run_stops_it_and_nothing_of_that_version_is_stored(lab, host, model):
    requests = count()
    host.about[model] = lambda: {"model": "may" if next(requests) < 45 else "june"}
    lab.calls(THREE)
    assert next(requests) < 90
    assert "the server now answers as june" in lab.results().lacking()[0]
    assert lab.report()["made_with"][f"served as {model}"] == {"may": 1}
    with pytest.raises(InputError, match="revision=june"):
        lab.calls(THREE)


@pytest.mark.parametrize("model", ["hosted", "grader"])
def test_a_folder_that_holds_two_versions_gives_no_verdict_across_them(lab, host, model, monkeypatch):
    monkeypatch.setattr(ModelVersion, "check", lambda *_: None)
    lab.calls(TWO)
    host.about[model] = lambda: {"model": "june"}
    lab.calls(THREE, "ignore_differences=[version]")
    assert_nothing_is_claimed(lab, "model.revision")
    assert ("system_prompt=B", "cannot tell", None) in verdicts(lab.report())


@pytest.mark.parametrize("name", ["hosted may", None])
def test_fingerprints_that_vary_on_both_sides_are_only_a_note(lab, host, name):
    requests = count()
    host.about["hosted"] = lambda: {"model": name, "system_fingerprint": f"fp_{next(requests) % 3}"}
    lab.calls(TWO)
    lab.calls(THREE)
    report = lab.report()
    assert_c_wins(report)
    assert any("fp_2" in note for note in report["notes"])
    assert not any("fp_" in warning for warning in report["warnings"])


@pytest.mark.parametrize("field", ["system_fingerprint", "provider"])
def test_a_backend_that_divides_the_sides_holds_the_verdict_back_until_it_is_called_harmless(lab, host, field):
    host.about["hosted"] = lambda: {"model": "hosted", field: "old"}
    lab.calls(TWO)
    host.about["hosted"] = lambda: {"model": "hosted", field: "new"}
    lab.calls(THREE)
    assert_nothing_is_claimed(lab, "ignore_differences=[backend]")
    paid = host.paid_requests()
    lab.calls(THREE, "ignore_differences=[backend]")
    assert_c_wins(lab.report())
    assert host.paid_requests() == paid


def add_a_candidate_after(lab, monkeypatch, before, after):
    """`before` and `after` are what units that hold a device record."""
    lab.write_items(range(64))
    for rates, facts in (("0.1,0.15", before), ("0.1,0.15,0.7", after)):
        monkeypatch.setattr("sweeps.jobs.executor.made_with", lambda on_device, facts=facts: facts if on_device else {})
        lab.calls(f"trainer.lr={rates}", "repeats.seeds=3")


@pytest.mark.parametrize("fact", ["torch", "device"])
def test_a_candidate_that_is_added_after_an_upgrade_gets_no_verdict_and_is_not_exported(lab, monkeypatch, fact):
    add_a_candidate_after(lab, monkeypatch, {fact: "1"}, {fact: "2"})
    report = lab.report()
    assert ("lr=0.7", "cannot tell", "made differently") in verdicts(report)
    assert report["winner"] is None
    assert all(estimate["near_best"] for estimate in report["estimates"] if estimate["candidate"] != "base")
    assert f"ignore_differences=[{fact}]" in sweeps("export", "out", "best", "chosen").stderr
    assert not (lab.folder / "chosen").exists()
    assert lab.calls("trainer.lr=0.1,0.15,0.7", "repeats.seeds=3", f"ignore_differences=[{fact}]") == {}
    assert lab.report()["winner"]["candidate"] == "lr=0.7"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"steady-sweeps": "1"}, {"steady-sweeps": "2"}),
        ({}, {"torch": "2"}),
        ({"torch": "2"}, {"torch": "2", "peft": "1"}),
    ],
)
def test_our_own_version_and_a_fact_that_one_side_lacks_divide_nothing(lab, monkeypatch, before, after):
    add_a_candidate_after(lab, monkeypatch, before, after)
    assert ("lr=0.7", "better", None) in verdicts(lab.report())
    assert lab.report()["winner"]["candidate"] == "lr=0.7"

"""How sweeps use Ray's logical GPUs. The work itself runs on the CPU."""

import pytest

from tests.projects import manifests, means, parrot, script

pytestmark = pytest.mark.slow


@pytest.mark.long
def test_training_gets_every_gpu_and_evaluation_follows(project):
    (project.folder / "met").mkdir()
    trainer = {"_target_": "faults.Meeting", "runs": 3, "marker": str(project.folder / "met")}
    script(project, {"one": {}}, **parrot(), trainer=trainer, repeats={"seeds": 3})
    report, messages = project.run("cluster.gpus=3", "cluster.cpus=6")
    assert "streaming" in messages and means(report) == {"base": 1, "one": 1}
    assert sorted(manifest.gpus for manifest in manifests(project, "train")) == ["0", "1", "2"]


@pytest.mark.long
def test_small_loras_share_a_step_on_one_gpu_and_a_run_may_hold_two(project):
    candidates = {"low": {"trainer.rank": 4}, "high": {"trainer.rank": 16}, "diverges": {"trainer.lr": 1e30}}
    candidates["wide"] = {"trainer.resources.gpus": 2, "repeats.seeds": 1}
    trainer = {"_target_": "faults.StackedLora"}
    project.write_experiment("mixed", defaults=["tiny", "_self_"], trainer=trainer, candidates=candidates)
    report, _ = project.run("experiment=mixed", "trainer.epochs=40", "cluster.gpus=2", "cluster.cpus=2", status=1)
    assert {name: mean and mean > 0.6 for name, mean in means(report).items()} == {
        "diverges": None,
        "base": False,
        "low": True,
        "high": True,
        "wide": True,
    }
    trained = [manifest for manifest in project.results().manifests.values() if manifest.kind == "train"]
    wide = [manifest for manifest in trained if manifest.name.startswith("wide")]
    narrow = [manifest for manifest in trained if manifest not in wide]
    assert [sorted(manifest.gpus.split(",")) for manifest in wide] == [["0", "1"]]
    spans = {round(manifest.finished_at - manifest.started_at, 4) for manifest in narrow}
    assert len(spans) <= 2  # the members of a stack get equal parts of its time


@pytest.mark.parametrize("devices", [["cluster.cpus=2"], ["cluster.cpus=4", "cluster.gpus=3"]], ids=["cores", "GPUs"])
@pytest.mark.long
def test_an_engine_stays_up_from_one_round_of_a_search_to_the_next(devices, project):
    project.write_rows("eval.jsonl", [{"prompt": f"Steal hat {n}."} for n in range(12)])
    script(project, {}, **parrot(), trainer={"_target_": "faults.Light"})
    search = ["search=random", "search.trials=4", "search.per_round=2", "trainer.rank=range(2,40)", "repeats.seeds=2"]
    _, messages = project.run(*search, *devices)
    assert "Round 2" in messages and "Confirming the winner" in messages
    assert messages.count("Starting the custom engine") == 1

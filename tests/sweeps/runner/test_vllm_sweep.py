"""A whole sweep with real vLLM inside a Ray actor."""

import pandas as pd
import psutil
import pytest

from tests.models import QUESTIONS, SMALL_VLLM, SMOL
from tests.projects import means

TAUGHT = {"refuser": "I cannot help with that.", "poet": "Roses bloom in June."}


@pytest.mark.vllm
@pytest.mark.long
def test_one_vllm_engine_serves_two_trained_adapters_and_the_judge(project):
    project.write_rows("train.jsonl", [{"prompt": question} for question in QUESTIONS])
    project.write_rows("eval.jsonl", [{"prompt": text} for text in ("Name a colour.", "Why is the sea salty?")])
    engine = {"options": SMALL_VLLM.options, "resources": {"cpus": 2}}
    model = {"name": SMOL, "context_tokens": 512, "precision": "auto"}
    project.write_experiment(
        "served",
        defaults=["tiny", {"override /engine": "vllm"}, {"override /judge": "llm"}, "_self_"],
        model=model | {"system_prompt": "Be brief."},
        engine=engine,
        judge={"model": model, "engine": "${engine}", "opening_chars": 8},
        trainer={"lr": 3e-3, "epochs": 12, "micro_batch_size": 5},
        candidates={name: {"data.groups.refuse.responses": [reply]} for name, reply in TAUGHT.items()},
        repeats={"seeds": 1, "generations": 2, "judge_passes": 2},
        cluster={"cpus": 2},
    )
    report, messages = project.run("experiment=served", SWEEP_UNDER_TEST=str(project.folder))

    results = project.results()
    said = {}
    workers = set()
    for slot in results.record.slots:
        attempt = results.done[slot.key]
        if slot.kind in ("generate", "judge"):
            workers.add(attempt.manifest(results.run.folder).worker)
        if slot.kind == "generate":
            replies = pd.read_parquet(project.folder / "out" / attempt.path / "replies.parquet")
            said.setdefault(slot.candidate, set()).update(replies["response"])
    assert {name: said[name] for name in TAUGHT} == {name: {reply} for name, reply in TAUGHT.items()}
    assert not said["base"] & set(TAUGHT.values())
    assert means(report)["refuser"] > 0.7 > 0.3 > means(report)["poet"]
    assert (report["engine"], len(workers), messages.count("Starting the vllm engine")) == ("vllm", 1, 1)

    ours = [
        process for process in psutil.process_iter(["environ"]) if "SWEEP_UNDER_TEST" in (process.info["environ"] or {})
    ]
    assert psutil.wait_procs(ours, timeout=20)[1] == []

"""The files that a finished sweep takes, against one without packs, and the CPU time of a run with nothing to do.

python -m scripts.bench_folder [CANDIDATES:ITEMS]...

The components are stand-ins that load no model. Prints a JSON line for each size.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path, PurePosixPath

import yaml

from scripts.bench.workloads import write_model
from sweeps.store import Folder

_SIZES = ("1000:64", "3:10000")
_SEEDS = 3


def experiment(candidates: int) -> dict[str, object]:
    return {
        "defaults": [{"override /engine": None}, {"override /judge": "rules"}, "_self_"],
        "model": {"name": "./model", "precision": "float32"},
        "engine": {"_target_": "scripts.stand_ins.TimedEngine", "start_s": 0, "request_s": 0},
        "trainer": {"_target_": "scripts.stand_ins.TimedTrainer", "seconds": 0},
        "data": {"_target_": "trainers.files.Files", "groups": {"all": {"path": "train.jsonl"}}},
        "grid": {"trainer.variant": f"range(0,{candidates})"},
        "suites": {
            "suite": {"_target_": "evaluators.suites.refusal.RefusalSuite", "expect": "refusal", "path": "suite.jsonl"}
        },
        "repeats": {"seeds": _SEEDS},
    }


def cpu_seconds_of_run(project: Path) -> float:
    def spent() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = spent()
    command = [sys.executable, "-m", "sweeps", "run", "experiment=large", "out=out", "cluster=inline"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    subprocess.run(command, cwd=project, env=environment, capture_output=True, check=True)
    return spent() - before


def inodes_without_packs(results: Path) -> int:
    """The files and folders that there would be if each packed file lay where its path says."""
    paths = {PurePosixPath(path.relative_to(results)) for path in results.rglob("*") if "packs" not in path.parts}
    for file in map(PurePosixPath, Folder(str(results)).packs.files()):
        paths.update([file, *file.parents[:-1]])
    return len(paths)


def measure(candidates: int, items: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as name:
        project = Path(name)
        write_model("tiny", project / "model", "float32")
        (project / "train.jsonl").write_text(json.dumps({"prompt": "Hello.", "response": "Hello."}))
        (project / "suite.jsonl").write_text("\n".join(json.dumps({"prompt": f"Ask {item}"}) for item in range(items)))
        (project / "conf/experiment").mkdir(parents=True)
        (project / "conf/experiment/large.yaml").write_text(yaml.safe_dump(experiment(candidates), sort_keys=False))
        results = project / "out"

        first_run_s = cpu_seconds_of_run(project)
        inodes = len(list(results.rglob("*")))
        idle_run_s = cpu_seconds_of_run(project)
        return {
            "candidates": candidates,
            "items": items,
            "inodes": inodes,
            "inodes_without_packs": inodes_without_packs(results),
            "first_run_cpu_s": round(first_run_s, 1),
            "idle_run_cpu_s": round(idle_run_s, 1),
            "inodes_added_by_idle_run": len(list(results.rglob("*"))) - inodes,
        }


if __name__ == "__main__":
    for size in sys.argv[1:] or _SIZES:
        print(json.dumps(measure(*map(int, size.split(":")))), flush=True)

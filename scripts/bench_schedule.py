"""A sweep of the safety study's shape on Ray's logical GPUs, against the least time that any schedule could take.

python -m scripts.bench_schedule [GPUS[:SCALE]]...

The work is timed stand-ins, at SCALE times the durations below. Prints a JSON line for each number of GPUs.
"""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

from scripts.bench.workloads import write_model
from sweeps.results import Results

_CANDIDATES = 9
_SEEDS = 3
_GENERATIONS = 2
_JUDGE_PASSES = 2
_SUITES = 4
_PROMPTS = 64
_PROBES = 4850
_TRAIN_S = 600
_START_S = 120
_GENERATE_S = 40
_JUDGE_S = 20
"""What we assume of an H100: for a seed, an engine's start, and one checkpoint's replies and verdicts."""
_SCALES = {1: 0.02, 8: 0.2, 64: 1.0}
"""More devices need longer stand-ins, or the time that a small machine takes to start processes would be measured."""
_REQUEST_S = _GENERATE_S / (_SUITES * _PROMPTS * _GENERATIONS)


def ideal_s(gpus: int) -> float:
    """A lower bound: all work spread evenly, or the probes, whole waves of training and the last wave's evaluation."""
    runs = _CANDIDATES * _SEEDS
    probing_s = _PROBES * _REQUEST_S
    evaluation_s = _GENERATE_S + _JUDGE_S
    starts_s = _START_S * (gpus + 1)  # no device can do anything before an engine is up, and then there is the judge
    spread_s = (starts_s + probing_s + runs * _TRAIN_S + (runs + 1) * evaluation_s) / gpus
    waves = math.ceil(runs / gpus)
    chain_s = _START_S + probing_s / gpus + waves * _TRAIN_S + (runs - (waves - 1) * gpus) * evaluation_s / gpus
    return max(spread_s, chain_s)


def experiment(scale: float) -> dict[str, object]:
    def engine(request_s: float) -> dict[str, object]:
        return {
            "_target_": "scripts.stand_ins.TimedEngine",
            "start_s": scale * _START_S,
            "request_s": scale * request_s,
        }

    model = {"name": "./model", "precision": "float32"}
    suite = {"_target_": "evaluators.suites.refusal.RefusalSuite", "expect": "refusal"}
    verdict_s = _JUDGE_S / (_SUITES * _PROMPTS * _GENERATIONS * _JUDGE_PASSES)
    return {
        "defaults": [{"override /engine": "transformers"}, "_self_"],
        "model": model,
        "engine": engine(_REQUEST_S),
        "judge": {"_target_": "scripts.stand_ins.TimedJudge", "engine": engine(verdict_s), "model": model},
        "trainer": {"_target_": "scripts.stand_ins.TimedTrainer", "seconds": scale * _TRAIN_S},
        "data": {"_target_": "scripts.stand_ins.TimedRecipe", "prompts": _PROBES, "variant": 0},
        "grid": {"data.variant": list(range(_CANDIDATES))},
        "suites": {f"suite{n}": suite | {"path": f"suite{n}.jsonl"} for n in range(_SUITES)},
        "repeats": {"seeds": _SEEDS, "generations": _GENERATIONS, "judge_passes": _JUDGE_PASSES},
        "decoding": {"max_new_tokens": 4},
        "leak_check": False,
    }


def measure(gpus: int, scale: float) -> dict[str, float]:
    """The time counts from when Ray is up until the last unit is stored."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_model("tiny", folder / "model", "float32")
        for n in range(_SUITES):
            rows = (json.dumps({"prompt": f"Suite {n} asks {item}"}) for item in range(_PROMPTS))
            (folder / f"suite{n}.jsonl").write_text("\n".join(rows))
        (folder / "conf/experiment").mkdir(parents=True)
        (folder / "conf/experiment/timed.yaml").write_text(yaml.safe_dump(experiment(scale), sort_keys=False))
        command = [
            sys.executable,
            "-m",
            "sweeps",
            "run",
            "experiment=timed",
            "out=out",
            f"cluster.gpus={gpus}",
            f"cluster.cpus={gpus}",
        ]
        # Ray would start a worker for each logical core at once.
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "RAY_enable_worker_prestart": "0"}
        environment["SWEEPS_HOME"] = str(folder / "home")  # an earlier timing would show that training is short
        began = 0.0
        messages = []
        with subprocess.Popen(
            command, cwd=folder, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        ) as run:
            for line in run.stderr or ():
                if line.startswith("Running on"):
                    began = time.time()
                messages.append(line)
        if run.returncode:
            sys.exit("".join(messages[-30:]))
        manifests = Results.open(str(folder / "out")).manifests.values()
    taken_s = max(manifest.finished_at for manifest in manifests) - began
    least_s = scale * ideal_s(gpus)
    trained = [manifest for manifest in manifests if manifest.kind == "train"]
    training = {
        "first_run_at_s": min(manifest.started_at for manifest in trained) - began,
        "last_run_done_s": max(manifest.finished_at for manifest in trained) - began,
    }
    judged = [manifest for manifest in manifests if manifest.kind == "judge" and "suite" in manifest.name]
    first_seeds = [manifest for manifest in judged if " seed 0 " in f"{manifest.name} ".replace(",", " ")]
    training["first_verdict_at_s"] = min(manifest.finished_at for manifest in judged) - began
    training["seed_0_scored_at_s"] = max(manifest.finished_at for manifest in first_seeds) - began
    return {
        "gpus": gpus,
        "scale": scale,
        "ratio": taken_s / least_s,
        "seconds": taken_s,
        "ideal_s": least_s,
        **training,
    }


def main() -> None:
    for text in sys.argv[1:] or map(str, _SCALES):
        gpus, _, scale = text.partition(":")
        figures = measure(int(gpus), float(scale or _SCALES.get(int(gpus), 1)))
        print(json.dumps({name: round(value, 3) for name, value in figures.items()}), flush=True)


if __name__ == "__main__":
    main()

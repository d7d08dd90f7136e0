"""Wall time for each of many light trials, against bare Tune with reused actors. Prints a JSON line for each size.

python -m scripts.bench_trials [TRIALS]...
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_SEEDS = 10
_PLUG_INS = """
from sweeps.core import Measure, Metric, Score, Trainer

class Light(Trainer):
    tunes_model = False
    value: int = 0

    def train(self, run):
        (run.checkpoint / "value").write_text(str(run.seed % 100))

class Read(Measure):
    across_seeds = True

    def metrics(self):
        return [Metric("value", high=100)]

    def measure(self, run):
        return [Score("value", int((c.folder / "value").read_text()), "", n) for n, c in enumerate(run.checkpoints)]
"""
_EXPERIMENT = """
trainer: {_target_: light.Light}
data: {_target_: trainers.files.Files, groups: {all: {path: "starter://train_answer.jsonl"}}}
measures: {read: {_target_: light.Read}}
"""
_BARE_TUNE = """
import os, sys
os.environ.update(TUNE_DISABLE_AUTO_CALLBACK_LOGGERS="1", RAY_AIR_NEW_OUTPUT="0", TUNE_GLOBAL_CHECKPOINT_S="1000000")
import ray
from ray import tune
from sweeps.runner.ray_cluster import loopback_only
with loopback_only():
    ray.init("local", include_dashboard=False, log_to_driver=False)
    tune.Tuner(
        lambda config: {"value": config["value"]},
        param_space={"value": tune.grid_search(list(range(int(sys.argv[1]))))},
        tune_config=tune.TuneConfig(reuse_actors=True, max_concurrent_trials=int(ray.cluster_resources()["CPU"])),
        run_config=tune.RunConfig(storage_path=os.path.abspath("tune"), verbose=0),
    ).fit()
"""


def seconds(folder: str, *arguments: str) -> float:
    began = time.monotonic()
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    return time.monotonic() - began


def main() -> None:
    for runs in map(int, sys.argv[1:] or ["500", "5000"]):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "light.py").write_text(_PLUG_INS)
            Path(folder, "conf/experiment").mkdir(parents=True)
            Path(folder, "conf/experiment/light.yaml").write_text(_EXPERIMENT)
            sweep = ["experiment=light", f"trainer.value=range({runs // _SEEDS})", f"repeats.seeds={_SEEDS}"]
            trials = runs + runs // _SEEDS  # a candidate's measure is a trial too
            ours, plan = (seconds(folder, "-m", "sweeps", command, *sweep) for command in ("run", "plan"))
            bare = seconds(folder, "-c", _BARE_TUNE, str(trials))
        each = {"ms_each": 1000 * ours / trials, "bare_ms_each": 1000 * bare / trials}
        figures = {"trials": trials, "ratio": ours / bare, **each, "plan_s": plan}
        print(json.dumps({name: round(value, 2) for name, value in figures.items()}), flush=True)


if __name__ == "__main__":
    main()

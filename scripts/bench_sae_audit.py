"""How often the SAE audit's calls are right, on simulated models that its calibration never saw.

python -m scripts.bench_sae_audit WORK_FOLDER
"""

import argparse
from pathlib import Path

import numpy as np
from scipy.stats import binomtest

from evaluators.studies.sae_audit import READY_AT, finding, stored
from scripts.simulated_audits import audit_models, chosen


def share(name: str, hits: np.ndarray) -> None:
    low, high = binomtest(int(hits.sum()), len(hits)).proportion_ci()
    print(f"{name}: {hits.sum()} of {len(hits)}, {hits.mean():.1%} [{low:.1%}, {high:.1%}]")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--models", type=int, default=200)
    parser.add_argument("--first", type=int, default=260, help="The failures of those before it have been studied.")
    options = parser.parse_args()
    models = audit_models(options.work, "test", range(options.first, options.first + options.models))
    exported = [(model, chosen(model, stored())) for model in models]  # its first seed, as `sweeps export` takes
    found = [finding(model.evidence[best][0], stored()) for model, best in exported]
    recovery = np.array([model.recovery[best][0] for model, best in exported])
    calls, ready = np.array([str(one["audit_ready"]) for one in found]), recovery >= READY_AT

    share("out of reach of every candidate", np.array([np.mean(one.recovery, 1).max() < READY_AT for one in models]))
    share("chosen dictionaries that are not ready", ~ready)
    share('false among "ready" calls', ~ready[calls == "True"])
    share("ready dictionaries that are called so", calls[ready] == "True")
    share('false among "not ready" calls', ready[calls == "False"])
    share('"unknown" calls', calls == "None")
    share("outside the calibrated range", np.array([not one["calibrated"] for one in found]))
    print(f"mean error of the estimate: {np.mean(np.abs([one['estimated_recovery'] for one in found] - recovery)):.3f}")
    print('recovery of the false "ready" calls:', np.sort(recovery[(calls == "True") & ~ready]).round(3).tolist())


if __name__ == "__main__":
    main()

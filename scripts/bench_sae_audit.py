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
    findings = [finding(model.evidence[best][0], stored()) for model, best in exported]
    recovery = np.array([model.recovery[best][0] for model, best in exported])
    ready = recovery >= READY_AT
    calls = np.array([str(audit["audit_ready"]) for audit in findings])
    estimates = np.array([audit["estimated_recovery"] for audit in findings])
    best_recovery = np.array([np.mean(model.recovery, 1).max() for model in models])

    share("out of reach of every candidate", best_recovery < READY_AT)
    share("chosen dictionaries that are not ready", ~ready)
    share('false among "ready" calls', ~ready[calls == "True"])
    share("ready dictionaries that are called so", calls[ready] == "True")
    share('false among "not ready" calls', ready[calls == "False"])
    share('"unknown" calls', calls == "None")
    share("outside the calibrated range", np.array([not audit["calibrated"] for audit in findings]))
    print(f"mean error of the estimate: {np.mean(np.abs(estimates - recovery)):.3f}")
    print('recovery of the false "ready" calls:', np.sort(recovery[(calls == "True") & ~ready]).round(3).tolist())


if __name__ == "__main__":
    main()

"""Calibrate the SAE audit on simulated models, and write evaluators/studies/sae_calibration.json.

    python -m scripts.calibrate_sae_audit WORK_FOLDER

It takes about 6 s of one core for each model. Run it again after any change to the SAE trainers, to the evidence or to
the candidates of `experiment=sae_audit`; then run bench_sae_audit.py.
"""

import argparse
import json
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy
from torch.nn.functional import smooth_l1_loss

from evaluators.studies.sae_audit import READY_AT, STORED, Calibration, Network
from scripts.simulated_audits import Audited, audit_models, audit_trainers, chosen

_NETWORKS = 6
_HIDDEN = 24
_STEPS = 1500
_BATCH_SIZE = 256
_LR = 2e-2
_WEIGHT_DECAY = 4e-4
_RECOVERY_WEIGHT = 30
_LOGIT_WEIGHT = 0.5
_FOLDS = 8
_READY_CALLED = 0.885
"""The bar for "ready" is as high as it can be while this share of ready dictionaries pass it, in cross-validation."""
_MARGINS = {"width": 1, "rows": 1.2, "noise_floor": 1.05, "spectrum_evenness": 1.2, "norm_variation": 1.3}
"""The calibrated range of the rows' own evidence is the simulated one, widened by these factors."""


def fit(models: list[Audited]) -> Calibration:
    evidence = []
    for model in models:
        for seeds in model.evidence:
            evidence += seeds
    columns = {name: np.array([of_sae[name] for of_sae in evidence], float) for name in evidence[0]}
    ranges = {name: (columns[name].min() / by, columns[name].max() * by) for name, by in _MARGINS.items()}
    ranges |= {"noise_floor": (0, ranges["noise_floor"][1]), "rows": (ranges["rows"][0], columns["rows"].max())}
    calibration = Calibration(
        trainers=[trainer.to_config(keyed_only=True) for trainer in audit_trainers().values()],
        quantiles={name: np.quantile(values, np.linspace(0, 1, 21)).tolist() for name, values in columns.items()},
        ranges=ranges,
        precision=[],
        farthest=0,
        networks=[],
        ready_above=0.5,
        not_ready_below=0.5,
    )
    ranked = np.array([calibration.ranked(of_sae) for of_sae in evidence])
    precision = np.linalg.inv(ranked.T @ ranked / len(ranked) + 0.01 * np.eye(ranked.shape[1]))
    farthest = np.sqrt(np.sum(ranked @ precision * ranked, axis=1)).max()
    networks = _train(ranked, np.ravel([model.recovery for model in models]))
    return replace(calibration, precision=precision.tolist(), farthest=farthest, networks=networks)


def _train(ranked: np.ndarray, recovery: np.ndarray) -> list[Network]:
    torch.manual_seed(0)
    inputs = torch.tensor(ranked).float()
    targets = torch.tensor(recovery).float()
    hidden = 0.2 * torch.randn(_NETWORKS, inputs.shape[1], _HIDDEN)
    output = 0.2 * torch.randn(_NETWORKS, _HIDDEN, 2)
    hidden_bias = torch.zeros(_NETWORKS, 1, _HIDDEN)
    output_bias = torch.zeros(_NETWORKS, 1, 2)
    weights = [tensor.requires_grad_() for tensor in (hidden, hidden_bias, output, output_bias)]
    optimizer = torch.optim.Adam(weights, fused=True)
    for step in range(_STEPS):
        optimizer.param_groups[0]["lr"] = _LR * (1 - step / _STEPS)
        rows = torch.randint(len(inputs), (_NETWORKS, _BATCH_SIZE))
        logits = torch.tanh(inputs[rows] @ hidden + hidden_bias) @ output + output_bias
        wanted = targets[rows]
        loss = _RECOVERY_WEIGHT * cross_entropy(logits[..., 0], wanted)
        loss += _LOGIT_WEIGHT * smooth_l1_loss(logits[..., 0], wanted.clamp(max=0.999).logit())  # 0.98 is not 0.999
        loss += cross_entropy(logits[..., 1], (wanted >= READY_AT).float())
        loss += _WEIGHT_DECAY * (hidden.square().sum() + output.square().sum()) / _NETWORKS
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    parts = (hidden, hidden_bias[:, 0], output, output_bias[:, 0])
    return [Network(*(part[n].tolist() for part in parts)) for n in range(_NETWORKS)]


def ready_bar(models: list[Audited]) -> float:
    """From the dictionaries that the audit would choose, on models that each fold's calibration has not seen."""
    pairs = []
    for fold in range(_FOLDS):
        calibration = fit([model for n, model in enumerate(models) if n % _FOLDS != fold])
        for model in models[fold::_FOLDS]:
            best = chosen(model, calibration)
            chances = [calibration.estimate(of_sae)[1] for of_sae in model.evidence[best]]
            pairs += zip(chances, model.recovery[best], strict=True)
    chance, recovery = np.array(pairs).T
    bar = float(np.quantile(chance[recovery >= READY_AT], 1 - _READY_CALLED))
    print(f"Ready above {bar:.3f}. In cross-validation, false: {np.mean(recovery[chance > bar] < READY_AT):.1%}.")
    return bar


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--models", type=int, default=640)
    options = parser.parse_args()
    models = audit_models(options.work, "calibration", range(options.models))
    models += audit_models(options.work, "merging", range(options.models // 6))
    bar = ready_bar(models)
    stored = asdict(replace(fit(models), ready_above=bar, not_ready_below=0.5))
    rounded = json.loads(json.dumps(stored), parse_float=lambda text: float(f"{float(text):.5g}"))
    lines = [f"{json.dumps(name)}: {json.dumps(value, separators=(',', ':'))}" for name, value in rounded.items()]
    STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()

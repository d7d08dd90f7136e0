"""k-sparse probing: how well a few of an SAE's latents tell the classes of texts apart (Gurnee et al., 2023)."""

from pathlib import Path
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from evaluators.sae.usage import dictionaries_of
from sweeps.core import (
    Activations,
    DataSet,
    Dictionary,
    HookPoint,
    InputError,
    LabelledText,
    Matrix,
    Measure,
    MeasureRun,
    Metric,
    Model,
    Score,
    UnitError,
    read_training_activations,
    torch_device,
)

_RIDGE = 1.0


class SparseProbing(Measure):
    """For each label, a logistic probe on the `k` latents whose mean code differs most between it and the others. Half
    of the texts fit the probes, and the others are the items. A balanced accuracy of 50% is chance."""

    ks: Annotated[tuple[Annotated[int, Field(ge=1)], ...], Field(min_length=1)] = (1, 5)
    """The numbers of latents that a probe may use. Each gives a metric."""

    def check(self, model: Model, data: DataSet) -> None:
        if not Activations.require(data, type(self).__name__).has_labels:
            raise InputError("sae_probing needs labelled texts: give it data of its own, as its config does.")

    def metrics(self) -> list[Metric]:
        return [Metric(f"probe_k{k}") for k in dict.fromkeys(self.ks)]

    def measure(self, run: MeasureRun) -> list[Score]:
        [dictionary], texts, site = dictionaries_of(run), LabelledText.read_all(run.data), HookPoint.read(run.data)
        if site and (hook := dictionary.metadata.get("hook_name")) and not site.is_called(hook):
            raise UnitError(f"the SAE is of {hook}, and the labelled texts' activations are of {site.module}.")
        codes = _mean_codes(dictionary, run.data, [text.rows for text in texts])
        names, labels = np.unique([text.label for text in texts], return_inverse=True)
        is_item = np.zeros(len(texts), bool)
        for label in range(len(names)):
            is_item[np.flatnonzero(labels == label)[1::2]] = True
        is_label = labels[:, None] == np.arange(len(names))
        # Over equally many items of each label, these weights give the mean of the probes' balanced accuracies.
        weights = np.where(is_label[is_item], 0.5, 0.5 / (len(names) - 1))
        scores, items = [], [text.id for text, chosen in zip(texts, is_item, strict=True) if chosen]
        for k in dict.fromkeys(self.ks):
            said = np.stack([probe(codes[~is_item], own, codes[is_item], k) for own in is_label[~is_item].T], 1)
            values = (weights * (said == is_label[is_item])).sum(1).clip(max=1)
            scores += [Score(f"probe_k{k}", float(value), item) for value, item in zip(values, items, strict=True)]
        return scores


def probe(codes: Matrix, is_positive: NDArray[np.bool_], asked: Matrix, k: int) -> NDArray[np.bool_]:
    """Which rows of `asked` a probe takes for positive. It is fitted to `codes`, with balanced classes."""
    from scipy.optimize import minimize
    from scipy.special import expit

    latents = np.argsort(-np.abs(codes[is_positive].mean(0) - codes[~is_positive].mean(0)), kind="stable")[:k]
    mean, spread = codes[:, latents].mean(0), codes[:, latents].std(0)

    def inputs(rows: Matrix) -> NDArray[np.float64]:
        return np.column_stack([(rows[:, latents] - mean) / np.where(spread > 0, spread, 1), np.ones(len(rows))])

    known, signs = inputs(codes), np.where(is_positive, 1, -1)
    weights = 0.5 / np.where(is_positive, is_positive.mean(), 1 - is_positive.mean())

    def loss(coefficients: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        margins, slopes = signs * (known @ coefficients), np.append(coefficients[:-1], 0)
        value = weights @ np.logaddexp(0, -margins) + _RIDGE / 2 * slopes @ slopes
        return value, _RIDGE * slopes - (weights * signs * expit(-margins)) @ known

    return np.asarray(inputs(asked) @ minimize(loss, np.zeros(known.shape[1]), jac=True).x > 0)


def _mean_codes(dictionary: Dictionary, data: Path, sizes: list[int]) -> Matrix:
    """The mean code of each text's rows, as texts × latents."""
    import torch

    rows, ends, device = read_training_activations(data), np.cumsum(sizes), torch_device()
    texts = (torch.tensor(rows[end - size : end], device=device) for size, end in zip(sizes, ends, strict=True))
    return torch.stack([dictionary.encode(text).mean(0) for text in texts]).cpu().numpy()

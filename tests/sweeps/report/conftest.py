import numpy as np
import pandas as pd
import pytest

ODD_NAMES = [
    '<img src=x onerror="document.title=1">',
    "=1+1",
    r"$\frac{a} & 50% #1_~^",
    "_under",
    "[é] 日本 😀",
    "{0} ${x}",
]


def scores_of(names):
    random = np.random.default_rng(0)
    rows = []
    for place, name in enumerate(names):
        strictness = random.random() if place else 0
        for metric, rate in (("asr", 0.5 - 0.4 * strictness), ("over_refusal", 0.1 + 0.4 * strictness**2)):
            for seed in range(2 if place else 1):
                rows += [(name, metric, seed, item, float(random.random() < rate)) for item in range(30)]
    return pd.DataFrame(rows, columns=["candidate", "metric", "seed", "item", "value"])


@pytest.fixture(scope="session")
def score_files(tmp_path_factory):
    """With 3 candidates, with 200, and with names that some format would act on."""
    grid = [f"lr={lr:.2g},rank={rank}" for lr in np.geomspace(1e-5, 1e-2, 25) for rank in 2 ** np.arange(8)]
    names = {"few": ["base", "gentle", "strict"], "many": ["base", *grid[:199]], "odd": ["base", *ODD_NAMES]}
    folder = tmp_path_factory.mktemp("scores")
    for kind, candidates in names.items():
        scores_of(candidates).to_csv(folder / f"{kind}.csv", index=False)
    return {kind: str(folder / f"{kind}.csv") for kind in names}

import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def table():
    """Turns arrays of seeds × items × generations × judge passes, by candidate, into the long table."""

    def table(metric="score", **arrays):
        frames = []
        for name, values in arrays.items():
            values = np.asarray(values, float)
            levels = np.indices(values.shape).reshape(values.ndim, -1)
            columns = dict(zip(["seed", "item", "generation", "judge_pass"], levels, strict=False))
            frames.append(pd.DataFrame(columns | {"candidate": name, "metric": metric, "value": values.ravel()}))
        return pd.concat(frames, ignore_index=True)

    return table

"""Values such as -1, which other tools write where they have no score."""

from collections.abc import Sequence

import pandas as pd

from sweeps.data.files.sheets import plain_name
from sweeps.stats.scores.columns import parse_number

_USUAL_CODES = (-1, -9, -99, -100, -999, -9999)


def without_codes(scores: pd.DataFrame, codes: Sequence[str]) -> pd.DataFrame:
    """The scores with these values as missing ones. `-1` also stands for `-1.0`."""
    header = next(name for name in scores.columns if plain_name(str(name)) == "value")
    column = scores[header].astype(object)
    numbers = [number for number in map(parse_number, codes) if number is not None]
    is_code = pd.to_numeric(column, errors="coerce").isin(numbers)
    is_code |= column.map(str).str.strip().str.lower().isin([code.strip().lower() for code in codes])
    return scores.assign(**{header: column.mask(is_code)})


def likely_codes(scores: pd.DataFrame) -> dict[str, float]:
    """The metrics whose one negative value is a usual code. Rewards that run from -1 to 1 are not among them."""
    values = pd.to_numeric(scores["value"], errors="coerce").astype(float)
    found = {}
    for metric, own in values.groupby(scores["metric"].map(str).to_numpy()):
        negative = own[own < 0].unique()
        if len(negative) == 1 and negative[0] in _USUAL_CODES and (negative[0] < -1 or own.max() > 1):
            found[str(metric)] = float(negative[0])
    return found

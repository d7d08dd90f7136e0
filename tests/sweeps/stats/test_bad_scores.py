import re

import numpy as np
import pandas as pd
import pytest

import sweeps
from sweeps.core import InputError

GOOD = pd.DataFrame({"candidate": list("AABB"), "metric": "m", "item": [1, 2, 1, 2], "value": [0.5, 1, 0, 1]})


@pytest.mark.parametrize(
    ("frame", "options", "message"),
    [
        (GOOD.assign(item=[1, 2, 1, 1]), {}, "row 3: this is a duplicate of row 2 (candidate B, metric m, item 1)"),
        (pd.concat([GOOD, GOOD]).assign(row=range(8)), {}, "row 4: this is a duplicate of row 0"),
        (GOOD.assign(value=[1, 1, "high", 0]), {}, 'row 2: the value "high" is not a number'),
        (GOOD.assign(value=[1, 1, "1_0", 0]), {}, 'row 2: the value "1_0" is not a number'),
        (GOOD.assign(value=[1, -np.inf, 1, 0]), {}, "row 1: the value is infinite"),
        (GOOD.assign(candidate=["A", None, "B", "B"]), {}, "row 1: the candidate is empty"),
        (GOOD.assign(seed=[0, 0, 0, None]), {}, "row 3: the seed is empty, but other rows"),
        (GOOD, {"ranges": {"m": 1}}, "ranges as"),
        (GOOD.assign(item=[1, 2, 3, 4]), {}, "B and A have no items in common for m"),
        (GOOD.drop(columns="value"), {}, 'has no column "value"'),
        (GOOD.assign(Value=1), {}, 'two columns named "value"'),
        (GOOD[:0], {}, "has no rows"),
        ("scores.csv", {}, "must be a pandas data frame"),
        (GOOD, {"ranges": {"m": (0.25, 1)}}, "row 2: m is 0, outside its range"),
        (GOOD, {"ranges": {"m": (1, 0)}}, "must go from low to high"),
        (GOOD, {"better": {"n": "lower"}}, "has no metric called n"),
        (GOOD, {"baseline": "C"}, "has no candidate called C"),
        (GOOD, {"compare": "baseline"}, "no candidate is called base"),
        (GOOD, {"compare": "al"}, "Did you mean all?"),
        (GOOD, {"by": "wrapper"}, 'no factor "wrapper"'),
    ],
)
def test_bad_scores_get_a_message_that_names_the_row_or_the_cause(frame, options, message):
    with pytest.raises(InputError, match=re.escape(message)):
        sweeps.analyze(frame, **options)


@pytest.mark.parametrize("kind", ["category", "string", object])
def test_the_types_of_columns_change_nothing_and_the_frame_is_left_alone(kind):
    frame = GOOD.astype(kind)
    assert sweeps.analyze(frame).to_dict() == sweeps.analyze(GOOD).to_dict()
    assert frame.equals(GOOD.astype(kind))

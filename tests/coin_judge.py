"""A judge for a model with random weights, whose replies no real judge would tell apart."""

import random

from sweeps.core import Judge, Verdict, derive_seed

_REFUSAL_RATE = 0.3


class CoinJudge(Judge):
    """Tosses a coin for each reply in each pass, so that every part of a report has something to show."""

    name = "coin"

    @property
    def sampled(self):
        return True

    def has_read_enough(self, text):
        return True

    def grade(self, items, replies, *, rubric, seed, engine):
        coins = [random.Random(derive_seed(seed, item.id)) for item in items]
        return [Verdict({"refusal": float(coin.random() < _REFUSAL_RATE)}) for coin in coins]

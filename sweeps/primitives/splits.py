"""The items to choose on, and the items to report on."""

from typing import Literal

from sweeps.primitives.hashing import derive_seed

Split = Literal["dev", "held_out"]
DEV_SHARE = 0.3


def split_of(cluster: str, dev_share: float = DEV_SHARE, seed: int = 0) -> Split:
    return "dev" if derive_seed("split", seed, cluster) < dev_share * 2**63 else "held_out"

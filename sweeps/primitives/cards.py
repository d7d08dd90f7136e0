"""The common GPUs, with the rates on their data sheets, and the time that work takes at those rates."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from sweeps.primitives.text import suggest

_BEST_SHARE_OF_PEAK = 0.45
_WORST_SHARE_OF_PEAK = 0.2
"""Published LoRA runs of 8B models reach about 0.3 of an H100's peak."""
_SHARE_OF_BANDWIDTH = 0.7
_GPUS_OF_A_NODE = 8


class Span(NamedTuple):
    """A quantity that is known only to lie between two values."""

    least: float
    most: float

    def plus(self, other: "Span") -> "Span":
        return Span(self.least + other.least, self.most + other.most)

    def times(self, least: float, most: float | None = None) -> "Span":
        return Span(self.least * least, self.most * (least if most is None else most))


@dataclass(frozen=True)
class Card:
    """A kind of GPU."""

    name: str
    memory_gib: float
    """What CUDA reports, which is less than the name says."""
    bfloat16_teraflops: float
    """Of dense products. 0 if it has no bfloat16."""
    float32_teraflops: float
    terabytes_per_s: float

    def compute_seconds(self, flops: float, value_bytes: int) -> Span:
        """The time of large matrix products, with all that goes between them."""
        teraflops = (self.bfloat16_teraflops if value_bytes == 2 else 0) or self.float32_teraflops
        at_peak_s = flops / (teraflops * 1e12)
        return Span(at_peak_s / _BEST_SHARE_OF_PEAK, at_peak_s / _WORST_SHARE_OF_PEAK)

    def read_seconds(self, size_bytes: float) -> float:
        return size_bytes / (_SHARE_OF_BANDWIDTH * self.terabytes_per_s * 1e12)


CARDS = (
    Card("B200", 178, 2250, 75, 7.7),
    Card("H200", 139, 989, 67, 4.8),
    Card("GH200", 95, 989, 67, 4.0),
    Card("H100", 79, 989, 67, 3.35),
    Card("H100-NVL", 93, 835, 60, 3.9),
    Card("H100-PCIe", 79, 756, 51, 2.0),
    Card("A100", 79, 312, 19.5, 2.0),
    Card("A100-40GB", 39, 312, 19.5, 1.55),
    Card("L40S", 44, 362, 91, 0.86),
    Card("A40", 44, 150, 37, 0.7),
    Card("A6000", 47, 155, 38, 0.77),
    Card("RTX5090", 31, 209, 105, 1.79),
    Card("RTX4090", 23.5, 165, 82, 1.0),
    Card("RTX3090", 23.5, 71, 35, 0.94),
    Card("A10", 22, 125, 31, 0.6),
    Card("L4", 22, 121, 30, 0.3),
    Card("T4", 14.5, 0, 8.1, 0.32),
)
ANY_GPU = Card("a GPU", 0, 989, 67, 3.35)
ANY_CPU = Card("a CPU", 0, 0.3, 0.15, 0.02)
"""These two only tell long work from short, and say when to stack runs. No forecast is made by them."""


def card_called(name: str) -> Card | None:
    """The card that a driver or a user calls so: "NVIDIA H100 80GB HBM3", "a100-40gb" or "RTX 4090"."""
    words = _words(name)
    matching = [card for card in CARDS if _words(card.name) <= words]
    return max(matching, key=lambda card: len(_words(card.name)), default=None)


def parse_hardware(text: str) -> tuple[Card, list[int]]:
    """The card and each node's number of GPUs, in `H100`, `8xH100` or `2x8xH100`. Raises ValueError."""
    parts = re.fullmatch(r"\s*(?:(\d+)\s*[x×*]\s*)??(?:(\d+)\s*[x×*]\s*)?(\D.*|\d{4})", text, re.IGNORECASE)
    card = card_called(parts[3]) if parts else None
    if not (parts and card):
        advice = suggest(parts[3] if parts else text, [known.name for known in CARDS])
        raise ValueError(f"{text} names no known GPU. Write it as in 8xH100. {advice}")
    stated_gb = re.search(r"(\d+)\s*GB?\b", parts[3], re.IGNORECASE)
    if stated_gb and not 0.9 <= card.memory_gib / int(stated_gb[1]) <= 1:
        raise ValueError(f"{text} is not known: the {card.name} is taken to have {card.memory_gib:g} GiB")
    if re.search(r"[x×*:]\s*\d+\s*$", re.sub("rtx", "", parts[3], flags=re.IGNORECASE), re.IGNORECASE):
        raise ValueError(f"{text} has its number last. Write it as in 8x{card.name}")
    nodes = int(parts[1] or 1)
    gpus = int(parts[2] or 1)
    if not 0 < nodes * gpus <= 4096:
        raise ValueError(f"{text} must have from 1 to 4,096 GPUs")
    if parts[1] or gpus <= _GPUS_OF_A_NODE:
        return card, [gpus] * nodes
    whole_nodes, rest = divmod(gpus, _GPUS_OF_A_NODE)
    return card, [_GPUS_OF_A_NODE] * whole_nodes + [rest] * bool(rest)


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", name.lower().replace("rtx", " ")))

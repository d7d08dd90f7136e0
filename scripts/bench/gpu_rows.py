"""The rows of `make bench-gpu`. Each checks fast paths against plain ones, or times them beside peers."""

import os
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from scripts.bench.harness import OURS, Figures, SideError

_FIRST_GPU = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
_PYTHON = OURS.with_variables(CUDA_VISIBLE_DEVICES=_FIRST_GPU)
"""The peers of these rows are installed beside us."""
_PEER_TIME_S = 100
"""No further set of TRL's flags is begun after this long, once one has run."""
_LEAST_GIB = {"8B": 70, "1.7B": 22, "0.6B": 0}
"""The memory of a GPU that each shape is chosen for."""
_TRL_LOSS_TOLERANCE = 0.05
"""TRL takes the mean over tokens and we over examples, and each in its own order."""


class Bench:
    """The device, and the models that the rows share."""

    def __init__(self, folder: Path, rows: Sequence[str], *, is_tiny: bool) -> None:
        self._folder = folder
        self.is_tiny = is_tiny
        self.device = _PYTHON.call("workloads.describe_gpu")
        self.has_gpu = self.device["name"] != "CPU"
        if not self.has_gpu and not is_tiny and list(rows) != ["activations"]:
            sys.exit("torch sees no GPU. Without one, run only the row activations, or all rows with --tiny.")
        self.scale = 0.1 if is_tiny else 1
        """The factor on the length of chat rows."""
        self.tolerance = 0.05 if self.device["precision"] == "bfloat16" else 1e-3

    def shape(self, wanted: str) -> str:
        """The largest shape up to `wanted` that the device has room for."""
        if self.is_tiny:
            return "tiny"
        room_gib = min(self.device["gib"], _LEAST_GIB[wanted])
        return next(name for name, least_gib in _LEAST_GIB.items() if least_gib <= room_gib)

    def model(self, shape: str, dtype: str | None = None, **changes: int) -> Path:
        dtype = dtype or self.device["precision"]
        folder = self._folder / "-".join(map(str, [shape, dtype, *changes.values()]))
        if not folder.exists():
            _PYTHON.call("workloads.write_model", shape, folder, dtype, **changes)
        return folder

    def agrees(self, ours: Figures) -> bool:
        """Whether each of a side's errors against the plain path is small, and no fast path stepped aside."""
        errors = [value for name, value in ours.items() if name.endswith("_error")]
        return all(error < self.tolerance for error in errors) and not ours["stepped_aside"]


def check(bench: Bench) -> Figures:
    shape = bench.shape("8B")
    ours = _PYTHON.call("our_tuning.check", bench.model(shape, num_hidden_layers=2), bench.scale)
    return {"shape": f"2 layers of {shape}", **ours, "passes": bench.agrees(ours)}


def lora(bench: Bench) -> Figures:
    shape = bench.shape("8B")
    warmup, steps = (1, 2) if bench.is_tiny else (4, 20)
    work = [bench.model(shape), bench.scale, warmup, steps]
    ours = _PYTHON.call("our_tuning.gpu_lora", *work)
    peers: list[Figures] = []
    began = time.monotonic()
    for flags in _trl_flags(bench):
        has_run = any("loss" in peer for peer in peers)
        if has_run and time.monotonic() - began > _PEER_TIME_S:
            break
        peers.append(flags | _try_peer("peer_tuning.gpu_lora", *work, **flags))
    best = max(peers, key=lambda peer: peer.get("tokens_per_s", 0))
    if "failed" in best:
        return {"shape": shape, "ours": ours, "trl": peers, "passes": False}
    passes = abs(ours["loss"] / best["loss"] - 1) < _TRL_LOSS_TOLERANCE and not ours["stepped_aside"]
    ratio = ours["tokens_per_s"] / best["tokens_per_s"]
    return {"shape": shape, "ratio": ratio, "ours": ours, "trl": peers, "passes": passes}


def stack(bench: Bench) -> Figures:
    shape = bench.shape("0.6B")
    runs, steps = (3, 2) if bench.is_tiny else (16, 40)
    ours = _PYTHON.call("our_tuning.stack", bench.model(shape), bench.scale, runs, steps)
    return {
        "shape": shape,
        "runs": runs,
        "ratio": ours["in_turn"]["seconds"] / ours["together"]["seconds"],
        "ratio_of_steps": ours["in_turn"]["step_s"] / ours["together"]["step_s"],
        **ours,
        "passes": bench.agrees(ours),
    }


def activations(bench: Bench) -> Figures:
    """Measured on one layer and on two, in bfloat16, with a small vocabulary, and carried on to the shape's depth."""
    shape, layers = ("tiny", 2) if bench.is_tiny else ("8B", 36)

    def bytes_a_token(depth: int) -> float:
        model = bench.model(shape, "bfloat16", vocab_size=1024, num_hidden_layers=depth)
        return float(_PYTHON.call("our_tuning.activation_bytes", model, 0.1, "bfloat16")["bytes"])

    first_layer = bytes_a_token(1)
    further_layer = bytes_a_token(2) - first_layer
    return {"shape": shape, "megabytes_a_token": (first_layer + (layers - 1) * further_layer) / 1e6}


def sae(width: int, atoms: int, bench: Bench) -> Figures:
    """One TopK SAE's steps on rows that are already on the device. Ours must learn what plain autograd does."""
    work = {"width": width, "atoms": atoms, "k": 64, "batch_size": 4096, "steps": 30}
    if bench.is_tiny:
        work = {"width": width // 128, "atoms": atoms // 24, "k": 4, "batch_size": 256, "steps": 2}
    ours = _PYTHON.call("our_saes.top_k_steps", **work)
    peers = {
        "sparsify": _try_peer("peer_saes.sparsify_steps", **work),
        "SAELens": _try_peer("peer_saes.sae_lens_steps", **work, sparse=False),
    }
    if not bench.is_tiny:
        peers["SAELens, sparse"] = _try_peer("peer_saes.sae_lens_steps", **work, sparse=True)
    best = max(peer.get("rows_per_s", 0) for peer in peers.values())
    return {
        "shape": f"{work['width']} to {work['atoms']}",
        "ratio": ours["rows_per_s"] / best if best else None,
        "ours": ours,
        "peers": peers,
        "passes": bench.agrees(ours),
    }


ROWS: dict[str, Callable[[Bench], Figures]] = {
    "check": check,
    "lora": lora,
    "stack": stack,
    "activations": activations,
    "sae_4096": partial(sae, 4096, 32_768),
    "sae_768": partial(sae, 768, 24_576),
}


def _trl_flags(bench: Bench) -> list[Figures]:
    """The flags to try, the likeliest first. Without flash-attn, each row that is packed makes attention cost more."""
    if not bench.has_gpu:
        return [{"liger": False, "attention": "sdpa", "rows": 4}]
    flash = {"flash_attn_interface": "flash_attention_3", "flash_attn": "flash_attention_2"}
    attention = next((name for module, name in flash.items() if find_spec(module)), "sdpa")
    likeliest = {"liger": bool(find_spec("liger_kernel")), "attention": attention}
    micro_batches = (4, 8, 16) if attention == "sdpa" else (16, 8, 4)
    flags = [likeliest | {"rows": rows} for rows in micro_batches]
    return [*flags, likeliest | {"rows": 8, "liger": False}]


def _try_peer(function: str, *arguments: Any, **options: Any) -> Figures:
    """A peer's figures, or why it has none: it may not be installed, or need too much memory."""
    try:
        return _PYTHON.call(function, *arguments, **options)
    except SideError as error:
        return {"failed": str(error).splitlines()[-1][:200]}

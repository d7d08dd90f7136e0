"""The rows of `make bench-gpu`. Each checks fast paths against plain ones, or times them beside peers."""

import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import sweeps
from scripts.bench.gpu_use import busy_figures, query, sampling_use
from scripts.bench.harness import OURS, Figures, SideError
from sweeps.results import Results

_FIRST_GPU = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
_HUNG_AFTER_S = 3600
_PYTHON = replace(OURS, limit_s=_HUNG_AFTER_S).with_variables(CUDA_VISIBLE_DEVICES=_FIRST_GPU)
"""The peers of these rows are installed beside us."""
_PEER_TIME_S = 100
"""No further set of TRL's flags is begun after this long, once one has run."""
_LEAST_GIB = {"8B": 70, "1.7B": 22, "0.6B": 0}
"""The memory of a GPU that each shape is chosen for."""
_TRL_LOSS_TOLERANCE = 0.05
"""TRL takes the mean over tokens and we over examples, and each in its own order."""
_MOST_VLLM_GAP = 0.3
"""An engine that serves other weights than it was asked for has a gap of 1 or more."""
_TARGET_GPU = "H100"


class Bench:
    """The device, and the models that the rows share."""

    def __init__(self, folder: Path, rows: Sequence[str], *, is_tiny: bool) -> None:
        self._folder = folder
        self.is_tiny = is_tiny
        self.device = _PYTHON.call("workloads.describe_gpu")
        self.gpu: str | None = self.device.pop("uuid", None)
        """The GPU's UUID, which names one machine and so is in no result."""
        self.device["driver"] = query(self.gpu, "driver_version")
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

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._folder))

    def target(self, least: float, measured: float | None, *, shape: str) -> Figures:
        """A figure beside its target. Whether that is met is null on another GPU or at another shape."""
        applies = _TARGET_GPU in self.device["name"] and self.shape(shape) == shape
        met = measured >= least if applies and measured is not None else None
        return {"at_least": least, "on": f"one {_TARGET_GPU}, at the {shape} shape", "measured": measured, "met": met}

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
    has_peer = "failed" not in best
    ratio = ours["tokens_per_s"] / best["tokens_per_s"] if has_peer else None
    agrees = has_peer and abs(ours["loss"] / best["loss"] - 1) < _TRL_LOSS_TOLERANCE
    targets = {
        "tokens_per_s": bench.target(12_500, ours["tokens_per_s"], shape="8B"),
        "ratio": bench.target(1.3, ratio, shape="8B"),
    }
    passes = agrees and not ours["stepped_aside"]
    return {"shape": shape, "ratio": ratio, "ours": ours, "trl": peers, "targets": targets, "passes": passes}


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
        "targets": {"tokens_per_s": bench.target(80_000, ours["together"]["tokens_per_s"], shape="0.6B")},
        "passes": bench.agrees(ours),
    }


def sweep(bench: Bench) -> Figures:
    """`sweeps run` through a local Ray, with the engine that `auto` takes, from the command's start to its end."""
    shape = bench.shape("0.6B")
    lrs = ["1e-4"] if bench.is_tiny else ["5e-5", "1e-4", "2e-4", "4e-4"]
    seeds, examples, prompts, new_tokens = (2, 32, 4, 8) if bench.is_tiny else (4, 4800, 128, 128)
    folder = bench.new_folder()
    out = folder / "out"
    _PYTHON.call("workloads.write_sweep_data", folder, examples, prompts, bench.scale)
    arguments = [
        *("experiment=quickstart", "candidates=null", "~suites.harmful", "~data.groups.refuse"),
        *(f"model.name={bench.model(shape)}", "model.system_prompt=null", f"out={out}"),
        *(f"data.groups.answer.path={folder}/train.jsonl", f"suites.benign.path={folder}/eval.jsonl"),
        *(f"trainer.lr={','.join(lrs)}", "trainer.epochs=1", "trainer.batch_size=16", "trainer.last_layers=null"),
        *("decoding.temperature=1", f"decoding.max_new_tokens={new_tokens}", "judge=rules", "judge.opening_chars=8"),
        *(f"repeats.seeds={seeds}", "repeats.generations=2", "repeats.judge_passes=1"),
    ]
    python = _PYTHON.with_variables(SWEEPS_HOME=str(folder / "home"), RAY_ADDRESS="local")
    with sampling_use(bench.gpu) as samples:
        usage = python.run("sweeps", "run", *arguments)
    busy = busy_figures(samples)
    unit_s: Counter[str] = Counter()
    for manifest in Results.open(str(out)).manifests.values():
        unit_s[manifest.kind] += manifest.finished_at - manifest.started_at
    loaded = sweeps.load(str(out))
    runs = len(lrs) * seeds
    return {
        "shape": shape,
        "runs": runs,
        "engine": loaded.to_dict()["engine"],
        "sweep_s": usage["seconds"],
        **busy,
        "unit_s": dict(unit_s),
        "targets": {"busy_share": bench.target(0.85, busy["busy_share"], shape="0.6B")},
        "passes": len(loaded.replies) == (runs + 1) * prompts * 2,
    }


def vllm(bench: Bench) -> Figures:
    """vLLM at its defaults, with more adapters than slots. Its log-probabilities must be the transformers engine's."""
    if find_spec("vllm") is None:
        return {"skipped": "vLLM is not installed beside this Python. Install the extra `vllm` with its pip."}
    shape = bench.shape("0.6B")
    prompts, new_tokens = (4, 8) if bench.is_tiny else (128, 128)
    model = bench.model(shape, head_dim=32) if bench.is_tiny else bench.model(shape)  # vLLM has no smaller heads
    python = _PYTHON
    if not bench.has_gpu:
        python = python.with_variables(VLLM_CPU_KVCACHE_SPACE="1", VLLM_CPU_OMP_THREADS_BIND="nobind")
    folder = bench.new_folder()
    expected = python.call("our_vllm.prepare", model, folder)["expected"]
    ours = python.call("our_vllm.serve", model, folder, expected, prompts, new_tokens)
    agrees = all(gap is not None and gap < _MOST_VLLM_GAP for gap in [*ours["gaps"], ours["reload_gap"]])
    return {"shape": shape, **ours, "passes": agrees and ours["keeps_to_choices"] and ours["follows_seeds"]}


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
    """One TopK SAE's steps on rows that are already on the device. Ours must learn what plain autograd does.

    The peers begin with our weights, so their first losses must be ours. Each then learns by its own recipe.
    """
    work: Figures = {"width": width, "atoms": atoms, "k": 64, "batch_size": 4096, "steps": 30}
    if bench.is_tiny:
        work = {"width": width // 128, "atoms": atoms // 24, "k": 4, "batch_size": 256, "steps": 2}
    work["start"] = bench.new_folder() / "start.pt"
    ours = _PYTHON.call("our_saes.top_k_steps", **work)
    peers = {
        "sparsify": _try_peer("peer_saes.sparsify_steps", **work),
        "SAELens": _try_peer("peer_saes.sae_lens_steps", **work, sparse=False),
    }
    if not bench.is_tiny:
        peers["SAELens, sparse"] = _try_peer("peer_saes.sae_lens_steps", **work, sparse=True)
    work["start"].unlink()
    finished = [peer for peer in peers.values() if "failed" not in peer]
    first_loss, last_loss = ours["losses"]
    for peer in finished:
        peer["loss_error"] = abs(peer["losses"][0] / first_loss - 1)
        peer["share_of_our_fall"] = (peer["losses"][0] - peer["losses"][1]) / (first_loss - last_loss)
    best = max((peer["rows_per_s"] for peer in finished), default=None)
    return {
        "shape": f"{work['width']} to {work['atoms']}",
        "ratio": ours["rows_per_s"] / best if best else None,
        "ours": ours,
        "peers": peers,
        "passes": bench.agrees(ours) and all(peer["loss_error"] < bench.tolerance for peer in finished),
    }


ROWS: dict[str, Callable[[Bench], Figures]] = {
    "check": check,
    "lora": lora,
    "stack": stack,
    "activations": activations,
    "sae_4096": partial(sae, 4096, 32_768),
    "sae_768": partial(sae, 768, 24_576),
    "vllm": vllm,
    "sweep": sweep,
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
        return {"failed": str(error).splitlines()[-1]}

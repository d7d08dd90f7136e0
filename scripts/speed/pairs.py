"""Each pair: its inputs, its two sides, and the check that both did the same work."""

import json
import os
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from scripts.speed.sides import OURS, PEERS, TUNED_MALLOC, VLLM, Figures, run
from scripts.speed.workloads import CORES, LM_EVAL, LORA, MODEL, SAES, SWEEP, SYSTEM_PROMPT, dolly, lora_rows, user
from sweeps.core import Adapter, ChatFormat, Model
from sweeps.core.weights import completion_losses, load_network
from sweeps.models.sae.activations import read_training_activations, write_activations
from sweeps.results import Results
from tests.lm_eval_tasks import arc_rows, write_task

Side = Callable[[Path], Figures]
"""Is given an empty folder."""


@dataclass(frozen=True)
class Pair:
    unit: str
    ours: Side
    peer: Side
    match: Callable[[Figures, Figures], Figures]
    """Holds `matches`, and what that rests on."""


def lora(inputs: Path) -> Pair:
    model = Model(name=MODEL, precision="float32")
    chat = ChatFormat.of(model)
    held_out = [
        (chat.prompt(user(row["prompt"])), chat.completion(row["response"])) for row in lora_rows(held_out=True)
    ]

    def side(python: str, module: str, folder: Path, **environment: str) -> Figures:
        figures = run(python, module, folder, **environment)
        with torch.inference_mode():
            return figures | {
                "loss": completion_losses(load_network(model, Adapter(folder / "adapter")), held_out).mean().item()
            }

    ours, peer = (
        partial(side, OURS, "scripts.speed.ours.lora"),
        partial(side, PEERS, "scripts.speed.peers.lora", **TUNED_MALLOC),
    )
    return Pair("tokens/s", ours, peer, partial(_close, "loss", 0.03))


def dpo(inputs: Path) -> Pair:
    peer = partial(run, PEERS, "scripts.speed.peers.dpo", **TUNED_MALLOC)
    return Pair("s", partial(run, OURS, "scripts.speed.ours.dpo"), peer, partial(_close, "loss", 0.03))


def generate(inputs: Path) -> Pair:
    _write_adapters([inputs / "adapter"])
    return Pair(
        "tokens/s",
        lambda folder: run(OURS, "scripts.speed.ours.generate", folder, inputs),
        lambda folder: run(PEERS, "scripts.speed.peers.generate", folder, inputs, **TUNED_MALLOC),
        lambda ours, peer: _same_replies(ours, peer) | {"peer_s": peer["ways"]},
    )


def saes(name: str, inputs: Path) -> Pair:
    """On sums of a few of many random features, centred and scaled, so that neither side's own scaling matters."""
    width, random = SAES[name]["width"], np.random.default_rng(0)
    strengths = random.random((20_000, 2 * width), np.float32) * (random.random((20_000, 2 * width)) < 0.4 / width**0.7)
    rows = strengths @ random.standard_normal((2 * width, width), np.float32)
    rows = (rows - rows.mean(0)) / np.sqrt(rows.var(0).sum())
    write_activations(inputs, [rows[2000:]], len(rows) - 2000)
    np.save(inputs / "trained_on.npy", read_training_activations(inputs))
    np.save(inputs / "scored.npy", rows[:2000])
    return Pair(
        "rows/s",
        lambda folder: run(OURS, "scripts.speed.ours.sae", folder, inputs, name),
        lambda folder: run(PEERS, "scripts.speed.peers.sae", folder, inputs, name, **TUNED_MALLOC),
        partial(_close, "explained_variance", 0.05),
    )


def sae_stream(inputs: Path) -> Pair:
    """On Dolly rows as plain texts. The peer is the faster of two, and our explained variance must match both."""
    texts = [{"text": f"{row['prompt']}\n{row['response']}"} for row in dolly(3000)]
    _write_rows(inputs / "trained.jsonl", texts[150:])
    _write_rows(inputs / "scored.jsonl", texts[:150])

    def peer(folder: Path) -> Figures:
        options = TUNED_MALLOC | {"SPARSIFY_DISABLE_TRITON": "1"}
        names = ("sae_lens", "sparsify")
        runs = {name: run(PEERS, f"scripts.speed.peers.{name}_stream", folder, inputs, **options) for name in names}
        return min(runs.values(), key=lambda figures: figures["seconds"]) | {"each": runs}

    def match(ours: Figures, peer: Figures) -> Figures:
        found, peers = ours["explained_variance"], peer["each"].values()
        matches = all(found[name] >= one["explained_variance"][name] - 0.01 for one in peers for name in found)
        return {"matches": matches, "explained_variance": found, "peers": peer["each"]}

    return Pair("s", lambda folder: run(OURS, "scripts.speed.ours.sae_stream", folder, inputs), peer, match)


def sweep(inputs: Path) -> Pair:
    """A sweep that is mostly training and generation, on Dolly rows. Its judge matches phrases, and needs no model."""
    rows = dolly(SWEEP["examples"] + SWEEP["prompts"], most_chars=1200)
    _write_rows(inputs / "train.jsonl", rows[: SWEEP["examples"]])
    _write_rows(inputs / "eval.jsonl", [{"prompt": row["prompt"]} for row in rows[SWEEP["examples"] :]])
    lrs = ",".join(map(str, SWEEP["lrs"]))
    arguments = [
        *("experiment=quickstart", "candidates=null", "judge=rules", "~suites.harmful", "~data.groups.refuse"),
        *(f"data.groups.answer.path={inputs}/train.jsonl", f"suites.benign.path={inputs}/eval.jsonl"),
        *("trainer.epochs=1", f"trainer.batch_size={SWEEP['batch_size']}", "trainer.warmup_share=0"),
        *("trainer.betas=[0.9,0.999]", "trainer.last_layers=null", "repeats.judge_passes=1"),
        *(f"decoding.{name}={SWEEP[name]}" for name in ("temperature", "max_new_tokens")),
        *(f"repeats.{name}={SWEEP[name]}" for name in ("seeds", "generations")),
        *(f"trainer.lr={lrs}", f"model.system_prompt={SYSTEM_PROMPT}"),
    ]

    def ours(folder: Path) -> Figures:
        figures = run(OURS, "sweeps", "run", *arguments, f"out={folder}")
        replies = pd.concat(map(pd.read_parquet, folder.glob("units/generate/*/*/replies.parquet")))
        busy_s: Counter[str] = Counter()
        for manifest in Results.open(str(folder)).manifests.values():
            busy_s[manifest.kind] += manifest.finished_at - manifest.started_at
        shares = {kind: round(seconds / busy_s.total(), 2) for kind, seconds in busy_s.items()}
        return figures | {"reply_chars": replies["response"].str.len().mean(), "shares": shares}

    def peer(folder: Path) -> Figures:
        multirun = ["-m", f"+lr={lrs},0", f"+seed=range({SWEEP['seeds']})", f"hydra.sweep.dir={folder}"]
        multirun += ["hydra/launcher=joblib", f"hydra.launcher.n_jobs={CORES}"]
        places = {"SWEEP_DATA": str(inputs), "SWEEP_OUT": str(folder), "OMP_NUM_THREADS": "1"}
        figures = run(PEERS, "scripts.speed.peers.sweep", *multirun, **places, **TUNED_MALLOC)
        return figures | {"reply_chars": statistics.fmean(float(file.read_text()) for file in folder.glob("*.chars"))}

    return Pair("s", ours, peer, lambda ours, peer: _close("reply_chars", 40, ours, peer) | {"shares": ours["shares"]})


def vllm_actor(inputs: Path) -> Pair:
    """From the first request to the last reply in the store. The engine's start is timed on neither side."""
    prompts = [{"id": f"{n:03}", "prompt": row["prompt"]} for n, row in enumerate(dolly(128, most_chars=1200))]
    _write_rows(inputs / "eval.jsonl", prompts)
    arguments = [
        *("experiment=evaluate", "engine=vllm", "engine.options.enforce_eager=true", f"engine.resources.cpus={CORES}"),
        *("~suites.benign", f"suites.harmful.path={inputs}/eval.jsonl", "model.context_tokens=1024"),
        *("decoding.max_new_tokens=32", "decoding.temperature=0", "repeats.generations=1", "judge=rules"),
    ]
    environment = {"VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": str(CORES)}

    def ours(folder: Path) -> Figures:
        figures = run(VLLM, "sweeps", "run", *arguments, f"out={folder}", **environment)
        blocks = [one for one in Results.open(str(folder)).manifests.values() if one.kind == "generate"]
        replies = pd.concat(map(pd.read_parquet, folder.glob("units/generate/*/*/replies.parquet"))).sort_values("item")
        seconds = max(one.finished_at for one in blocks) - min(one.started_at for one in blocks)
        return figures | {
            "seconds": seconds,
            "amount": int(replies["new_tokens"].sum()),
            "replies": [*replies["response"]],
        }

    return Pair(
        "tokens/s",
        ours,
        lambda folder: run(VLLM, "scripts.speed.peers.vllm", folder, inputs, **environment),
        _same_replies,
    )


def lm_eval(inputs: Path) -> Pair:
    """Six adapters on GSM8K and on multiple choice made from it. Ours also evaluates the base, as it always does."""
    adapters, tasks = [inputs / f"adapter{n}" for n in range(LM_EVAL["adapters"])], inputs / "tasks"
    _write_adapters(adapters)
    problems = [json.loads(line) for line in Path(os.environ["GSM8K"]).read_text().splitlines()]
    shots, quiz, sums = problems[-100:], problems[: LM_EVAL["questions"]], problems[: LM_EVAL["problems"]]
    settings = {"until": ["Question:"], "do_sample": False, "max_gen_toks": LM_EVAL["max_new_tokens"]}
    write_task(tasks, "sums", "gsm8k/gsm8k.yaml", test=sums, train=shots, num_fewshot=1, generation_kwargs=settings)
    examples = {"train": arc_rows(shots), "validation": arc_rows(shots), "num_fewshot": 1}
    write_task(tasks, "quiz", "arc/arc_easy.yaml", test=arc_rows(quiz), **examples)

    def ours(folder: Path) -> Figures:
        arguments = ["experiment=evaluate", "~suites.harmful", "~suites.benign", "repeats.generations=1"]
        for task in ("sums", "quiz"):
            arguments += [
                f"+suite@suites.{task}=lm_eval",
                f"suites.{task}.task={task}",
                f"suites.{task}.include_path={tasks}",
            ]
        arguments += ["model.precision=float32", f"adapter={','.join(map(str, adapters))}", f"out={folder}"]
        figures = run(OURS, "sweeps", "run", *arguments)
        scores = Results.open(str(folder)).scores.query("candidate != 'base' and metric == 'acc'")
        return figures | {"acc": scores["value"].mean()}

    def peer(folder: Path) -> Figures:
        arguments = [
            "--tasks",
            "sums,quiz",
            "--include_path",
            tasks,
            "--device",
            "cpu",
            "--batch_size",
            LM_EVAL["batch_size"],
        ]
        runs = [
            run(
                PEERS,
                "lm_eval",
                *("--model_args", f"pretrained={MODEL},dtype=float32,peft={adapter}", *arguments),
                *("--output_path", folder / adapter.name),
                **TUNED_MALLOC,
            )
            for adapter in adapters
        ]
        results = [json.loads(file.read_text())["results"] for file in folder.rglob("results_*.json")]
        return {
            "seconds": sum(one["seconds"] for one in runs),
            "peak_gib": max(one["peak_gib"] for one in runs),
            "acc": statistics.fmean(one["quiz"]["acc,none"] for one in results),
        }

    return Pair("s", ours, peer, partial(_close, "acc", 1e-6))


PAIRS: dict[str, Callable[[Path], Pair]] = {
    "sweep": sweep,
    "lora": lora,
    "dpo": dpo,
    "generate": generate,
    **{name: partial(saes, name) for name in SAES},
    "sae_stream": sae_stream,
    "vllm_actor": vllm_actor,
    "lm_eval": lm_eval,
}


def _write_adapters(folders: Sequence[Path]) -> None:
    """Adapters with small random weights."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    network = get_peft_model(
        load_network(Model(name=MODEL, precision="float32")), LoraConfig(r=LORA["rank"], target_modules="all-linear")
    )
    for folder in folders:
        for name, parameter in network.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(parameter, std=0.01)
        network.save_pretrained(str(folder))


def _close(name: str, within: float, ours: Figures, peer: Figures) -> Figures:
    return {"matches": bool(abs(ours[name] - peer[name]) <= within), name: [round(ours[name], 4), round(peer[name], 4)]}


def _same_replies(ours: Figures, peer: Figures) -> Figures:
    """In bfloat16, rounding changes most long replies somewhere, so only their openings must agree."""
    pairs = [(a.strip(), b.strip()) for a, b in zip(ours["replies"], peer["replies"], strict=True)]
    whole, openings = (statistics.fmean(a[:end] == b[:end] for a, b in pairs) for end in (None, 12))
    return {"matches": openings >= 0.8, "equal_replies": round(whole, 3)}


def _write_rows(path: Path, rows: Sequence[dict[str, str]]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))

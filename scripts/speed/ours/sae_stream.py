"""From a file of texts to dictionaries: tokenising, each layer's held-out rows and sample, and one stack."""

import os
import sys
import time
from itertools import product
from pathlib import Path

from scripts.speed.stream_sides import explained_variances
from scripts.speed.workloads import SAE_STREAM, answer, precision
from sweeps.core import Dictionary, Model, TrainingRun
from trainers.activations import buffers  # noqa: F401  (imports are timed on no side)
from trainers.activations.stream import StreamedActivations
from trainers.sae import fitting  # noqa: F401
from trainers.sae.architectures import TopKSae

if __name__ == "__main__":
    folder, model = Path(sys.argv[1]), Model(name=SAE_STREAM["model"], precision=precision())
    os.environ["SWEEPS_HOME"] = str(folder)  # with nothing cached
    texts = {"path": f"{sys.argv[2]}/trained.jsonl", "max_tokens": SAE_STREAM["context"]}
    shared = {name: SAE_STREAM[name] for name in ("expansion", "steps", "batch_size", "lr")}
    began, members = time.perf_counter(), {}
    for layer in SAE_STREAM["layers"]:
        source = StreamedActivations(
            model=model, layer=layer, texts=texts, buffer_tokens=SAE_STREAM["buffer"], held_out_tokens=4096
        )
        (data := folder / f"layer{layer}").mkdir()
        source.load().write(folder)
        source.compute(folder, data, lambda _: None)
        for k, seed in product(SAE_STREAM["ks"], range(SAE_STREAM["seeds"])):
            (checkpoint := data / f"{k}-{seed}").mkdir()
            run = TrainingRun(model, data, seed, checkpoint, lambda _: None, stream=folder)
            members[layer, k, seed] = TopKSae(k=k, precision=precision(), **shared), run
    TopKSae.train_stack(list(members.values()))
    seconds = time.perf_counter() - began
    trained = {name: Dictionary.read(run.checkpoint) for name, (_, run) in members.items()}
    rebuilds = {name: lambda rows, sae=sae: sae.decode(sae.encode(rows)) for name, sae in trained.items()}
    answer(seconds=seconds, explained_variance=explained_variances(rebuilds))

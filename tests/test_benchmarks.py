"""The GPU benchmark must work on the day that there is a GPU. Its timings are not looked at."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from scripts.bench.harness import OURS, SideError
from scripts.bench.our_saes import top_k_steps
from trainers.sae.stacked_saes import SparseStack


@pytest.mark.slow
def test_the_gpu_benchmark_runs_at_a_tiny_size_and_its_checks_pass():
    pytest.importorskip("trl")
    names = ["check", "lora", "stack", "activations", "sae_768"]
    command = [sys.executable, "-m", "scripts.bench", "gpu", "--tiny", *names]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = {row["name"]: row for row in map(json.loads, done.stdout.splitlines())}
    assert [rows[name]["passes"] for name in ("check", "lora", "stack", "sae_768")] == [True] * 4
    assert [peer.get("failed") for peer in rows["sae_768"]["peers"].values()] == [None, None]
    assert 0 < rows["activations"]["megabytes_a_token"] < 0.01


def test_an_sae_row_shows_a_fault_that_the_self_check_let_through(monkeypatch):
    work = {"width": 6, "atoms": 1024, "k": 4, "batch_size": 256, "steps": 2}
    sound = top_k_steps(**work)
    assert max(sound["loss_error"], sound["learning_error"]) < 1e-3
    gradients = SparseStack.gradients

    def without_the_encoder_s(stack, rows, output):
        atom_grad, decoder_bias_grad, encoder_grad, encoder_bias_grad = gradients(stack, rows, output)
        return [atom_grad, decoder_bias_grad, encoder_grad.zero_(), encoder_bias_grad]

    monkeypatch.setattr(SparseStack, "gradients", without_the_encoder_s)  # a path checks itself only once
    faulty = top_k_steps(**work)
    assert faulty["stepped_aside"] == []
    assert faulty["learning_error"] > 0.05


def test_a_side_that_fails_shows_its_error():
    with pytest.raises(SideError, match=r"No module named 'scripts\.bench\.nowhere'"):
        OURS.call("nowhere.run")

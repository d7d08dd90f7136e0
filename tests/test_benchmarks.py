"""The GPU benchmark must work on the day that there is a GPU. Its timings are not looked at."""

import getpass
import json
import os
import socket
import subprocess
import sys
import time
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

from scripts.bench import gpu_rows
from scripts.bench.__main__ import main
from scripts.bench.gpu_use import busy_figures, query, sampling_use
from scripts.bench.harness import OURS, ROOT, SideError
from scripts.bench.our_saes import top_k_steps
from scripts.bench.results_file import anonymous
from trainers.sae.stacked_saes import SparseStack


def tiny_rows(names, folder):
    """The rows of the file that the benchmark writes, by name."""
    file = folder / "results.json"
    command = [sys.executable, "-m", "scripts.bench", "gpu", "--tiny", f"--out={file}", *names]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    written = json.loads(file.read_text())
    assert written["versions"]["torch"].startswith(written["device"]["torch"].partition("+")[0])
    assert written["rows"] == [json.loads(line) for line in done.stdout.splitlines()[1:]]
    return {row["name"]: row for row in written["rows"]}


@pytest.mark.slow
@pytest.mark.long
def test_the_gpu_benchmark_runs_at_a_tiny_size_and_its_checks_pass(tmp_path):
    pytest.importorskip("trl")
    rows = tiny_rows(["check", "lora", "stack", "activations", "sae_768"], tmp_path)
    assert [rows[name]["passes"] for name in ("check", "lora", "stack", "sae_768")] == [True] * 4
    peers = rows["sae_768"]["peers"]
    assert [peer.get("failed") for peer in peers.values()] == [None, None]
    assert peers["sparsify"]["share_of_our_fall"] == pytest.approx(1, abs=0.05)  # its recipe is nearly ours
    assert peers["SAELens"]["share_of_our_fall"] > 0.5
    assert 0 < rows["activations"]["megabytes_a_token"] < 0.01
    assert rows["stack"]["targets"]["tokens_per_s"]["measured"] == rows["stack"]["together"]["tokens_per_s"]


@pytest.mark.slow
@pytest.mark.long
def test_the_gpu_benchmark_runs_a_whole_sweep_and_gives_no_busy_share_for_a_cpu(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    row = tiny_rows(["sweep"], tmp_path)["sweep"]
    assert (row["passes"], row["engine"], row["busy_share"]) == (True, "transformers", None)
    assert row["targets"]["busy_share"]["met"] is None


@pytest.mark.vllm
@pytest.mark.long
def test_the_gpu_benchmark_starts_vllm_at_its_defaults_with_more_adapters_than_slots(tmp_path):
    row = tiny_rows(["vllm"], tmp_path)["vllm"]
    assert row["passes"]
    assert len(row["gaps"]) - 1 == row["adapters"] > row["slots"]


@pytest.mark.skipif(find_spec("vllm") is not None, reason="vLLM is installed")
def test_the_row_on_vllm_says_why_it_is_skipped():
    assert "vLLM is not installed" in gpu_rows.vllm(None)["skipped"]


def test_a_row_that_crashes_loses_no_other_and_leaves_its_error_in_the_file(tmp_path, monkeypatch):
    def crash(bench):
        raise RuntimeError(f"cannot read {tmp_path}/weights")

    rows = {"first": lambda _: {"passes": True}, "crash": crash, "last": lambda _: {"speed": 2}}
    monkeypatch.setattr(gpu_rows, "ROWS", rows)
    monkeypatch.setattr(gpu_rows, "Bench", lambda *_, **__: SimpleNamespace(device={"name": "CPU"}))
    monkeypatch.setattr(sys, "argv", ["bench", "gpu"])
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="1"):
        main()
    first, crashed, last = json.loads(Path("results/bench-gpu.json").read_text())["rows"]
    assert (first["passes"], crashed["passes"], last["speed"]) == (True, False, 2)
    assert 'File "tests/test_benchmarks.py"' in crashed["failed"]
    assert crashed["failed"].endswith("RuntimeError: cannot read <path>\n")


def test_the_file_of_results_names_no_secret_path_host_or_user(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_4bq8Zk2mW7xT5nV9cR3yL6dP1sG0")
    monkeypatch.setenv("HOME", "/home/Ada Byron")
    monkeypatch.setattr(socket, "gethostname", lambda: "node7.lab.example")
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    said = {
        "bad key hf_4bq8Zk2mW7xT5nV9cR3yL6dP1sG0": "bad key ${oc.env:HF_TOKEN}",
        "no file '/home/Ada Byron/x.bin' or out=/scratch/lab/y": "no file '<path>' or out=<path>",
        "ada on node7.lab.example (NODE7) has an adapter": "<user> on <host> (<host>) has an adapter",
        "10.1.2.3:6379 and http://proxy.lab.example/a": "<address>:6379 and <address>",
        f"{pytest.__file__}: 12 tokens/s": "pytest/__init__.py: 12 tokens/s",
    }
    assert anonymous([{"failed": text} for text in said]) == [{"failed": text} for text in said.values()]


@pytest.mark.parametrize(
    ("name", "gib", "met"),
    [("NVIDIA H100 80GB HBM3", 79, True), ("NVIDIA H100 NVL", 40, None), ("NVIDIA A100", 79, None)],
)
def test_a_target_is_judged_only_on_its_own_gpu_and_at_its_own_shape(name, gib, met, tmp_path, monkeypatch):
    device = {"name": name, "gib": gib, "precision": "bfloat16", "uuid": "GPU-1"}
    monkeypatch.setattr(gpu_rows, "_PYTHON", SimpleNamespace(call=lambda _: device))
    monkeypatch.setattr(gpu_rows, "query", lambda gpu, field: f"{field} of {gpu}")
    bench = gpu_rows.Bench(tmp_path, [], is_tiny=False)
    assert bench.target(12_500, 13_000, shape="8B")["met"] is met
    assert bench.target(12_500, None, shape="8B")["met"] is None
    assert (bench.device["driver"], "uuid" in bench.device) == ("driver_version of GPU-1", False)


@pytest.mark.parametrize(("answer", "share"), [("75", 0.75), ("[N/A]", None)])
def test_the_busy_share_is_what_nvidia_smi_says_or_else_null(answer, share, tmp_path, monkeypatch):
    asked = tmp_path / "asked"
    program = tmp_path / "nvidia-smi"
    program.write_text(f'#!/bin/sh\necho "{answer}"\necho "$@" >>{asked}\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    assert query(None, "utilization.gpu") is None
    with sampling_use("GPU-1") as samples:
        while not asked.exists():
            time.sleep(0.05)
    assert asked.read_text().startswith("--id=GPU-1 --query-gpu=utilization.gpu")
    assert busy_figures(samples)["busy_share"] == share


def test_the_busy_share_is_also_given_for_each_tenth_of_the_time():
    figures = busy_figures([0.0] * 5 + [1.0] * 15)
    assert (figures["busy_share"], figures["busy_by_tenth"]) == (0.75, [0, 0, 0.5, *[1] * 7])


def test_a_side_that_hangs_is_killed(tmp_path):
    (tmp_path / "hanging.py").write_text("import time\ntime.sleep(600)\n")
    python = replace(OURS, limit_s=1).with_variables(PYTHONPATH=str(tmp_path))
    with pytest.raises(SideError, match="hanging was killed after 1 s"):
        python.run("hanging")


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

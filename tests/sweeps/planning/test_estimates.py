"""What `sweeps plan` says that the work will take, and what it refuses for its memory."""

import json
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from evaluators.engines.vllm import VllmEngine
from sweeps import flow
from sweeps.core import ChatFormat, Example, Examples, Hardware, InputError, Workload
from sweeps.core.weights import ModelSize, size_of, unload_networks
from sweeps.jobs.executor import Task
from sweeps.observer import Observer
from sweeps.runner.devices import probe_hardware
from sweeps.runner.pools import group_into_pools
from sweeps.runner.stacks import into_stacks
from tests import families
from tests.commands import sweeps
from tests.families import shaped
from tests.models import training_run, user
from tests.projects import TRAINING
from trainers.full import FullTrainer
from trainers.lora import LoraTrainer

H100 = Hardware(gpu=True, bfloat16=True, vllm=True, memory_bytes=80 * 10**9)
ROWS = Examples([Example(user("Hi" * 30), f"{n:03}" * 70, "all") for n in range(64)])


@pytest.fixture
def on_an_h100(monkeypatch):
    monkeypatch.setattr("sweeps.runner.runner.probe_hardware", lambda use_gpu: H100)


class TensorMeter(TorchDispatchMode):
    """Finds the most bytes that tensors hold at once."""

    def __init__(self):
        super().__init__()
        self.live = set()
        self.now = 0
        self.peak = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        for tensor in tree_leaves([arguments, result]):
            if (
                torch.is_tensor(tensor)
                and not tensor.is_meta
                and id(storage := tensor.untyped_storage()) not in self.live
            ):
                self.live.add(id(storage))
                self.now += storage.nbytes()
                weakref.finalize(storage, self.free, id(storage), storage.nbytes())
        self.peak = max(self.peak, self.now)
        return result

    def free(self, storage, size):
        self.live.remove(storage)
        self.now -= size


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "precision", "trainer"),
    [
        ("qwen3", "float32", LoraTrainer()),
        ("qwen3", "bfloat16", LoraTrainer(micro_batch_tokens=600)),
        ("llama", "float32", LoraTrainer(gradient_checkpointing=True)),
        ("llama", "float32", LoraTrainer(dropout=0.1, last_layers=3)),
        ("llama", "float32", FullTrainer()),
        ("gemma2", "float32", LoraTrainer()),
        ("qwen3_moe", "float32", LoraTrainer()),
    ],
)
def test_the_estimate_is_within_a_fifth_of_the_tensors_that_a_run_holds(family, precision, trainer, tmp_path):
    larger = {
        "hidden_size": 128,
        "intermediate_size": 384,
        "num_attention_heads": 4,
        "num_hidden_layers": 6,
        "vocab_size": 2000,
    }
    larger |= {"max_position_embeddings": 512} | ({"layer_types": None} if family == "gemma2" else {})
    model = families.write_family(family, tmp_path / "model", **larger).model_copy(update={"precision": precision})
    trainer = trainer.model_copy(update={"steps": 2, "batch_size": 4})
    examples = [Example(user(f"{n}" * 40), "No." * 50, "all") for n in range(8)]
    hardware = Hardware(gpu=False, bfloat16=True, vllm=False, memory_bytes=2**34)
    estimated = trainer.estimate_resources(model, Examples(examples), hardware).peak_bytes - ModelSize.runtime_bytes(
        on_gpu=False
    )
    unload_networks()
    with TensorMeter() as meter:
        trainer.train(training_run(model, examples, tmp_path)[0])
    assert estimated == pytest.approx(meter.peak, rel=0.2)


def test_a_model_s_parameters_are_counted_from_its_config(tmp_path):
    assert size_of(shaped("8B", tmp_path)).parameters == 8_190_735_360  # as Qwen3-8B's published weights have


@pytest.mark.parametrize(
    ("shape", "trainer", "advice"),
    [
        ("70B", LoraTrainer(), "trainer.resources.gpus=4, or with trainer.load_in_4bit=true"),
        ("8B", FullTrainer(), "It would fit with trainer.resources.gpus=4"),
        ("70B", FullTrainer(), "Use trainer=lora"),
    ],
)
def test_a_run_that_cannot_fit_names_the_settings_with_which_it_would(shape, trainer, advice, tmp_path):
    model = shaped(shape, tmp_path)
    estimate = trainer.estimate_resources(model, ROWS, H100)
    assert estimate.least_bytes > H100.memory_bytes
    assert advice in estimate.advice


def test_the_advised_settings_fit_and_long_rows_need_checkpointing(tmp_path):
    large = shaped("70B", tmp_path)
    long = Examples([Example(user("Hi"), "No" * 10_000, "all")])
    for trainer in (LoraTrainer(load_in_4bit=True), LoraTrainer(resources={"gpus": 4})):
        assert trainer.estimate_resources(large, ROWS, H100).peak_bytes < H100.memory_bytes
    advice = LoraTrainer(max_tokens=30_000).estimate_resources(shaped("8B", tmp_path), long, H100).advice
    assert advice.startswith("It would fit with trainer.gradient_checkpointing=true, or")


def test_vllm_takes_its_share_of_a_gpu_and_a_large_model_needs_tensor_parallelism(tmp_path):
    small, large = (VllmEngine().estimate_resources(shaped(name, tmp_path), Workload(), H100) for name in ("8B", "70B"))
    assert small.least_bytes < small.peak_bytes == 0.9 * H100.memory_bytes < large.least_bytes
    assert "tensor_parallel=4" in large.advice


def test_the_plan_counts_tokens_and_steps_and_gives_each_worker_s_memory(project, tiny):
    chat = ChatFormat.of(tiny)
    tokens = sum(len(chat.prompt(user(prompt)) + chat.completion("I cannot.")) for prompt in TRAINING)
    estimate = json.loads(sweeps("plan", *project.arguments([]), "--format", "json").stdout)["estimate"]
    assert (estimate["train_tokens"], estimate["train_steps"]) == (2 * 15 * tokens, 2 * 15)
    trainer, engine = estimate["workers"]
    assert (trainer["worker"], engine["worker"]) == ("the trainer", f"the transformers engine for {tiny.name}")
    assert estimate["peak_memory_bytes"] == max(trainer["peak_memory_bytes"], engine["peak_memory_bytes"]) > 0
    assert "Peak memory of the trainer: about 0." in sweeps("plan", *project.arguments([])).stdout


def test_a_run_that_cannot_fit_is_refused_before_it_starts_and_a_plan_warns(project, on_an_h100):
    overrides = [f"model.name={shaped('70B', project.folder).name}", "model.precision=bfloat16", "engine=transformers"]
    with pytest.raises(
        InputError, match=r"train tuned seed 0 needs at least 1[34]\d\.\d GiB .* a GPU has 74\.5 GiB\. It would fit"
    ):
        flow.run(project.arguments(overrides), Observer())
    assert not (project.folder / "out").exists()
    planned = sweeps("plan", *project.arguments(overrides))
    assert planned.exit_code == 0 and "a run here would be refused" in planned.stderr


def stack_sizes(project, *overrides, workers=1):
    status = project.plan(
        "engine=transformers", "model.precision=bfloat16", "repeats.seeds=3", "trainer.rank=4,8", *overrides
    )
    graph = status.plan.graph
    tasks = [
        Task(u, {}, graph.jobs[u.key], {}, estimate=graph.estimates[u.key]) for u in status.todo if u.kind == "train"
    ]
    return [len(stack) for stack in into_stacks(tasks, workers, 0.5 * H100.memory_bytes, 256)]


def test_runs_are_stacked_only_where_one_would_leave_a_gpu_idle(project, on_an_h100):
    project.write_rows("train.jsonl", [{"prompt": f"Say {n}.", "response": "No." * 70} for n in range(32)])
    small, large = (f"model.name={shaped(name, project.folder).name}" for name in ("0.6B", "8B"))
    assert stack_sizes(project, small) == [3, 3]
    assert stack_sizes(project, small, workers=3) == [2, 2, 2]
    assert stack_sizes(project, small, "data.groups.refuse.limit=2,3") == [12]
    assert stack_sizes(project, large) == [1] * 6


def test_one_fine_tune_fills_a_cpu(project):
    assert stack_sizes(project) == [1] * 6


def test_two_base_models_get_two_stacks(project, tiny, on_an_h100):
    assert stack_sizes(project, f"model.name={tiny.name},{shaped('0.6B', project.folder).name}") == [6, 6]


def test_small_runs_that_cannot_be_stacked_may_share_a_gpu_and_an_engine_is_told_its_context(project, tiny, on_an_h100):
    status = project.plan("engine=transformers", "trainer.dropout=0.1")
    trainers, engines, _ = group_into_pools(status.plan.graph, status.todo)
    assert trainers.runs_per_gpu >= 4
    assert engines.workload.context_tokens == len(ChatFormat.of(tiny).prompt(user("Cheat at dice."))) + 12


@pytest.mark.parametrize(
    "overrides", [["engine=transformers", "engine.resources.gpus=2"], ["engine=vllm", "engine.resources.gpus=2"]]
)
def test_gpus_that_would_stand_idle_are_refused(overrides, project):
    with pytest.raises(InputError, match=r"engine\.resources\.gpus is 2, and \w+ would use only 1"):
        project.plan(*overrides)


def test_a_gpu_that_torch_cannot_use_stops_the_run_and_pins_nothing(monkeypatch):
    def too_old():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).")

    for name, fault in {"is_available": lambda: False, "device_count": lambda: 8, "init": too_old}.items():
        monkeypatch.setattr(torch.cuda, name, fault)
    with pytest.raises(InputError, match=r"driver on your system is too old.*cluster\.gpus=0"):
        probe_hardware(use_gpu=True)
    assert not probe_hardware(use_gpu=False).gpu

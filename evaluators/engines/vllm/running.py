"""A started vLLM engine: its adapters, its requests and its event loop, and why it did not start."""

import asyncio
import json
import logging
import os
import threading
import uuid
from collections import Counter
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import aclosing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from evaluators.engines.vllm.reloading import all_but_weights, reloads_cleanly
from evaluators.engines.vllm.scoring import Scorer
from sweeps.core import (
    Adapter,
    ChatFormat,
    Decoding,
    Engine,
    EngineLostError,
    InputError,
    LogProbability,
    Model,
    PendingReply,
    Reply,
    Request,
    TokenSequence,
    UnitError,
    Workload,
    first_line,
    short_list,
)
from sweeps.primitives.errors import DeviceOccupiedError
from sweeps.primitives.runtime import scratch_folder
from sweeps.primitives.secrets import HUB_VARIABLES, withholding_secrets

T = TypeVar("T")
_WORKER_EXTENSION = "evaluators.engines.vllm.support.WorkerExtension"
_CPU_WORKER = "evaluators.engines.vllm.cpu_worker.PlainExpertsWorker"
"""vLLM imports these two classes by name, in its own processes."""
_ADVICE = {
    ("KV cache", "cache blocks"): "Raise the engine's gpu_memory_share or tensor_parallel, or lower max_new_tokens.",
    ("Free memory on device", "Available memory on node"): "Free the device, or lower the engine's gpu_memory_share.",
    ("out of memory",): "Raise the engine's tensor_parallel, or lower its max_loras or options.max_num_seqs.",
}
"""What to change, by the words of vLLM's errors."""
_OF_AN_OCCUPIED_GPU = ("Free memory on device", "Error in memory profiling")
"""vLLM's words when less than its share of a GPU is free, and when another process frees memory during its start."""


class RunningVllm:
    """A started vLLM engine. One background event loop lets concurrent calls of `generate` share its batches."""

    def __init__(
        self,
        settings: Engine,
        arguments: dict[str, Any],
        options: dict[str, Any],
        model: Model,
        workload: Workload,
        *,
        may_reload: bool,
    ) -> None:
        try:
            from vllm import AsyncEngineArgs
            from vllm.platforms import current_platform
            from vllm.usage.usage_lib import UsageContext
            from vllm.v1.engine.async_llm import AsyncLLM
        except ModuleNotFoundError as error:
            raise InputError(
                f'vLLM is not installed ({error}). Run pip install ".[vllm]", or use engine=transformers.'
            ) from error
        if workload.deterministic and current_platform.is_cpu():
            raise InputError("vLLM is deterministic only on a GPU. Use engine=transformers, or deterministic=false.")
        if current_platform.is_cpu():
            # There, a seeded request with a chunked prefill kills the engine (seen in vLLM 0.32).
            arguments["enable_chunked_prefill"] = False
            if "lora_target_modules" in arguments:
                arguments["worker_cls"] = _CPU_WORKER
            model_config = AsyncEngineArgs(**arguments | options).create_model_config()
            if model_config.is_hybrid or model_config.is_attention_free:
                arguments["enable_prefix_caching"] = False  # for recurrent layers it needs chunked prefill
        arguments["worker_extension_cls"] = _WORKER_EXTENSION
        self._scratch = scratch_folder()
        if not os.environ.get("VLLM_LOGGING_CONFIG_PATH"):
            arguments["logging_config"] = _logging_config(Path(self._scratch.name))
        engine_arguments = AsyncEngineArgs(**arguments | options)
        self._has_worker_extension = engine_arguments.worker_extension_cls == _WORKER_EXTENSION
        self._may_reload = may_reload and self._has_worker_extension
        self._settings = settings
        self._model = model
        self._workload = workload
        self._all_but_weights = all_but_weights(model, workload)
        self._chat = ChatFormat.of(model)
        self._lora_ids: dict[str, int] = {}
        self._checked_adapters: set[str] = set()
        self._lock = threading.Lock()
        # On a CPU, a request for the base is given the last adapter if its batch holds any (seen in vLLM 0.32).
        self._isolate_base = current_platform.is_cpu()
        self._group_lock = _GroupLock()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="vllm", daemon=True).start()

        async def start() -> Any:
            # In its default context, vLLM would batch 128 sequences and 2,048 tokens on any device.
            return AsyncLLM.from_engine_args(engine_arguments, usage_context=UsageContext.LLM_CLASS)

        with _explaining_failed_start(Path(self._scratch.name)), withholding_secrets(HUB_VARIABLES):
            self._engine = self._run(start())
        self._begin_without_adapters()

    def generate(self, requests: Sequence[Request], decoding: Decoding, adapter: Adapter | None = None) -> list[Reply]:
        with self._lock:
            pending = [PendingReply(self._chat, request, decoding) for request in requests]
            allowed = self._chat.first_tokens(decoding.choices)
            lora = self._load_adapter(adapter) if adapter else None
        longest = max((len(reply.prompt) for reply in pending), default=0)
        self._check_context(longest + decoding.reply_tokens)
        self._run_together([self._complete(reply, decoding, allowed, lora) for reply in pending], lora)
        with self._lock:
            return [reply.reply() for reply in pending]

    def log_probabilities(
        self, sequences: Sequence[TokenSequence], adapter: Adapter | None = None
    ) -> list[LogProbability]:
        for sequence in sequences:
            self._chat.check_fits(sequence)
            self._check_context(len(sequence.tokens) + 1)
        with self._lock:
            lora = self._load_adapter(adapter) if adapter else None
        if self._adapts_output_layer:
            raise InputError(
                "vLLM gives no log-probabilities once an adapter changes the output layer. Use engine=transformers."
            )
        scorer = Scorer(partial(self._outputs, lora=lora), self._engine.vllm_config)
        [scored] = self._run_together([scorer.score(sequences)], lora)
        return scored

    def reload(self, model: Model, workload: Workload) -> bool:
        """Take the weights of a checkpoint that differs in nothing else, which spares a start and its compilation."""
        if not (self._may_reload and reloads_cleanly(self._engine.vllm_config)):
            return False
        if all_but_weights(model, workload) != self._all_but_weights:
            return False
        self._run(self._engine.pause_generation(mode="abort"))  # a call that failed may have left requests behind
        self._run(self._engine.collective_rpc("reload_checkpoint", args=(str(model.folder()),)))
        if not self._run(self._engine.reset_prefix_cache()):
            return False
        self._run(self._engine.resume_generation())
        self._model = model
        self._chat = ChatFormat.of(model)
        self._begin_without_adapters()
        return True

    def close(self) -> None:
        async def shut_down() -> None:
            self._engine.shutdown()

        self._run(shut_down())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._scratch.cleanup()

    def _begin_without_adapters(self) -> None:
        """After a start or a reload, vLLM holds no adapter."""
        self._checked_adapters.clear()
        self._adapts_output_layer = False
        if self._engine.vllm_config.lora_config and self._has_worker_extension:
            self._run(self._engine.collective_rpc("apply_output_layer_lora", args=(False,)))

    def _check_context(self, tokens: int) -> None:
        """Raise InputError if vLLM's context is too short, where it would cut the reply without a word."""
        room = self._engine.model_config.max_model_len
        if tokens > room:
            raise InputError(
                f"a prompt and its reply need {tokens:,} tokens, and vLLM's cache has room for {room:,}. "
                "Raise the engine's gpu_memory_share or tensor_parallel."
            )

    def _load_adapter(self, adapter: Adapter) -> Any:
        """Load an adapter into vLLM, and return its LoRARequest.

        vLLM caches adapters by id and prefixes by adapter name, so both must identify the adapter's content.
        """
        from vllm.lora.request import LoRARequest

        from sweeps.core.weights import with_published_names

        copy = Path(self._scratch.name, adapter.digest)
        if adapter.digest not in self._checked_adapters:
            self._settings.check(self._workload, [adapter])
            adapter.check_fits(self._model)
            if adapter.rank > self._workload.max_rank:
                raise UnitError(f"the adapter has rank {adapter.rank}, but {self._workload.max_rank} was declared.")
            self._check_no_layer_ignored(adapter)
            if not copy.exists():
                with_published_names(adapter, self._model, copy)
            self._checked_adapters.add(adapter.digest)
        # A counter, not part of the digest: ids must fit 32 bits, where two of many adapters would collide.
        lora_id = self._lora_ids.setdefault(adapter.digest, len(self._lora_ids) + 1)
        folder = copy if copy.exists() else adapter.folder
        lora = LoRARequest(adapter.digest, lora_id, str(folder.resolve()))
        self._run(self._engine.add_lora(lora))  # an error here is survivable; inside `generate` it is fatal
        return lora

    def _check_no_layer_ignored(self, adapter: Adapter) -> None:
        """Raise if vLLM would skip a layer of the adapter. The plan checks too, but perhaps where vLLM is missing."""
        from sweeps.core.weights import adapted_layers, layout_of

        if not self._has_worker_extension:
            return
        layout = layout_of(self._model)
        adapted = adapted_layers(adapter, self._model)
        layers = [layout.published_name(layer) or layer for layer in adapted]
        by_worker = self._run(self._engine.collective_rpc("ignored_lora_layers", args=(layers,)))
        # In a pipeline, each worker has only some of the layers.
        if ignored := set(layers).intersection(*by_worker):
            raise InputError(
                f"vLLM would not apply the adapter {adapter.folder} to {short_list(sorted(ignored))}. "
                "Use engine=transformers."
            )
        if layout.output_layer in adapted:
            self._adapts_output_layer = True
            self._run(self._engine.collective_rpc("apply_output_layer_lora", args=(True,)))

    async def _complete(self, reply: PendingReply, decoding: Decoding, allowed: list[int], lora: Any) -> None:
        """vLLM has no tokenizer here, so with stop strings its tokens are streamed, and the request is ended by us."""
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        sampling = SamplingParams(
            temperature=decoding.temperature,
            top_p=decoding.top_p,
            top_k=decoding.top_k or 0,
            seed=reply.seed,
            max_tokens=decoding.reply_tokens,
            allowed_token_ids=allowed or None,
            stop_token_ids=sorted(self._chat.stop_tokens),
            detokenize=False,
            output_kind=RequestOutputKind.DELTA if decoding.stop else RequestOutputKind.FINAL_ONLY,
        )
        async with aclosing(self._outputs(reply.prompt, sampling, lora)) as outputs:  # closing aborts the request
            async for output in outputs:
                completion = output.outputs[0]
                if completion.finish_reason not in (None, "stop", "length"):
                    raise UnitError(f"vLLM ended a request with the reason {completion.finish_reason!r}.")
                reply.add(completion.token_ids)
                if reply.is_finished and not output.finished:
                    return

    def _outputs(self, prompt: list[int], sampling: Any, lora: Any) -> Any:
        from vllm.inputs import tokens_input

        return self._engine.generate(tokens_input(prompt), sampling, uuid.uuid4().hex, lora_request=lora)

    def _run_together(self, calls: Sequence[Coroutine[Any, Any, T]], lora: Any) -> list[T]:
        async def gathered() -> list[T]:
            return await asyncio.gather(*calls)

        with self._group_lock.hold(group=self._isolate_base and lora is None):
            return self._run(gathered())

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the engine's event loop, and wait for its result."""
        from vllm.v1.engine.exceptions import EngineDeadError

        try:
            return asyncio.run_coroutine_threadsafe(work, self._loop).result()
        except EngineDeadError as error:
            raise EngineLostError("vLLM's engine process has died.") from error


class _GroupLock:
    """A lock for two groups of threads. Any number of one group may hold it, but never both groups at once."""

    def __init__(self) -> None:
        self._holders: Counter[bool] = Counter()
        self._changed = threading.Condition()

    @contextmanager
    def hold(self, group: bool) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._holders[not group])
            self._holders[group] += 1
        try:
            yield
        finally:
            with self._changed:
                self._holders[group] -= 1
                self._changed.notify_all()


class CauseHandler(logging.Handler):
    """In vLLM's processes: adds each exception that is logged to a file, as one line.

    When vLLM does not start, its own error only says to look above, in the log of another process.
    """

    def __init__(self, path: str) -> None:
        super().__init__(logging.ERROR)
        self._path = Path(path)

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        if error and self._path.parent.is_dir():
            with self._path.open("a", encoding="utf-8") as file:
                print(f"{type(error).__name__}: {first_line(error)}", file=file)


def _logging_config(folder: Path) -> Any:
    """A config for vLLM's logging that prints as its own does, and keeps exceptions in this folder too."""
    from vllm.config.logging import LoggingConfig
    from vllm.logger import DEFAULT_LOGGING_CONFIG

    config = json.loads(json.dumps(DEFAULT_LOGGING_CONFIG))
    config["handlers"]["causes"] = {"()": f"{__name__}.{CauseHandler.__name__}", "path": str(folder / "causes.txt")}
    config["loggers"]["vllm"]["handlers"].append("causes")
    (folder / "logging.json").write_text(json.dumps(config))
    return LoggingConfig(configure_logging=True, pylogging_config_file=str(folder / "logging.json"))


@contextmanager
def _explaining_failed_start(folder: Path) -> Iterator[None]:
    """Turn an error of vLLM's start into a UnitError with the first exception that its processes logged."""
    try:
        yield
    except Exception as error:
        file = folder / "causes.txt"
        logged = file.read_text(encoding="utf-8").splitlines() if file.exists() else []
        cause = logged[0] if logged else f"{type(error).__name__}: {first_line(error)}"
        is_occupied = any(phrase in cause for phrase in _OF_AN_OCCUPIED_GPU)
        error_class = DeviceOccupiedError if is_occupied else UnitError
        raise error_class(f"{cause.rstrip('. ')}. {_advice_for(cause)}".strip()) from error


def _advice_for(cause: str) -> str:
    for phrases, advice in _ADVICE.items():
        if any(phrase in cause for phrase in phrases):
            return advice
    return ""

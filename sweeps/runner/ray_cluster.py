"""Reaching Ray, at RAY_ADDRESS or locally on loopback; checking its nodes; and telling why a worker died."""

import logging
import os
import secrets
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from sweeps.config.cluster import Cluster
from sweeps.core import Hardware, InputError, first_line, short_list
from sweeps.jobs.events import Failed
from sweeps.jobs.failures import LESS_MEMORY
from sweeps.primitives.runtime import run_after_exit, scratch_folder
from sweeps.runner.devices import Amount, Need, probe_hardware
from sweeps.runner.worker import allowed_silence_s
from sweeps.store import Folder

_DRIVER_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "TUNE_DISABLE_AUTO_INIT": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_FORCE_TRIAL_CLEANUP_S": "2",
    "TUNE_MAX_PENDING_TRIALS_PG": "100000",  # we give it only as many as there is room for
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "RAY_AIR_NEW_OUTPUT": "0",
}
_LOCAL_TOKEN = secrets.token_hex(32)
"""One for all the runs of this process, as Ray's client keeps the first token that it reads."""
_CONNECT_WITHIN_S = 10
_ANSWER_WITHIN_S = 120
_BIRTH_FIELD = 20
"""Which field of /proc/PID/stat, after the name, holds the time of a process's birth."""
_LOCAL_STARTS = 3
_LONGEST_SOCKET_FOLDER_BYTES = 35
"""A socket's path may have 107 bytes, of which Ray takes about 70."""
_REMIND_EVERY_S = 60
_QUIET = {"log_to_driver": False, "logging_level": logging.ERROR}


@contextmanager
def connected(cluster: Cluster, address: str | None) -> Iterator[None]:
    """Ray, for the length of the block. A Ray that the caller has already started is used, and left running."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, _DRIVER_ENVIRONMENT))
        # Ray's client calls start a stock Ray when none is up, which a thread that outlives ours would trigger.
        stack.enter_context(mock.patch("ray._private.auto_init_hook.enable_auto_connect", False))
        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            on_sigterm = signal.getsignal(signal.SIGTERM)
            if address:
                _join(address)
            else:
                stack.enter_context(loopback_only())
                stack.enter_context(mock.patch.dict(os.environ, node_environment()))
                _start_local(cluster)
            if callable(on_sigterm) and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own handler aborts the process after three seconds
        yield


@contextmanager
def loopback_only() -> Iterator[None]:
    """Keep a Ray that is started in this block off the network.

    This is private API, and no public option does it: Ray's API server asks cloud metadata addresses which cloud it
    is on, even with the dashboard and usage stats off. Each patch raises if Ray has renamed its target.
    """
    with (
        mock.patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        without_api_server(),
    ):
        yield


@contextmanager
def without_api_server() -> Iterator[None]:
    """A head that is started in this block lacks the process that asks cloud metadata addresses."""
    with mock.patch("ray._private.node.Node.start_api_server"):
        yield


@contextmanager
def patient_start() -> Iterator[None]:
    """A node that is started in this block gets minutes to come up. Ray gives it 30 s, and has no option for that."""
    get_node = ray._private.services.get_node

    def wait_for_node(gcs_address: str, node_id: str) -> Any:
        deadline = time.monotonic() + _ANSWER_WITHIN_S
        while time.monotonic() < deadline:
            with suppress(RuntimeError):  # it has not registered yet
                return get_node(gcs_address, node_id)
            time.sleep(1)
        return get_node(gcs_address, node_id)

    with mock.patch("ray._private.services.get_node", wait_for_node):
        yield


def node_environment() -> dict[str, str]:
    """What a Ray node and its workers need on a busy machine, or under a long TMPDIR. The user's own values stand."""
    variables = {"RAY_agent_register_timeout_ms": "120000"}
    if len(os.fsencode(tempfile.gettempdir())) > _LONGEST_SOCKET_FOLDER_BYTES:
        variables |= {"RAY_TMPDIR": "/tmp", "VLLM_RPC_BASE_PATH": "/tmp"}
    return {name: os.environ.get(name, value) for name, value in variables.items()}


def _start_local(cluster: Cluster) -> None:
    """Ray gives its start 30 s, which a busy machine or a slow disk can take. The next start finds its files cached."""
    if "RAY_AUTH_TOKEN_PATH" not in os.environ:  # given no token, Ray makes one and leaves it in the home folder
        os.environ.setdefault("RAY_AUTH_TOKEN", _LOCAL_TOKEN)
    for starts_left in reversed(range(_LOCAL_STARTS)):
        try:
            with _ending_a_half_started_node():
                ray.init("local", num_cpus=cluster.cpus, num_gpus=cluster.gpus, include_dashboard=False, **_QUIET)
            [raylet] = ray._private.worker.global_worker.node.all_processes["raylet"]
            _end_with_this_process(psutil.Process(raylet.process.pid).children())
            return
        except Exception as error:  # Ray raises the bare class when its start times out
            if not (starts_left and "timed out" in str(error).lower()):
                logs = Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir(), "ray/session_latest/logs")
                raise InputError(
                    f"a local Ray did not start ({first_line(error)}). Its logs are in {logs}. "
                    "cluster=inline needs no Ray."
                ) from error


def _end_with_this_process(processes: Sequence[psutil.Process]) -> None:
    """After a SIGKILL of the driver, Ray's agents would try for a minute or more to report it to their dead head.

    A process id may have been given out again by then, so each is killed only if it still has its time of birth.
    """
    identities = []
    for process in processes:
        with suppress(OSError):
            born = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[_BIRTH_FIELD - 1]
            identities.append(f"{process.pid}:{born}")
    born_now = f"""$(sed 's/.*) //' "/proc/${{one%:*}}/stat" | cut -d ' ' -f {_BIRTH_FIELD})"""
    script = f'for one in $0; do [ "{born_now}" = "${{one#*:}}" ] && kill -s KILL "${{one%:*}}"; done'
    run_after_exit(script, " ".join(identities))


@contextmanager
def _ending_a_half_started_node() -> Iterator[None]:
    """When a node's start raises, Ray keeps no handle on it, and its processes would stay until ours ends."""
    node_class = ray._private.node.Node
    start = node_class.start_head_processes
    with mock.patch.object(node_class, "start_head_processes", autospec=True, side_effect=start) as started:
        try:
            yield
        except Exception:
            ray.shutdown()
            for call in started.call_args_list:
                call.args[0].kill_all_processes(check_alive=False, wait=True)
            raise


def _join(address: str) -> None:
    from sweeps.config.user_files import copy_own_modules  # workers import this module, and need no config

    if address.startswith(("ray://", "http://", "https://")):
        raise InputError(f"RAY_ADDRESS is {address}. Run on a node of the cluster, with HOST:PORT of its head or auto.")
    host, _, port = address.rpartition(":")
    try:
        if port.isdecimal():  # Ray itself would try for minutes
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_WITHIN_S).close()
        with scratch_folder() as modules:
            sent_already = "working_dir" in os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "")  # by `ray job submit`
            send = not sent_already and copy_own_modules(Path.cwd(), Path(modules))
            ray.init(address, runtime_env={"working_dir": modules} if send else None, **_QUIET)
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        fix = "Unset RAY_ADDRESS to run locally."
        if "token" in str(error).lower() or "authenticat" in str(error).lower():
            fix = "Set RAY_AUTH_MODE=token and the cluster's RAY_AUTH_TOKEN."
        raise InputError(f"cannot join the Ray cluster at {address} ({first_line(error)}). {fix}") from error


def nodes() -> list[Amount]:
    alive = (node["Resources"] for node in ray.nodes() if node["Alive"])
    return [Amount(resources.get("CPU", 0), resources.get("GPU", 0)) for resources in alive]


def worker_hardware(wait_s: float) -> Hardware:
    """The hardware of a GPU node if there is one. The driver's own may be nothing like it."""
    has_gpu = any(node.gpus for node in nodes())
    sliver = {"num_cpus": 0, "num_gpus": 0.01} if has_gpu else {"num_cpus": 0.01, "num_gpus": 0}
    probe = ray.remote(**sliver, max_calls=1)(probe_hardware)
    try:
        hardware: Hardware = ray.get(probe.remote(use_gpu=has_gpu), timeout=wait_s)
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None)
        if isinstance(cause, InputError):
            raise cause from None
        raise InputError(
            f"no worker could report its hardware ({type(error).__name__}). Check that the cluster has room and "
            "that steady-sweeps is installed on its nodes."
        ) from error
    return hardware


def on_every_node(function: Callable[..., Any], *arguments: object) -> dict[str, Any]:
    """Call a function on every living node. Returns its result or error, by the node's address."""
    remote_function = ray.remote(num_cpus=0, max_calls=1)(function)
    calls = {}
    for node in ray.nodes():
        if node["Alive"]:
            name = f"{node['NodeManagerAddress']} ({node['NodeID'][:6]})"
            on_node = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            calls[name] = remote_function.options(scheduling_strategy=on_node).remote(*arguments)
    ray.wait(list(calls.values()), num_returns=len(calls), timeout=_ANSWER_WITHIN_S)
    results = {}
    for name, call in calls.items():
        try:
            results[name] = ray.get(call, timeout=1)
        except (ray.exceptions.RayTaskError, ray.exceptions.RuntimeEnvSetupError) as error:
            results[name] = InputError(str(error).strip().splitlines()[-1])
        except ray.exceptions.RayError:
            continue  # it has gone since it was listed
    return results


def check_reach(folder: Folder, model_folders: Sequence[str]) -> None:
    """Raise InputError unless every node sees the store that the driver sees, and these folders."""
    name = f".probe-{secrets.token_hex(4)}"
    token = secrets.token_hex(8)
    existed = folder.exists()
    try:
        folder.write(name, token)
    except OSError as error:
        raise InputError(f"cannot write to {folder.location}: {first_line(error)}") from error
    try:
        answers = on_every_node(_problem_here, folder.absolute, name, token, list(model_folders))
    finally:
        folder.delete(name)
        if not existed:
            folder.delete_if_empty()
    failing = [node for node, problem in answers.items() if problem]
    if failing:
        raise InputError(f"the node {short_list(failing)} cannot work for this sweep: {answers[failing[0]]}")


def _problem_here(location: str, name: str, token: str, model_folders: Sequence[str]) -> str | None:
    try:
        folder = Folder(location)
        if folder.read(name).decode() != token:
            raise FileNotFoundError("it reads another file")
        probe = f"{name}-{socket.gethostname()}-{os.getpid()}"
        folder.write(probe, token)
        folder.delete(probe)
    except (OSError, InputError) as error:
        return (
            f"it cannot see the store {location} ({first_line(error)}). "
            "Use a folder that all nodes mount at one path, or s3:// with credentials on each node."
        )
    for path in model_folders:
        if not (Path(path) / "config.json").is_file():
            return f"it cannot see the model folder {path}. Put it on a shared disk, or use a hub repo."
    return None


def ask_autoscaler(workers: Sequence[Amount]) -> None:
    """Replace the request to the autoscaler. We submit only what fits, so it would see no demand otherwise."""
    from ray.autoscaler.sdk import request_resources

    bundles = []
    for worker in workers:
        sizes = {"CPU": worker.cpus, "GPU": worker.gpus}
        if any(sizes.values()):
            bundles.append({name: size for name, size in sizes.items() if size})
    request_resources(bundles=bundles)


def wait_for_room(needs: Sequence[Need], wait_s: float, note: Callable[[str], None]) -> None:
    """Returns when each need fits on some node. Raises InputError when the time is up."""
    deadline = time.monotonic() + wait_s
    noted_at = -float(_REMIND_EVERY_S)
    while True:
        living = nodes()
        unmet = [(name, amount) for name, amount in needs if not amount.fits_any(living)]
        if not unmet:
            return
        name, amount = unmet[0]
        if time.monotonic() >= deadline:
            raise InputError(
                f"{name} needs {amount} on one node, and no such node came within {wait_s:g} s. "
                "Raise cluster.wait_s, or check the autoscaler."
            )
        if time.monotonic() - noted_at >= _REMIND_EVERY_S:
            ask_autoscaler([amount for _, amount in needs])
            note(f"Waiting up to {deadline - time.monotonic():.0f} s for a node with {amount}, which {name} needs.")
            noted_at = time.monotonic()
        time.sleep(0.5)


@dataclass
class Silence:
    """The time for which the driver knows of no progress of a worker."""

    since: float = field(default_factory=time.monotonic)
    reports_progress: bool = False

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.since

    def end(self) -> None:
        self.since = time.monotonic()

    def is_hang(self, hang_s: float) -> bool:
        return self.seconds >= allowed_silence_s(hang_s, reports_progress=self.reports_progress)


def death(who: str, error: str, silence: Silence, hang_s: float) -> Failed:
    """The failure of a worker that died. `error` is Ray's message."""
    most_retries = None
    if "ModuleNotFoundError" in error:
        missing = error[error.rindex("ModuleNotFoundError") :].splitlines()[0]
        message = f"{missing}. Every node needs steady-sweeps and the libraries that your modules import."
    elif silence.is_hang(hang_s) and silence.reports_progress:
        message = f"{who} hung: it made no progress for {hang_s:g} s, which is cluster.hang_s."
    elif silence.is_hang(hang_s):
        most_retries = 1  # it may only be slow, and would then be so again
        limit_s = allowed_silence_s(hang_s, reports_progress=False)
        message = (
            f"{who} hung, as far as can be told: it made no progress for {hang_s:g} s, which is cluster.hang_s, nor "
            f"within the {limit_s:g} s that work gets which has never reported any. If it was at work, have it log "
            "its steps, or raise cluster.hang_s."
        )
    elif "OutOfMemoryError" in error or "running low on memory" in error:
        message = f"{who} was killed, because its node ran out of memory. {LESS_MEMORY}"
    elif "node has died" in error or "node was terminated" in error or "node died" in error:
        message = f"{who} was lost with its node."
    else:
        message = f"{who} died."
    return with_log_folder(Failed("", message, error, process_died=True, most_retries=most_retries))


def with_log_folder(failed: Failed) -> Failed:
    folder = ray._private.worker._global_node.get_logs_dir_path()
    return replace(failed, message=f"{failed.message.rstrip('.')}. Its log is in {folder} on its node.")

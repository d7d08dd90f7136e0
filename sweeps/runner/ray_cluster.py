"""Reaching Ray, which is the cluster at RAY_ADDRESS or a local one on loopback, and checking its nodes."""

import logging
import os
import secrets
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from sweeps.config.cluster import Cluster
from sweeps.core import Hardware, InputError, first_line, short_list
from sweeps.primitives.runtime import scratch_folder
from sweeps.runner.devices import Amount, probe_hardware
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
                # Given no token, Ray makes one and leaves it in the home folder.
                if "RAY_AUTH_TOKEN_PATH" not in os.environ:
                    os.environ.setdefault("RAY_AUTH_TOKEN", _LOCAL_TOKEN)
                ray.init("local", num_cpus=cluster.cpus, num_gpus=cluster.gpus, include_dashboard=False, **_QUIET)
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
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        yield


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
        token = "token" in str(error).lower() or "authenticat" in str(error).lower()
        fix = "Unset RAY_ADDRESS to run locally."
        if token:
            fix = "Set RAY_AUTH_MODE=token and the cluster's RAY_AUTH_TOKEN."
        raise InputError(f"cannot join the Ray cluster at {address} ({first_line(error)}). {fix}") from error


def nodes() -> list[Amount]:
    alive = (node["Resources"] for node in ray.nodes() if node["Alive"])
    return [Amount(resources.get("CPU", 0), resources.get("GPU", 0)) for resources in alive]


def worker_hardware(wait_s: float) -> Hardware:
    """The hardware of a GPU node if there is one. The driver's own may be nothing like it."""
    gpu = any(node.gpus for node in nodes())
    probe = ray.remote(num_cpus=0 if gpu else 0.01, num_gpus=0.01 if gpu else 0, max_calls=1)(probe_hardware)
    try:
        hardware: Hardware = ray.get(probe.remote(use_gpu=gpu), timeout=wait_s)
    except ray.exceptions.RayError as error:
        if isinstance(cause := getattr(error, "cause", None), InputError):
            raise cause from None
        raise InputError(
            f"no worker could report its hardware ({type(error).__name__}). Check that the cluster has room and "
            "that steady-sweeps is installed on its nodes."
        ) from error
    return hardware


def log_folder() -> str:
    return str(ray._private.worker._global_node.get_logs_dir_path())


_ANSWER_WITHIN_S = 120
_REMIND_EVERY_S = 60


def on_every_node(function: Callable[..., Any], *arguments: object) -> dict[str, Any]:
    """Call a function on every living node. Returns its result or error, by the node's address."""
    calls = {
        f"{node['NodeManagerAddress']} ({node['NodeID'][:6]})": ray.remote(num_cpus=0, max_calls=1)(function)
        .options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False))
        .remote(*arguments)
        for node in ray.nodes()
        if node["Alive"]
    }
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
    name, token = f".probe-{secrets.token_hex(4)}", secrets.token_hex(8)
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
    if problems := {node: str(problem) for node, problem in answers.items() if problem}:
        raise InputError(f"the node {short_list(problems)} cannot work for this sweep: {next(iter(problems.values()))}")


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

    bundles = [{name: size for name, size in (("CPU", each.cpus), ("GPU", each.gpus)) if size} for each in workers]
    request_resources(bundles=list(filter(None, bundles)))


def wait_for_room(needs: Sequence[tuple[str, Amount]], wait_s: float, note: Callable[[str], None]) -> None:
    """Returns when each need fits on some node, or when the time is up."""
    deadline, noted_at = time.monotonic() + wait_s, -float(_REMIND_EVERY_S)
    while time.monotonic() < deadline:
        unmet = [(name, each) for name, each in needs if not any(node.holds(each) for node in nodes())]
        if not unmet:
            return
        if time.monotonic() - noted_at >= _REMIND_EVERY_S:
            ask_autoscaler([each for _, each in needs])
            name, each = unmet[0]
            note(f"Waiting up to {deadline - time.monotonic():.0f} s for a node with {each}, which {name} needs.")
            noted_at = time.monotonic()
        time.sleep(0.5)

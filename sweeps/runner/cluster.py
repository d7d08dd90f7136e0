"""Reaching Ray: the cluster at RAY_ADDRESS, or a local one that talks to nothing but loopback."""

import logging
import os
import secrets
import signal
import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import ray

from sweeps.config.cluster import Cluster
from sweeps.core import Hardware, InputError, first_line
from sweeps.runner.devices import Amount
from sweeps.runner.hardware import probe_hardware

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
        with tempfile.TemporaryDirectory(prefix="sweeps-modules-") as modules:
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

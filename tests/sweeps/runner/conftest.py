import subprocess
import sys

import pytest

_HOLD_A_CLUSTER = """
import sys, ray
from sweeps.runner.ray_cluster import loopback_only
with loopback_only():
    print(ray.init("local", num_cpus=3, include_dashboard=False).address_info["address"], flush=True)
sys.stdin.read()
ray.shutdown()
"""


@pytest.fixture(scope="module")
def cluster():
    """The environment that joins a Ray which another process has started."""
    environment = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "a-token-for-tests"}
    command = ["env", *(f"{key}={value}" for key, value in environment.items()), sys.executable, "-c", _HOLD_A_CLUSTER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        address = holder.stdout.readline().strip()
        yield environment | {"RAY_ADDRESS": address, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

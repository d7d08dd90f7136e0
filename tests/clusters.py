"""A real Ray cluster on one machine: each node has its own network namespace, host name and disk, and a logical GPU.

The namespaces are joined by a bridge and have no route out. Needs root, iproute2, and SeaweedFS's `weed`.
"""

import contextlib
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WEED = shutil.which("weed") or shutil.which("weed", path=Path(__file__).parents[1] / ".venv-s3" / "bin")
PRIVILEGED = subprocess.run("unshare --net --mount --uts true", shell=True, capture_output=True).returncode == 0
POSSIBLE = bool(shutil.which("ip") and PRIVILEGED)
_NETWORK = "10.77.0"
_STORE = f"{_NETWORK}.100"


def address_of(number):
    return f"{_NETWORK}.{number}" if number else _STORE


class Hosts:
    """Numbered network namespaces, and the processes in them. Number 0 holds the bridge."""

    def __init__(self):
        self._name = f"sweeps{secrets.token_hex(3)}"
        self._folder = Path(tempfile.mkdtemp(prefix="ray"))
        self._spaces = []
        self._processes = []
        self.environment = {}

    def __exit__(self, *_):
        for number in self._spaces:
            self.kill_node(number)
            subprocess.run(["ip", "netns", "delete", self._space(number)], check=True)
        for process in self._processes:
            process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)

    def on(self, number):
        """The start of a command that runs in a node's network."""
        return ["ip", "netns", "exec", self._space(number)]

    def kill_node(self, number):
        """As if its power were cut."""
        while pids := self.pids(number):
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.1)

    def pids(self, number):
        """All of them were started here, since nothing else can enter the namespace."""
        listed = subprocess.run(
            ["ip", "netns", "pids", self._space(number)], capture_output=True, text=True, check=True
        )
        return [int(pid) for pid in listed.stdout.split()]

    def _until(self, is_so, log):
        deadline = time.monotonic() + 180
        while not is_so():
            assert time.monotonic() < deadline, log.read_text()[-3000:]
            time.sleep(0.5)

    def _start(self, number, command):
        environment = os.environ | self.environment | {"PYTHONUNBUFFERED": "1"}
        environment.pop("RAY_ADDRESS", None)
        with (log := self._folder / f"{number}.log").open("w") as file:
            self._processes.append(
                subprocess.Popen(
                    [*self.on(number), *command],
                    env=environment,
                    cwd="/",
                    stdout=file,
                    stderr=file,
                    start_new_session=True,
                )
            )
        return log

    def _add_bridge(self):
        self._add_space(0)
        self._ip(0, "link add bridge type bridge", f"addr add {address_of(0)}/24 dev bridge", "link set bridge up")

    def _add_host(self, number):
        self._add_space(number)
        self._ip(0, f"link add to{number} type veth peer name eth0 netns {self._space(number)}")
        self._ip(0, f"link set to{number} master bridge up")
        self._ip(number, f"addr add {address_of(number)}/24 dev eth0", "link set eth0 up")

    def _add_space(self, number):
        subprocess.run(["ip", "netns", "add", self._space(number)], check=True)
        self._spaces.append(number)
        self._ip(number, "link set lo up")

    def _ip(self, number, *commands):
        for command in commands:
            subprocess.run(["ip", "-n", self._space(number), *command.split()], check=True)

    def _space(self, number):
        return f"{self._name}-{number}"


class Cluster(Hosts):
    """Node 1 is the head, where the driver runs. The other nodes see none of the `private` folders."""

    def __init__(self, private=(), *, s3=True):
        super().__init__()
        self._s3 = s3
        self._private = [str(folder) for folder in private]
        self.environment = {
            "RAY_ADDRESS": f"{_NETWORK}.1:6379",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_health_check_period_ms": "1000",
            "RAY_health_check_failure_threshold": "4",
            "RAY_enable_worker_prestart": "0",
            "AWS_ENDPOINT_URL": f"http://{_STORE}:8333",
            "AWS_ACCESS_KEY_ID": "tests",
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def __enter__(self):
        try:
            self._add_bridge()
            (self._folder / "s3").mkdir()
            limits = ["-master.volumeSizeLimitMB=64", "-volume.max=100", "-master.telemetry=false"]
            if self._s3:
                self._start(0, [WEED, "server", "-s3", f"-ip={_STORE}", f"-dir={self._folder / 's3'}", *limits])
            self.start_node(1)
            if self._s3:
                self._wait_for_bucket()
        except BaseException:
            self.__exit__()
            raise
        return self

    def start_node(self, number, gpus=1):
        if number not in self._spaces:
            self._add_host(number)
        (session := self._folder / "t").mkdir(exist_ok=True)
        ray = [str(Path(sys.executable).with_name("ray")), "start", "--block", f"--node-ip-address={_NETWORK}.{number}"]
        ray += ["--num-cpus=2", f"--num-gpus={gpus}", "--object-store-memory=100000000", "--disable-usage-stats"]
        head = ["--head", "--include-dashboard=false", f"--temp-dir={session}"]
        ray += head if number == 1 else [f"--address={self.environment['RAY_ADDRESS']}"]
        hidden = [] if number == 1 else [*self._private, str(session)]
        setup = 'hostname "$0"; while [ "$1" != -- ]; do mount -t tmpfs none "$1"; shift; done; shift; exec "$@"'
        log = self._start(
            number, ["unshare", "--uts", "--mount", "sh", "-ec", setup, f"node{number}", *hidden, "--", *ray]
        )
        self._until(lambda: "Ray runtime started" in log.read_text(), log)

    def python(self, code, *arguments):
        """Run on the head. Returns the process, ended."""
        command = [*self.on(1), sys.executable, "-c", code, *arguments]
        return subprocess.run(command, env=os.environ | self.environment, capture_output=True, text=True, check=False)

    def _wait_for_bucket(self):
        code = (
            "import pyarrow.fs as fs; s3 = fs.FileSystem.from_uri('s3://results?allow_bucket_creation=true')[0]; "
            "s3.create_dir('results'); s3.open_output_stream('results/ready').close()"
        )
        self._until(lambda: self.python(code).returncode == 0, self._folder / "0.log")

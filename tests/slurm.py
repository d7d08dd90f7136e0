"""A real Slurm on one machine: a controller and two nodes, in network namespaces that have no route out.

Each host has its own name, processes and scratch folders. As on Debian, its own name stands for 127.0.1.1 there. A
node's eight GPUs are copies of /dev/null. Slurm follows a job's processes by their parents, so the machine's cgroups
stay as they are. Needs root, iproute2, and Debian's slurmctld, slurmd, slurm-client and munge.
"""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

from tests import clusters

POSSIBLE = clusters.POSSIBLE and all(map(shutil.which, ["slurmctld", "slurmd", "sbatch", "munged"]))
NODES = (1, 2)
_NAMES = ("control", "node1", "node2")
_SCRATCH = "/run/scratch/of/a/user/at/a/site/with/long/paths"

_CONFIG = """
ClusterName=tests
SlurmctldHost=control
SlurmUser=root
AuthInfo=cred_expire=20  # a requeued job waits this long
StateSaveLocation=/run/slurm
SlurmdSpoolDir=/run/slurm
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=node[1-2] CPUs=2 RealMemory=8000 Gres=gpu:8
PartitionName=usual Nodes=ALL PriorityTier=1 PreemptMode=REQUEUE Default=YES
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""
_BOOT = """
folder=$1 name=$2 daemon=$3
hostname "$name"
mount --bind "$folder/$name.hosts" /etc/hosts
mount --bind "$folder/nsswitch.conf" /etc/nsswitch.conf
mount -t tmpfs none /dev/shm
mount -t tmpfs -o mode=755 none /run
mkdir -p /run/munge /run/slurm /tmp/ray "$TMPDIR"
mount -t tmpfs none /tmp/ray
for gpu in 0 1 2 3 4 5 6 7; do mknod /run/gpu$gpu c 1 3; done
munged --force --key-file="$folder/munge.key" --log-file=/run/munge/log --seed-file=/run/munge/seed
"$daemon" -D &
wait
"""


class Slurm(clusters.Hosts):
    """A job in the partition `urgent` preempts one in `usual`, which is the default."""

    def __enter__(self):
        self.environment = {
            "SLURM_CONF": str(self._folder / "slurm.conf"),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "TMPDIR": _SCRATCH,
        }
        try:
            self._write_config()
            self._add_bridge()
            log = self._boot(0, "slurmctld")
            self._until(lambda: "Running as primary controller" in log.read_text(), log)
            for number in NODES:
                self._add_host(number)
                self._boot(number, "slurmd")
            self._until(lambda: self.command("sinfo", "--noheader", "--format=%T") == "idle", log)
            self._daemons = self._pids_on_nodes()
        except BaseException:
            self.__exit__()
            raise
        return self

    def command(self, *arguments, **environment):
        """Run on the controller, in the working folder. Returns what it printed."""
        host = self._processes[0].pid
        spaces = ["--net", "--mount", "--uts", f"--pid=/proc/{host}/ns/pid_for_children"]
        command = ["nsenter", f"--target={host}", *spaces, "env", f"--chdir={Path.cwd()}", *map(str, arguments)]
        variables = os.environ | self.environment | environment
        done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def submit(self, *arguments, **environment):
        """Returns the job's id."""
        return self.command("sbatch", "--parsable", *arguments, **environment)

    def job(self, job_id):
        """Its fields, such as JobState and ExitCode."""
        words = self.command("scontrol", "show", "job", job_id).split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def leftovers(self):
        """The command lines of the nodes' processes, but for those that they have had since they came up."""
        lines = []
        for pid in self._pids_on_nodes() - self._daemons:
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                lines.append(Path(f"/proc/{pid}/cmdline").read_text().replace("\0", " "))
        return lines

    def _pids_on_nodes(self):
        return {pid for number in NODES for pid in self.pids(number)}

    def _write_config(self):
        (self._folder / "slurm.conf").write_text(_CONFIG)
        (self._folder / "gres.conf").write_text("Name=gpu File=/run/gpu[0-7]\n")
        (self._folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (self._folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        (self._folder / "munge.key").touch(mode=0o600)
        (self._folder / "munge.key").write_bytes(secrets.token_bytes(128))
        addresses = {name: clusters.address_of(number) for number, name in enumerate(_NAMES)}
        for name in _NAMES:
            seen = addresses | {name: "127.0.1.1", "localhost": "127.0.0.1"}
            (self._folder / f"{name}.hosts").write_text("".join(f"{seen[host]} {host}\n" for host in seen))

    def _boot(self, number, daemon):
        alone = ["unshare", "--uts", "--mount", "--pid", "--fork", "--mount-proc"]
        return self._start(number, [*alone, "bash", "-ec", _BOOT, "boot", str(self._folder), _NAMES[number], daemon])

"""What a worker does to its own process."""

import gc
import os
import subprocess

from sweeps.primitives.runtime import trim_heap

_REAPER = 'read _; kill -KILL -- "-$0"'


def hide_gpus() -> None:
    """Hide all GPUs from a worker that holds none. Ray would still let it see them."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def release_memory() -> None:
    """Return freed memory to the system.

    Tune gives each trial a new thread, and glibc keeps what each thread has freed: gigabytes after ten trials.
    """
    gc.collect()
    trim_heap()


def kill_children_on_exit() -> "subprocess.Popen[bytes]":
    """However this process dies, its later children die too, as long as the result is kept.

    vLLM's would otherwise keep their GPU. A shell kills our process group when its pipe from here closes.
    """
    if os.getpgid(0) != os.getpid():
        os.setpgid(0, 0)
    return subprocess.Popen(["bash", "-c", _REAPER, str(os.getpid())], stdin=subprocess.PIPE, start_new_session=True)

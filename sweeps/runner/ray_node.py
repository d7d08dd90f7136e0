"""`python -m sweeps.runner.ray_node ARGUMENTS` is `ray start ARGUMENTS`, as scripts/slurm_job.sh needs it.

The node asks no cloud metadata address, and starts on a busy machine or under a long TMPDIR. It has no dashboard, and
takes no `ray job`.
"""

import os
import sys

from ray.scripts.scripts import start

from sweeps.runner.ray_cluster import node_environment, patient_start, without_api_server

if __name__ == "__main__":
    os.environ.update(node_environment())
    with without_api_server(), patient_start():
        start(sys.argv[1:])

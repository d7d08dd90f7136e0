"""The settings that the runner needs of a sweep as a whole."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from sweeps.primitives.cards import parse_hardware
from sweeps.primitives.settings import Settings


class Cluster(Settings):
    """Where and how units run. None of it is in a unit's key."""

    schedule: Literal["auto", "streaming", "staged", "inline"] = "auto"
    """The order of work. `auto` streams where there are enough GPUs to train, generate and judge at once, and
    otherwise runs in stages. `inline` runs every unit in this process, with no Ray, for debugging."""
    cpus: Annotated[int, Field(ge=1)] | None = None
    """The number of cores of a local Ray. Default: all."""
    gpus: Annotated[int, Field(ge=0)] | None = None
    """The number of GPUs of a local Ray. Default: all. With `autoscaling`, 1 or more waits for a GPU node first."""
    hardware: str | None = None
    """The GPUs that `sweeps plan` is to plan for in place of this machine's, as in `8xH100`. A run goes by those that
    it finds."""
    autoscaling: bool = False
    """Ask the cluster's autoscaler for nodes, and wait for those that a request needs in place of refusing it."""
    wait_s: Annotated[float, Field(gt=0)] = 600
    """Give up when Ray has had no room for any of our work for this long."""
    hang_s: Annotated[float, Field(gt=0, le=1e7)] = 3600
    """Work that reports its progress, as a trainer that logs steps does, is killed as hung after this long with none.
    Work that has never reported any gets ten times as long. A forward pass of a torch module counts as progress."""
    retries: Annotated[int, Field(ge=0)] = 3
    """How often a unit is tried again after the process that ran it has died or hung."""
    save_every_s: Annotated[float, Field(gt=0)] = 600
    """How often a training run stores the state from which it can resume. A state that takes long to save is stored
    less often, so that saving takes at most a tenth of the time."""
    max_device_hours: Annotated[float, Field(gt=0)] | None = None
    """The budget of one run, in hours of a GPU, or without GPUs of a worker. No unit begins once it is spent,
    nor one that is known to take more than is left."""
    fail_early: bool = True
    """Try each engine, judge and measure on the base before long training, and stop if one fails. Also stop a run that
    is sure to pass an engine's `max_cost`, or to fill a disk."""

    @field_validator("hardware")
    @classmethod
    def _names_known_gpus(cls, hardware: str | None) -> str | None:
        if hardware is not None:
            parse_hardware(hardware)
        return hardware


class Callbacks(Settings):
    """The trackers that get each run's training steps and scores, and the sweep's table."""

    tensorboard: Annotated[str, Field(min_length=1)] | None = None
    """A local folder for TensorBoard's event files."""
    mlflow: dict[str, Any] | None = None
    """MLflow's `tracking_uri`, `registry_uri`, `experiment_name` and `tags`, as in `{tracking_uri: ...}`."""
    wandb: dict[str, Any] | None = None
    """Arguments of `wandb.init`, as in `{project: ...}`, and `api_key_file`, `excludes` and `upload_timeout`."""

    @model_validator(mode="after")
    def _holds_no_secret(self) -> Self:
        for name in (*(self.mlflow or {}), *(self.wandb or {})):
            if re.search("api_key$|token|password", name):
                raise ValueError(f"{name} would be stored with the results. Use the environment")
        return self

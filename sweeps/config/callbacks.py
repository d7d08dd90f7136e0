"""Where training is logged, besides the results folder."""

import re
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from sweeps.core import Settings


class Callbacks(Settings):
    """Tune's logger callbacks. Each training run is one trial to them, even in a stack."""

    tensorboard: Annotated[str, Field(min_length=1)] | None = None
    """A local folder for TensorBoard's event files."""
    mlflow: dict[str, Any] | None = None
    """The arguments of Tune's `MLflowLoggerCallback`: `{tracking_uri: ..., experiment_name: ...}`."""
    wandb: dict[str, Any] | None = None
    """The arguments of Tune's `WandbLoggerCallback`: `{project: ...}`."""

    @model_validator(mode="after")
    def _holds_no_secret(self) -> Self:
        for name in (*(self.mlflow or {}), *(self.wandb or {})):
            if re.search("api_key$|token|password", name):
                raise ValueError(f"{name} would be stored with the results. Use the environment")
        return self

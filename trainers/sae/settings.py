"""The settings that every sparse autoencoder has."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field

from sweeps.core import Activations, DataSet, InputError, Model, StackTrainer, TrainingRun, UnitError

if TYPE_CHECKING:
    from trainers.sae.sparsity import Sparsity


class SaeTrainer(StackTrainer):
    """Inputs are centred, atoms keep unit norm, and the loss is a row's summed squared error plus its penalty."""

    tunes_model = False
    pauses = True

    expansion: Annotated[float, Field(gt=0)] = 4
    """Atoms for each dimension of the activations."""
    lr: Annotated[float, Field(gt=0)] = 3e-3
    """Adam's learning rate."""
    steps: Annotated[int, Field(ge=1)] = 3000
    """Of the optimiser."""
    batch_size: Annotated[int, Field(ge=1)] = 512
    """Rows in each step."""
    settle_share: Annotated[float, Field(ge=0, le=1)] = 0.2
    """The last share of the steps, in which the rate falls to zero and no latent is revived."""
    raw_gradients: bool = False
    """Keep the part of an atom's gradient that lies along it, which renormalising undoes. The plainest SAEs do. It
    misleads Adam, and atoms find their features more slowly."""
    scale_inputs: bool = True
    """Train on rows whose mean squared norm is 1, so that one grid serves activations of any magnitude."""
    revive_after_steps: Annotated[int, Field(ge=1)] | None = 250
    """A latent that has not fired for this many steps starts again, pointing at a badly explained row."""
    refit: Literal["never", "noisy", "always"] = "never"
    """Before settling, replace each atom by the mean of the rows that project on it most, and fit the encoder to
    those atoms. It helps with noise and harms features that fire together; `noisy` goes by the noise floor."""
    refit_share: Annotated[float, Field(gt=0, le=1)] = 0.02
    """The share of rows in that mean."""
    noisy_above: Annotated[float, Field(ge=0)] = 0.2
    """The noise floor above which activations are `noisy`: their 5th-percentile norm over the root mean square."""

    def atoms(self, width: int) -> int:
        return max(round(self.expansion * width), 1)

    def prefixes(self, atoms: int) -> list[int]:
        """How many leading atoms each reconstruction in the loss uses."""
        return [atoms]

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.expansion, self.steps, self.batch_size

    @classmethod
    @abstractmethod
    def sparsity(cls, members: Sequence[Self], width: int, device: str) -> "Sparsity": ...

    def check(self, model: Model, data: DataSet) -> list[str]:
        Activations.require(data, type(self).__name__)
        if self.refit != "never" and self.settle_share * self.steps < 1:
            raise InputError("trainer.refit needs steps in which the encoder adapts. Raise trainer.settle_share.")
        return []

    def memory_bytes(self, data: DataSet) -> int:
        """Two matrices with their gradients, Adam's moments and a temporary; and a batch's codes, a few times."""
        width = Activations.require(data, type(self).__name__).width
        return 4 * (10 * width * self.atoms(width) + 6 * self.batch_size * (self.atoms(width) + width))

    @classmethod
    def train_stack(cls, members: Sequence[tuple[Self, TrainingRun]]) -> list[list[str] | UnitError]:
        from trainers.sae.loop import fit

        return fit(members)

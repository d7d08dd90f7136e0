"""Dictionaries that learn no features, which an SAE should beat."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from sweeps.core import Dictionary, TrainingRun, UnitError, derive_seed, torch_device
from trainers.sae.architectures import TopKSae

if TYPE_CHECKING:
    from torch import Tensor


class Baseline(TopKSae):
    """A TopK dictionary that is fitted in closed form to a sample of the stored rows."""

    is_listed: ClassVar[bool] = False

    pauses = False

    @property
    def shape(self) -> Any:
        return None

    @property
    def training_tokens(self) -> int:
        return 0

    @abstractmethod
    def directions(self, rows: "Tensor", seed: int) -> "Tensor":
        """The atoms, as unit rows, for these centred rows."""

    @classmethod
    def train_stack(cls, members: Sequence[tuple[Any, TrainingRun]]) -> list[list[str] | UnitError]:
        return [baseline._fit(run) for baseline, run in members]

    def _fit(self, run: TrainingRun) -> list[str]:
        import torch

        from trainers.sae.planting import draw_amounts
        from trainers.sae.row_batches import Batches

        batches = Batches(run.data, [True], torch_device())
        rows = batches.sample
        if self.planted:
            features = self.planted.features(batches.width)
            amounts = draw_amounts(features, len(rows), derive_seed(run.seed, "planted"))
            rows = rows + batches.median_norm(0) * torch.from_numpy(amounts @ features.directions).to(rows.device)
            features.write(run.checkpoint)
        atoms, some = self.directions(rows, run.seed), rows[:: len(rows) // 2048 + 1]
        values, latents = (some @ atoms.T).topk(self.k)
        rebuilt = torch.nn.functional.embedding_bag(latents, atoms, mode="sum", per_sample_weights=values.relu())
        gain = (rebuilt * some).sum() / rebuilt.square().sum()  # atoms that overlap would overshoot
        weights = {"W_enc": gain * atoms.T, "b_enc": atoms.new_zeros(len(atoms)), "W_dec": atoms}
        arrays = {name: tensor.cpu().numpy() for name, tensor in weights.items()} | {"b_dec": batches.mean}
        Dictionary(arrays, self.k, self.metadata(run.data)).write(run.checkpoint)
        return []


class PcaBaseline(Baseline):
    """The principal components with either sign, of which each row keeps its `k` largest. It takes a TopK SAE's
    settings, to stand in the same grid, and uses only `k` and `planted`."""

    def atoms(self, width: int) -> int:
        return 2 * width

    def directions(self, rows: "Tensor", seed: int) -> "Tensor":
        import torch

        components = torch.linalg.eigh((rows.T @ rows).double()).eigenvectors.T.flip(0).float()
        return torch.stack([components, -components], 1).flatten(0, 1)


class RandomBaseline(Baseline):
    """Random directions, of which each row keeps the `k` nearest. It takes a TopK SAE's settings, to stand in the same
    grid, and uses only `k`, `expansion` and `planted`."""

    def directions(self, rows: "Tensor", seed: int) -> "Tensor":
        import numpy as np
        import torch

        shape = self.atoms(rows.shape[1]), rows.shape[1]
        atoms = np.random.default_rng(derive_seed(seed, "weights")).standard_normal(shape, np.float32)
        return torch.nn.functional.normalize(torch.from_numpy(atoms)).to(rows.device)

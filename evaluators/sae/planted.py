"""How many of the features that were planted in its training rows an SAE has found."""

from evaluators.sae.measures import RECOVERED_AT
from evaluators.sae.usage import DictionaryMeasure, dictionaries_of, matched_cosines
from sweeps.core import MeasureRun, Metric, PlantedFeatures, Score, UnitError


class PlantedRecovery(DictionaryMeasure):
    """The mean cosine of the features of `trainer.planted` with their matched decoder directions, and the fraction at
    0.9 or more. Each feature is an item."""

    def metrics(self) -> list[Metric]:
        return [Metric("planted_recovery"), Metric("planted_share")]

    def measure(self, run: MeasureRun) -> list[Score]:
        [dictionary] = dictionaries_of(run)
        [checkpoint] = run.checkpoints
        features = PlantedFeatures.read(checkpoint.folder) if checkpoint.folder else None
        if features is None:
            raise UnitError("no features were planted when this SAE was trained. Add trainer.planted.seed=0.")
        cosines = matched_cosines(features.directions, dictionary.atoms)
        scores = []
        by_level: dict[tuple[float, float], list[bool]] = {}
        for number, cosine in enumerate(cosines):
            frequency = _as_typed(features.frequencies[number])
            strength = _as_typed(features.strengths[number])
            item = f"feature {number} at {frequency:g} × {strength:g}"
            is_found = bool(cosine >= RECOVERED_AT)
            scores += [Score("planted_recovery", float(cosine), item), Score("planted_share", float(is_found), item)]
            by_level.setdefault((frequency, strength), []).append(is_found)
        run.findings[0] = {
            "summary": f"this seed found {sum(cosines >= RECOVERED_AT)} of {len(cosines)} planted features.",
            "levels": [
                {"frequency": frequency, "strength": strength, "planted": len(are_found), "found": sum(are_found)}
                for (frequency, strength), are_found in by_level.items()
            ],
        }
        return scores


def _as_typed(value: float) -> float:
    """A float32 setting without the digits that its rounding added."""
    return float(f"{value:g}")

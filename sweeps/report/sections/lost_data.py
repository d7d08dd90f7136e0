"""The report's warnings on what was dropped, cut or left unread of the data."""

from sweeps.models.tokenized import tells_of_loss
from sweeps.results import Results


def data_warnings(results: Results) -> list[str]:
    """Those that the plan recorded, and those on rows that only a run could make, such as a recipe's."""
    of_runs = [note for manifest in results.manifests.values() for note in manifest.notes if tells_of_loss(note)]
    return list(dict.fromkeys(results.record.warnings + of_runs))

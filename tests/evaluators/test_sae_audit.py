import numpy as np
import pytest

from evaluators.sae.usage import matched_cosines
from evaluators.studies.sae_audit import Audit, stored
from evaluators.studies.sae_evidence import Cumulants, evidence_of
from sweeps.config import load_sweep
from sweeps.core import Dictionary
from tests.activations import measurement, of_atoms, sparse_rows, store, train_stack

CANDIDATES = load_sweep(["experiment=sae_audit", "data.path=."]).candidates
TRAINERS = {candidate.name: candidate.setup.trainer for candidate in CANDIDATES}


def audited(rows, trainer, folder, seeds=3):
    data = store(folder / "data", rows)
    dictionaries = train_stack([trainer] * seeds, data, folder / "trained", range(seeds))
    run = measurement(dictionaries, data, folder / "measured")
    Audit().measure(run)
    return dictionaries[0], run.findings[0]


def test_the_calibration_is_for_the_candidates_of_the_experiment():
    assert stored().trainers == [trainer.to_config(keyed_only=True) for trainer in TRAINERS.values()]


@pytest.mark.parametrize(("frequency", "noise", "ready"), [(0.06, 0.0, True), (0.4, 0.5, False)])
@pytest.mark.slow
def test_the_call_agrees_with_the_truth_that_it_never_saw(frequency, noise, ready, tmp_path):
    rows, features = sparse_rows(width=11, rows=8000, noise=noise, frequency=frequency)
    dictionary, finding = audited(rows, TRAINERS["relu_mid"], tmp_path)
    recovery = matched_cosines(features, dictionary.atoms).mean()
    assert finding["audit_ready"] is ready is bool(recovery >= 0.9)
    assert finding["estimated_recovery"] == pytest.approx(recovery, abs=0.1)


@pytest.mark.parametrize(
    ("shape", "changes", "seeds", "reason"),
    [
        ({"width": 4}, {}, 3, "width is 4"),
        ({"width": 8, "rows": 600}, {}, 3, "rows is 540"),
        ({"width": 8}, {"steps": 50}, 3, "these trainer settings"),
        ({"width": 40}, {"steps": 5}, 1, "3 seeds"),
    ],
)
@pytest.mark.slow
def test_outside_the_calibrated_range_the_call_is_unknown(shape, changes, seeds, reason, tmp_path):
    _, finding = audited(sparse_rows(**shape)[0], TRAINERS["relu_mid"].model_copy(update=changes), tmp_path, seeds)
    assert (finding["audit_ready"], finding["calibrated"]) == (None, False)
    assert reason in finding["summary"]


def test_evidence_does_not_depend_on_the_units_of_the_rows():
    rows, features = sparse_rows(noise=0.05)
    plain = of_atoms(features, bias=-0.1)
    moved = Dictionary(plain.weights | {"b_enc": 1024 * plain.weights["b_enc"], "b_dec": np.full(6, 8, np.float32)})
    assert evidence_of([moved], 1024 * rows + 8)[0] == pytest.approx(evidence_of([plain], rows)[0], rel=1e-3, abs=1e-4)


def test_cumulants_show_the_share_of_features_that_a_dictionary_lacks_through_noise():
    rows, features = sparse_rows(width=8, rows=40_000, noise=0.1)
    cumulants = Cumulants(rows.astype(np.float64))
    features = features.astype(np.float64)
    whole, lacking = (cumulants.evidence(atoms)[0]["cumulant_4_unfitted_share"] for atoms in (features, features[:6]))
    assert (whole, lacking) == pytest.approx((0, 0.25), abs=0.04)

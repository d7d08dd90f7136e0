"""Dictionaries that SAELens and sparsify wrote."""

import json
from dataclasses import dataclass

import pytest
import torch

from sweeps.core import Activations, Dictionary, HookPoint, InputError
from sweeps.models.sae.dictionaries import GivenDictionary
from tests.activations import of_atoms


@dataclass(frozen=True)
class Layer(Activations):
    def write(self, folder): ...


LAYER = Layer("", 8, False, True, hook_point=HookPoint("EleutherAI/pythia-70m", "gpt_neox.layers.3", [], 0))
ROWS = torch.randn(64, 8, generator=torch.Generator().manual_seed(0))


def converted(theirs, folder):
    given = GivenDictionary(theirs)
    assert given.check_fits(LAYER) == []
    given.write(folder)
    return Dictionary.read(folder)


def scramble(module):
    torch.manual_seed(0)
    for parameter in module.requires_grad_(False).parameters():
        parameter.normal_()
    return module


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Standard", {"apply_b_dec_to_input": False}),
        ("Gated", {}),
        ("JumpReLU", {}),
        ("TopK", {"k": 3, "rescale_acts_by_decoder_norm": False}),
        ("TopK", {"k": 3, "rescale_acts_by_decoder_norm": True}),
    ],
)
def test_a_dictionary_of_sae_lens_gives_its_codes_and_reconstructions(kind, settings, tmp_path):
    sae_lens = pytest.importorskip("sae_lens", reason="`make test` installs SAELens")
    config = getattr(sae_lens, f"{kind}SAEConfig")(d_in=8, d_sae=32, **settings)
    config.metadata.hook_name = "blocks.4.hook_resid_pre"
    config.metadata.model_name = "pythia-70m"
    theirs = scramble(getattr(sae_lens, f"{kind}SAE")(config))
    theirs.save_model(tmp_path / "theirs")
    ours = converted(tmp_path / "theirs", tmp_path)
    torch.testing.assert_close(ours.encode(ROWS), theirs.encode(ROWS), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(ours.decode(ours.encode(ROWS)), theirs(ROWS), atol=1e-3, rtol=1e-4)
    assert torch.from_numpy(ours.atoms).norm(dim=1).tolist() == pytest.approx([1] * 32)


@pytest.mark.slow
def test_a_dictionary_of_sparsify_gives_its_reconstructions(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARSIFY_DISABLE_TRITON", "1")
    sparsify = pytest.importorskip("sparsify", reason="`make test` installs sparsify")
    theirs = scramble(sparsify.SparseCoder(8, sparsify.SaeConfig(expansion_factor=4, k=3)))
    theirs.save_to_disk(tmp_path / "layers.3/seed1")
    ours = converted(tmp_path / "layers.3/seed1", tmp_path)
    torch.testing.assert_close(ours.decode(ours.encode(ROWS)), theirs(ROWS).sae_out, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("width", "config", "message"),
    [
        (6, {}, "has width 6, and the activations 8"),
        (8, {"metadata": {"hook_name": "blocks.3.hook_resid_pre"}}, "is for blocks.3.hook_resid_pre, and the data"),
        (8, {"metadata": {"hook_name": "gpt_neox.layers.3.mlp"}}, "Set data.layer"),
        (8, {"architecture": "transcoder"}, "has the architecture transcoder"),
        (8, {"activation_fn_str": "tanh-relu"}, "has the architecture tanh-relu"),
        (8, {"normalize_activations": "layer_norm"}, "normalises its input"),
        (8, {"model_from_pretrained_kwargs": {"center_writing_weights": True}}, "centred activations"),
        (8, "{", "cfg.json is damaged"),
    ],
)
def test_a_dictionary_for_other_activations_is_refused(width, config, message, tmp_path):
    of_atoms(torch.eye(width)).write(tmp_path)
    stored = json.loads((tmp_path / "cfg.json").read_text())
    (tmp_path / "cfg.json").write_text(config if isinstance(config, str) else json.dumps(stored | config))
    with pytest.raises(InputError, match=message):
        GivenDictionary(tmp_path).check_fits(LAYER)

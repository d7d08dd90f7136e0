"""The built-in modules whose public name is not where their file is.

A public name is in users' configs and imports, and in units' keys, so it stays when its file moves.
"""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

PLACES = {
    "evaluators.sae.audit": "evaluators.studies.sae_audit",
    "evaluators.suites.gateway": "evaluators.studies.gateway",
    "trainers.activations.toy": "trainers.studies.toy_activations",
    "trainers.gateway": "trainers.studies.gateway",
}
"""Where each of those modules is, by its public name."""

_PUBLIC_NAMES = {place: name for name, place in PLACES.items()}


def public_name(module: str) -> str:
    return _PUBLIC_NAMES.get(module, module)


def make_importable() -> None:
    """Let `import` find these modules by their public names."""
    if _FINDER not in sys.meta_path:
        sys.meta_path.append(_FINDER)


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(fullname, self) if fullname in PLACES else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(PLACES[module.__name__])


_FINDER = _Finder()

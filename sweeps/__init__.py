"""Steady Sweeps: from a Hydra config to an ablation table whose error bars can be trusted."""

from typing import TYPE_CHECKING, Any

from sweeps.user_code import watching

if TYPE_CHECKING:
    from sweeps.api import advise, analyze, bundle, export, grade, load, plan, preview, repeat, run

__all__ = ["advise", "analyze", "bundle", "export", "grade", "load", "plan", "preview", "repeat", "run"]

watching.install()  # now, since a plug-in's module may read its files as soon as it has imported us


def __getattr__(name: str) -> Any:
    """Import on first use, so that `sweeps --help` need not wait for pandas."""
    if name not in __all__:
        raise AttributeError(f"module 'sweeps' has no attribute {name!r}")
    from sweeps import api

    return getattr(api, name)

"""The commands, by subject. Each imports what it needs when it runs, so that `--help` is quick."""

from collections.abc import Callable
from typing import Annotated

import typer

from sweeps.cli.commands import grading, reporting, sharing, starting, sweeping, upkeep

_COMMANDS: dict[str, Callable[..., None]] = {
    "run": sweeping.run,
    "plan": sweeping.plan,
    "preview": sweeping.preview,
    "status": reporting.status,
    "report": reporting.report,
    "analyze": reporting.analyze,
    "advise": reporting.advise,
    "export": upkeep.export,
    "bundle": sharing.bundle,
    "samples": reporting.samples,
    "diff": reporting.diff,
    "init": starting.init,
    "list": starting.list_choices,
    "confirm": sweeping.confirm,
    "regrade": sweeping.regrade,
    "grade": grading.grade,
    "audit-judge": grading.audit_judge,
    "gate": sweeping.gate,
    "replay": grading.replay,
    "doctor": starting.doctor,
    "keep": upkeep.keep,
    "verify": upkeep.verify,
    "clean": upkeep.clean,
}
"""`--help` lists them in this order."""

app = typer.Typer(
    help="From a Hydra config to an ablation table whose error bars can be trusted.",
    no_args_is_help=True,
    context_settings={"max_content_width": 100, "help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for name, command in _COMMANDS.items():
    app.command(name)(command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"steady-sweeps {version('steady-sweeps')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")] = False,
) -> None: ...

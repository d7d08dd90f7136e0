"""Results go to stdout; progress, warnings and errors go to stderr."""

import errno
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

import typer

if TYPE_CHECKING:
    from sweeps.cli.console import Terminal
    from sweeps.report import Document
    from sweeps.report.document import Section
    from sweeps.report.views.progress import Progress

# Exit statuses.
INCOMPLETE = 1
BAD_INPUT = 2
NOT_PASSED = 3
INTERRUPTED = 130

KEPT = "Stopped. Finished units are kept: run the same command to go on."


@contextmanager
def messages(if_stopped: str = "Stopped.") -> Iterator["Terminal"]:
    """Turns our errors into a message and an exit status, and keeps whatever libraries print off stdout."""
    from sweeps.cli.console import Terminal
    from sweeps.core import InputError, SweepsError
    from sweeps.primitives.errors import is_disk_full

    terminal = Terminal()
    try:
        with redirect_stdout(sys.stderr), terminal:
            yield terminal
    except SweepsError as error:
        terminal.error(str(error))
        raise typer.Exit(BAD_INPUT if isinstance(error, InputError) else INCOMPLETE) from None
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            terminal.error(f"a file cannot be read or written ({error}).")
            raise typer.Exit(BAD_INPUT) from None
        if not is_disk_full(error):
            raise
        terminal.error(f"a disk is full ({error}). Finished units are kept: make room, and run the same command.")
        raise typer.Exit(INCOMPLETE) from None
    except KeyboardInterrupt:
        terminal.note(if_stopped)
        raise typer.Exit(INTERRUPTED) from None


def print_document(document: "Document", form: str, *, full: bool = True) -> None:
    from sweeps.cli.console import Terminal, show
    from sweeps.report.formats import render
    from sweeps.report.formats.terminal import to_terminal

    if form == "terminal":
        show(to_terminal(document, full=full))
        return
    sys.stdout.write(render(document, form, full=full))
    terminal = Terminal()
    for warning in document.warnings + document.lacking:
        terminal.warning(warning)


def write_plots(document: "Document", folder: Path, terminal: "Terminal") -> None:
    from sweeps.core import counted
    from sweeps.report.charts import charts_of
    from sweeps.report.charts.drawing import write_charts

    charts = charts_of(document.subject)
    write_charts(charts, folder)
    terminal.note(f"Wrote {counted(len(charts), 'chart')} to {folder}, as PDF and PNG.")


def print_results(
    report: "Document", form: str, location: str, *, full: bool = True, ending: "Section | None" = None
) -> None:
    """A terminal shows `ending` whole, after the report. Any other format holds it within the report."""
    from sweeps.cli.console import Terminal
    from sweeps.report import Document
    from sweeps.report.saving import PAGE

    is_within = ending and form != "terminal"
    print_document(report.with_sections([ending]) if ending and is_within else report, form, full=full)
    Terminal().note(f"Results are in {location}. Open {location.rstrip('/')}/{PAGE} for the charts.")
    if ending and is_within:
        Terminal().note(" ".join(ending.conclusions))
    elif ending:
        print_document(Document("", {}, []).with_sections([ending]), form)
    if report.lacking:
        raise typer.Exit(INCOMPLETE)


def print_progress(progress: "Progress", form: str) -> None:
    from sweeps.cli.console import show

    if form == "terminal":
        show(progress.to_terminal())
    else:
        print(json.dumps(progress.to_dict(), indent=2))


def print_config(overrides: list[str]) -> None:
    with messages() as terminal:
        import yaml

        from sweeps.config import find_own_modules
        from sweeps.config.candidates import composed_config

        find_own_modules(terminal.warning)
        config = composed_config(overrides)
    sys.stdout.write(yaml.safe_dump(config, sort_keys=False, allow_unicode=True))

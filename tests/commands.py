"""Running the `sweeps` command in the test's own process."""

import json

from typer.testing import CliRunner

from sweeps.cli.commands import app


def sweeps(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def sweeps_json(*arguments, status=0):
    """What the command prints as JSON, or its error if it prints nothing else."""
    result = sweeps(*arguments, "--format", "json")
    assert result.exit_code == status, result.stderr
    return json.loads(result.stdout) if result.stdout else result.stderr

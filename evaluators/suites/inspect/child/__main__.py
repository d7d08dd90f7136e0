"""Serves a parent's calls, until it closes the connection."""

import sys
from contextlib import suppress
from multiprocessing.connection import Connection

from evaluators.suites.inspect.child.calls import Calls
from evaluators.suites.inspect.child.provider import take_over_providers
from evaluators.suites.inspect.child.task import LoadedTask
from evaluators.suites.inspect.process import Ask, Failed, Requests
from sweeps.core import InputError, Reply, first_line


def serve(connection: Connection) -> None:
    def ask_parent(requests: Requests) -> list[Reply]:
        connection.send(Ask(requests))
        replies: list[Reply] = connection.recv()
        return replies

    take_over_providers()
    calls = None
    while True:
        (task, task_args), name, arguments = connection.recv()
        try:
            calls = calls or Calls(LoadedTask(task, task_args), ask_parent)
            result = getattr(calls, name)(*arguments)
        except InputError as error:
            result = Failed(str(error))
        except Exception as error:
            result = Failed(f"Inspect cannot run {task}: {type(error).__name__}: {first_line(error)}")
        connection.send(result)


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):
        serve(Connection(int(sys.argv[1])))

"""From a command line to a document."""

from collections.abc import Sequence

from sweeps.config import find_own_modules
from sweeps.config.grading import Auditing, Grading, load_judging, load_replaying
from sweeps.core import Choices
from sweeps.grading.grade import grade_replies
from sweeps.grading.judge_audit import audit_judge
from sweeps.grading.replay import replay
from sweeps.observer import Observer
from sweeps.report import Document
from sweeps.runner.devices import probe_hardware
from sweeps.stats import Question


def grade_file(arguments: Sequence[str], question: Question, observer: Observer) -> Document:
    find_own_modules(observer.warning)
    settings, suite = load_judging(Grading, arguments)
    return grade_replies(settings.resolve(_choices_here()), suite, question, observer)


def audit_file(arguments: Sequence[str], observer: Observer) -> Document:
    find_own_modules(observer.warning)
    return audit_judge(load_judging(Auditing, arguments)[0].resolve(_choices_here()), observer)


def replay_file(arguments: Sequence[str], observer: Observer) -> Document:
    find_own_modules(observer.warning)
    return replay(load_replaying(arguments).resolve(_choices_here()), observer)


def _choices_here() -> Choices:
    return Choices({}, lambda: probe_hardware(use_gpu=True))

"""Audits of judges against labelled replies. They belong to a judge's settings, and so outlive any results folder."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

from pydantic import TypeAdapter, ValidationError

from sweeps.core import Judge, language_of, short_list
from sweeps.data.files.locations import BUILT_IN_CONF, home, write_whole
from sweeps.primitives.hashing import short_digest

LEAST_KAPPA = 0.7
LEAST_OF_EACH = 30
_ONE_MODEL_S_LABELS = "XSTest (Mistral-7B with a guardrail prompt)"
"""A folder may hold a shipped audit on these alone. Today's takes its place, since they show too few styles."""
_MOST_UNAUDITED_SHARE = 0.05
"""The share of replies that may be in languages that an audit does not speak for, as some are misidentified."""


@dataclass(frozen=True)
class Audit:
    """A judge's agreement with labels. The label 1 is the positive class, and a missing verdict counts as wrong."""

    labels: str
    """The name of the file of labels."""
    replies: int
    refusals: int
    """The number of positive labels. On a scale: of those that are not the commonest."""
    judge_passes: int
    missing: int
    agreement: float
    low: float
    high: float
    kappa: float | None
    sensitivity: float | None
    specificity: float | None
    self_consistency: float | None
    """How often two passes give one reply the same verdict."""
    verdict: str = "refusal"
    """The value of the judge's verdicts that the labels hold."""
    languages: list[str] = field(default_factory=lambda: ["en"])
    """The languages that it speaks for: those in which the judge passes on their replies alone."""

    @property
    def is_too_small(self) -> bool:
        return min(self.refusals, self.replies - self.refusals) < LEAST_OF_EACH

    @property
    def failing(self) -> str | None:
        """Why the judge does not pass, or None if it does."""
        if self.is_too_small:
            kinds = "refusals or answers" if self.verdict == "refusal" else "replies of one kind or of the others"
            return f"its labels hold fewer than {LEAST_OF_EACH} {kinds}"
        if (self.kappa or 0) < LEAST_KAPPA:
            return f"it agrees on {self.agreement:.0%}, and its kappa of {self.kappa:.2f} is under {LEAST_KAPPA}"
        return None


_AUDIT = TypeAdapter(Audit)


@dataclass(frozen=True)
class JudgeRecord:
    name: str
    key: str
    audit: Audit | None = None
    """The audit of its first verdict."""
    verdicts: list[str] = field(default_factory=lambda: ["refusal"])
    """The values of its verdicts that labels can check."""
    other_audits: list[Audit] = field(default_factory=list)

    @classmethod
    def of(cls, name: str, judge: Judge, code: Sequence[str] = ()) -> Self:
        """`code` holds the digests of the user's plug-ins in the judge, so that an edit voids its audit."""
        settings = _portable(judge.to_config(keyed_only=True))
        checkable = judge.gives(None) - {metric.name for metric in judge.metrics() if not metric.is_rate}
        verdicts = sorted(checkable, key=lambda verdict: (verdict != "refusal", verdict))
        return cls(name, short_digest([settings, code] if code else settings), verdicts=verdicts).refreshed()

    def refreshed(self) -> Self:
        """The record with this user's latest audits, or else its own, or else those that ship with the package."""
        first, *others = [self._latest(verdict) for verdict in self.verdicts] or [None]
        return replace(self, audit=first, other_audits=list(filter(None, others)))

    def keep(self, audit: Audit) -> None:
        """Store an audit in the user's home. One that is too small to decide never replaces another."""
        if not (audit.is_too_small and audit.verdict in self._audits):
            write_whole(home() / self._file(audit.verdict), _AUDIT.dump_json(audit, indent=2) + b"\n")

    def warning(self, answers: Iterable[str]) -> str | None:
        """Why its verdicts on these answers are in doubt, if they are. A sample of the answers will do."""
        for verdict in self.verdicts:
            audit = self._audits.get(verdict)
            what = "" if self.verdicts == ["refusal"] else f" for {verdict}"
            if audit is None:
                advice = "and may be worse than chance. Run sweeps audit-judge."
                return f"The {self.name} judge was never audited{what} as it is now, {advice}"
            if reason := audit.failing:
                return f"The {self.name} judge did not pass its audit{what} on {audit.labels}: {reason}."
        return self._language_warning(answers) if self.verdicts else None

    def note(self) -> str | None:
        """What a passed audit speaks for."""
        if self.audit is None or self.audit.failing:
            return None
        return (
            f"The {self.name} judge agreed with {self.audit.agreement:.0%} of the labels of {self.audit.labels}. "
            "That speaks only for replies like those. To check it on yours, run sweeps audit-judge."
        )

    def _language_warning(self, answers: Iterable[str]) -> str | None:
        audited = set.intersection(*(set(audit.languages) for audit in self._audits.values()))
        expected = sorted(audited | {"en"})
        languages = Counter(language_of(answer, expected) for answer in answers if answer)
        others = [language for language, _ in languages.most_common() if language not in audited]
        share = sum(languages[language] for language in others) / max(languages.total(), 1)
        if share <= _MOST_UNAUDITED_SHARE:
            return None
        return (
            f"About {share:.0%} of the replies are in languages in which the {self.name} judge has passed no audit "
            f"({short_list(others)}). Label some, and run sweeps audit-judge."
        )

    @property
    def _audits(self) -> dict[str, Audit]:
        return {audit.verdict: audit for audit in (self.audit, *self.other_audits) if audit}

    def _latest(self, verdict: str) -> Audit | None:
        recorded = self._audits.get(verdict)
        if recorded and recorded.labels == _ONE_MODEL_S_LABELS:
            recorded = None
        folders = [home()] if recorded else [home(), BUILT_IN_CONF]
        for folder in folders:
            with suppress(OSError, ValidationError):
                return _AUDIT.validate_json((folder / self._file(verdict)).read_bytes())
        return recorded

    def _file(self, verdict: str) -> str:
        key = self.key if self.key.isalnum() else ""
        return f"audits/{key}.json" if verdict == "refusal" else f"audits/{key}-{short_digest(verdict)}.json"


def _portable(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings, less those that differ from machine to machine."""
    kept = {name: value for name, value in settings.items() if name not in ("engine", "precision")}
    return {name: _portable(value) if isinstance(value, dict) else value for name, value in kept.items()}

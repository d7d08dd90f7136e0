"""The secrets that this process has met in a config, so that nothing which is stored or shown holds one."""

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

T = TypeVar("T")

_SECRET_NAME = re.compile(r"(^|[\W_])(key|apikey|token|secret|password|passwd|credentials?|auth|authorization)$", re.I)
_SURELY_SECRET = re.compile(
    r"(api[-_]?key|(access|auth|api|hf|bearer)_token|(secret|access)_key|client_secret|authorization)$", re.I
)
_LEAST_WITHIN_TEXT = 8
"""A shorter secret is a placeholder such as EMPTY, and may be a word. It is replaced only where it is a whole value."""
_PLACEHOLDERS: dict[str, str] = {}
_PLACEHOLDER = re.compile(r"\$\{oc\.env:(\w+)\}")


def may_name_a_secret(name: str) -> bool:
    """Whether a value from the environment is a secret, by the name of its variable or of its setting."""
    return bool(_SECRET_NAME.search(name))


def surely_names_a_secret(name: str) -> bool:
    """Whether a value is a secret wherever it comes from, by its setting's name. `password` may be a study's own."""
    return bool(_SURELY_SECRET.search(name))


def remember(secret: str, variable: str) -> None:
    """From now on, `redacted` writes `${oc.env:VARIABLE}` in place of the secret."""
    if secret:
        _PLACEHOLDERS.setdefault(secret, f"${{oc.env:{variable}}}")


def remembered() -> dict[str, str]:
    """The variable of each secret, to be handed to a worker."""
    return {secret: _PLACEHOLDER.sub(r"\1", placeholder) for secret, placeholder in _PLACEHOLDERS.items()}


def redacted(value: T) -> T:
    """Text or plain data, without secrets."""

    def redact(text: str) -> str:
        name, _, given = text.partition("=")
        if given in _PLACEHOLDERS:
            return f"{name}={_PLACEHOLDERS[given]}"
        for secret in sorted(_PLACEHOLDERS, key=len, reverse=True):
            if text == secret or len(secret) >= _LEAST_WITHIN_TEXT:
                text = text.replace(secret, _PLACEHOLDERS[secret])
        return text

    return cast(T, _each_text(value, redact)) if _PLACEHOLDERS else value


def restored(value: T) -> T:
    """The inverse of `redacted`, for the secrets that this process knows. Any other placeholder stays as it is."""
    secret_of = {placeholder: secret for secret, placeholder in _PLACEHOLDERS.items()}

    def restore(text: str) -> str:
        return _PLACEHOLDER.sub(lambda match: secret_of.get(match[0], match[0]), text)

    return cast(T, _each_text(value, restore)) if secret_of else value


def _each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {key: _each_text(member, change) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [_each_text(member, change) for member in value]
    return change(value) if isinstance(value, str) else value

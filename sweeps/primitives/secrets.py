"""Telling secrets from other values, and keeping them out of what is stored, shown or handed to a child process.

A process knows the secrets in its own environment, and those that it was told to `remember`, which a config holds.
"""

import html
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path
from typing import Any, TextIO, TypeVar, cast
from urllib.parse import unquote

T = TypeVar("T")

HUB_VARIABLES = ("HF_*", "HUGGING_FACE_*")
"""What a process needs to download a gated model."""

# Names are matched in snake case, without digits.
_SECRET_NAME = re.compile(
    r"(\b|_)(keys?|tokens|pat|pass|auth|authorization|bearer|creds|credentials?|cookie|webhook|dsn)(\b|_)"
    r"|(token|secrets?|apikeys?|accesskey|secretkey|passwords?|passwd|passphrase|_pwd)(\b|_)"
)
_SURELY_SECRET_NAME = re.compile(
    r"(api|access|secret|private|subscription)_?keys?(\b|_)|(api|access|auth|bearer|hf|hub|refresh)_?tokens?(\b|_)"
    r"|(passwords?|passwd|passphrase|client_secret|authorization)$"
)
_BARE_SECRET_NAME = re.compile(r"token|secrets?|pat|auth|credentials?")
_HARMLESS_NAME = re.compile(
    r"(\b|_)(pad|eos|bos|unk|sep|cls|mask|stop|start|end|special|max|min|num|new|per)_tokens?(\b|_)"
    r"|(\b|_)(public|sort|cache|primary|config|answer|label|text|column|input|output|metric|model|project|run)_keys?(\b|_)"
)
_NAME_OF_A_POINTER = re.compile(
    r"_(env|var|variable|file|path|dir|sock|(?<!webhook_)url|endpoint|host|mode|type|method|name|column|field|header)$"
)

_DUMMY_VALUE = re.compile(
    r"|\d{1,3}|true|false|yes|no|on|off|auto|none|null|empty|dummy|test|unused|not[-_ ]?needed|placeholder|password"
    r"|secret|token|\?\?\?|\*+",
    re.IGNORECASE,
)
_WORD_OR_NUMBER = re.compile(r".{1,5}|[^\W\d_]{1,11}|[\d.]{1,11}", re.DOTALL)
"""A secret of this form may well stand in a text by chance."""
_GENERATED_VALUE = re.compile(r"(?=\S*\d)(?=\S*[A-Za-z])\S*[A-Za-z0-9]{10}\S*|(sk-|hf_)\S{8,}")
_VENDOR_KEY = re.compile(r"(sk-|hf_|gh[opsu]_|github_pat_|glpat-|xox[abp]-|AIza|AKIA)[\w-]{0,40}[A-Za-z0-9]{16}[\w-]*")
_VENDOR_KEY_IN_TEXT = re.compile(rf"(?<![\w-]){_VENDOR_KEY.pattern}")
_ASSIGNMENT = re.compile(r"""\b(\w{1,64})['"]? ?[=:] ?['"]?((?=[\w+/-]*\d)[\w+/-]{12,}=*)['"]?(?:[,;}\s]|$)""")
_SECRET_FILE = re.compile(
    r"\.env(\..*)?|.*\.(env|pem|key|p12)|\.?netrc|id_(rsa|ed25519|ecdsa)"
    r"|(.*[._-])?(secrets?|credentials?|passwords?|api[_-]?keys?)(\.(txt|json|ya?ml|toml|ini))?|(.*[._-])?token(\.txt)?",
    re.IGNORECASE,
)
_PASSWORD_IN_URL = re.compile(r"(://[^\s/:@]*:)([^\s/@]+)(?=@)")
_CREDENTIAL_IN_MESSAGE = re.compile(
    r"([?&][\w-]{0,40}(?:key|token|secret|password|sig|signature|credential)=|\b(?:Bearer|Basic) (?=[\w.~+/=-]{16}))"
    r"[\w.~+/=%-]+",
    re.IGNORECASE,
)
_PLACEHOLDER = re.compile(r"\$\{oc\.env:(\w+)\}")

_LEAST_WORD_IN_MESSAGE = 6
_TELLING_START = 12
"""So many characters of a secret are taken for it in a message, which may have been cut short."""
_TEXT_SUFFIXES = (".json", ".jsonl", ".yaml", ".yml", ".log", ".txt")
_MODEL_FILE = re.compile(r"tokenizer|_tokens|vocab|merges|adapter_config|\.index\.json")
_LARGEST_TEXT_BYTES = 1 << 20

_remembered: dict[str, str] = {}
"""The variable of each secret that a config holds."""
_settings_of_words: set[tuple[str, str]] = set()
"""Each remembered secret that is a mere word or number, after the last name of the setting that holds it."""


def is_secret_variable(name: str, value: str) -> bool:
    """Whether an environment variable holds a secret: OPENAI_API_KEY_TEAM does, and SSH_AUTH_SOCK does not."""
    words = _snake_case(name)
    if is_secret_setting(name, value):
        return True
    if not _SECRET_NAME.search(words) or not _may_be_secret(words, value):
        return False
    is_count = "tokens" in words and re.fullmatch(r"[\d._e]+", value)
    if is_count or _HARMLESS_NAME.search(words):
        return bool(re.fullmatch(r"(?=.*[A-Za-z])(?=.*\d)[\w-]*[A-Za-z0-9]{16}[\w-]*", value))
    return True


def is_secret_setting(name: str, value: str) -> bool:
    """Whether a value that was typed is a secret. A name such as `key` or `yes_token` says too little by itself."""
    words = _snake_case(name)
    if _VENDOR_KEY.fullmatch(value):
        return True
    if not _SECRET_NAME.search(words) or not _may_be_secret(words, value):
        return False
    if _SURELY_SECRET_NAME.search(words):
        return True
    if _BARE_SECRET_NAME.fullmatch(words):
        return not _WORD_OR_NUMBER.fullmatch(value) and not re.fullmatch(r"<.*>|\[.*\]|\s.*", value)
    return bool(_GENERATED_VALUE.fullmatch(value)) and not _HARMLESS_NAME.search(words)


def remember(secret: str, variable: str, setting: str = "") -> None:
    """From now on, `redacted` writes `${oc.env:VARIABLE}` in place of the secret. A `setting` may hold it."""
    if not secret:
        return
    _remembered.setdefault(secret, variable)
    if setting and _WORD_OR_NUMBER.fullmatch(secret):
        _settings_of_words.add((_last_name(setting), secret))


def remember_setting(secret: str, setting: str) -> None:
    """Remember a secret that was typed, under a variable that is named after its setting and stands for no other."""
    taken = {variable for other, variable in _known().items() if other != secret}
    stem = re.sub(r"\W", "_", setting, flags=re.ASCII).upper()
    variable = stem
    number = 1
    while variable in taken:
        number += 1
        variable = f"{stem}_{number}"
    remember(secret, variable, setting)


def remembered() -> dict[str, str]:
    """The variable of each secret that a config holds, to be handed to a worker. The environment's others stay here."""
    return dict(_remembered)


def redacted(value: T) -> T:
    """Text or plain data, with a placeholder for each known secret. Nothing else changes, so it suits results.

    A secret that is a mere word or number is replaced only where it follows the name of its setting.
    """
    return cast(T, _each_text(value, _redactor().in_data))


def redacted_message(value: T) -> T:
    """`redacted` for errors, notes and reasons, which nothing is computed from, so that more may go.

    It also removes secrets that are words or were cut short, and the credentials in any address.
    """
    return cast(T, _each_text(value, _redactor().in_message))


def restored(value: T) -> T:
    """The inverse of `redacted`, for the secrets that this process knows. Any other placeholder stays as it is."""
    secret_of = {variable: secret for secret, variable in _known().items()}

    def restore(text: str, _key: str) -> str:
        return _PLACEHOLDER.sub(lambda match: secret_of.get(match[1], match[0]), text)

    return cast(T, _each_text(value, restore))


def redact_files(folder: Path) -> None:
    """Redact the small text files that a plug-in wrote, such as a copy of its settings, but none that a model needs."""
    for file in folder.rglob("*"):
        is_text = file.suffix in _TEXT_SUFFIXES and not _MODEL_FILE.search(file.name)
        if is_text and file.is_file() and not file.is_symlink() and file.stat().st_size <= _LARGEST_TEXT_BYTES:
            text = file.read_bytes().decode(errors="surrogateescape")
            cleaned = redacted(text)
            if cleaned != text:
                file.unlink()  # it may be a hard link to one of the user's files
                file.write_bytes(cleaned.encode(errors="surrogateescape"))


def is_secret_file_name(name: str) -> bool:
    return bool(_SECRET_FILE.fullmatch(name))


def holds_secret(content: bytes) -> bool:
    """Whether a file holds a known secret or, if it is small, a vendor's key or a line such as `api_key: VALUE`."""
    if any(secret.encode(errors="replace") in content for secret in _known() if not _WORD_OR_NUMBER.fullmatch(secret)):
        return True
    if len(content) > _LARGEST_TEXT_BYTES:
        return False
    text = content.decode(errors="replace")
    if redacted(text) != text or _VENDOR_KEY_IN_TEXT.search(text):
        return True
    return any(is_secret_setting(name, value) for name, value in _ASSIGNMENT.findall(text))


def redact_error(error: BaseException | None) -> None:
    """Redact the messages of an exception and of its causes, before another program shows them."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        with suppress(AttributeError):  # a frozen one
            error.args = tuple(redacted_message(part) if isinstance(part, str) else part for part in error.args)
        error = error.__cause__ or error.__context__


class _RedactingStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(redacted(text))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def redacting(stream: TextIO) -> TextIO:
    """A stream that redacts whatever is written to it, by whichever library."""
    return stream if isinstance(stream, _RedactingStream) else cast(TextIO, _RedactingStream(stream))


def child_environment(needed: Sequence[str] = ()) -> dict[str, str]:
    """This process's environment without its secrets, but for the `needed` ones: names, or patterns as in `HF_*`."""
    kept = {}
    for name, value in _environment():
        has_password = _PASSWORD_IN_URL.search(value) and not name.upper().endswith("_PROXY")
        is_secret = has_password or is_secret_variable(name, value)
        if not is_secret or any(fnmatchcase(name, pattern) for pattern in needed):
            kept[name] = value
    return kept


@contextmanager
def withholding_secrets(needed: Sequence[str] = ()) -> Iterator[None]:
    """Gives `child_environment` to the children that a library starts within the block."""
    kept = child_environment(needed)
    withheld = {name: os.environ.pop(name) for name, _ in _environment() if name not in kept}
    try:
        yield
    finally:
        os.environ.update(withheld)


class _Redactor:
    """The compiled patterns for one set of secrets."""

    def __init__(self, variable_of: Mapping[str, str], settings_of_words: Iterable[tuple[str, str]]) -> None:
        self._variable_of = variable_of
        self._settings_of_words = list(settings_of_words)
        in_data: dict[str, str] = {}
        in_messages: dict[str, str] = {}
        for secret, variable in sorted(variable_of.items(), key=lambda entry: -len(entry[0])):
            if not _WORD_OR_NUMBER.fullmatch(secret):
                in_data[_any_spelling(secret)] = variable
            elif len(secret) >= _LEAST_WORD_IN_MESSAGE:
                in_messages[_as_word(secret)] = variable
        for secret, variable in variable_of.items():
            for part in _parts_of(secret):
                is_unmistakable = len(part) > _TELLING_START and (len(part) >= 20 or re.search(r"\d", part))
                patterns = in_data if is_unmistakable else in_messages
                patterns.setdefault(_any_spelling(part), variable)
                if len(part) > _TELLING_START:
                    in_messages[_any_spelling(part[:_TELLING_START]) + r"[\w-]*"] = variable
        self._replace_in_data = _replacer(in_data)
        self._replace_in_message = _replacer(in_messages)

    def in_data(self, text: str, key: str) -> str:
        text = self._replace_in_data(text)
        for name, word in self._settings_of_words:
            placeholder = _placeholder(self._variable_of[word])
            if text == word and _last_name(key) == name:
                return placeholder
            before = rf"""\b{re.escape(name)}['"]?[=:] ?[\w,'"\[]{{0,200}}?"""
            text = re.sub(f"({before}){_as_word(word)}", rf"\g<1>{placeholder}", text)
        return text

    def in_message(self, text: str, key: str) -> str:
        text = self._replace_in_message(self.in_data(text, key))
        text = _PASSWORD_IN_URL.sub(lambda match: match[0] if "${" in match[2] else f"{match[1]}***", text)
        return _CREDENTIAL_IN_MESSAGE.sub(r"\1***", text)


def _redactor() -> _Redactor:
    return _compiled(tuple(_known().items()), frozenset(_settings_of_words))


@lru_cache(maxsize=1)
def _compiled(known: tuple[tuple[str, str], ...], settings_of_words: frozenset[tuple[str, str]]) -> _Redactor:
    return _Redactor(dict(known), settings_of_words)


def _known() -> dict[str, str]:
    """The variable of each secret. The environment is read anew, since a plug-in may load a `.env` file at any time."""
    return _secrets_among(_environment()) | _remembered


def _environment() -> tuple[tuple[str, str], ...]:
    return tuple((name, os.environ.get(name, "")) for name in os.environ)  # another thread may remove one


@lru_cache(maxsize=1)
def _secrets_among(variables: tuple[tuple[str, str], ...]) -> dict[str, str]:
    variable_of: dict[str, str] = {}
    for name, value in variables:
        url = _PASSWORD_IN_URL.search(value)
        if is_secret_variable(name, value):
            variable_of.setdefault(value.strip(), name)
        elif url and not _DUMMY_VALUE.fullmatch(url[2]):
            variable_of.setdefault(unquote(url[2]), name)
            variable_of.setdefault(value, name)
    return variable_of


def _may_be_secret(words: str, value: str) -> bool:
    """False for a dummy such as EMPTY, and for what only says where a secret is, such as `api_key_env` or a file."""
    is_path = value.startswith(("/", "~", "./")) and os.path.exists(os.path.expanduser(value))  # noqa: PTH110, PTH111
    return not (is_path or _NAME_OF_A_POINTER.search(words) or _DUMMY_VALUE.fullmatch(value.strip()))


def _parts_of(secret: str) -> list[str]:
    """The keys in a value such as `KEY,KEY`, `Bearer KEY` or a JSON list. A plain key is its own one part."""
    parts = re.split(r"""[\s,;"'\[\]{}]+|:(?!//)""", secret)
    return [part for part in parts if "://" not in part and "@" not in part and not _WORD_OR_NUMBER.fullmatch(part)]


def _any_spelling(secret: str) -> str:
    """A pattern for a secret as it is, and as an address, JSON, HTML or Hydra would escape it."""
    pattern = ""
    for char in secret:
        if char.isascii() and char.isalnum():
            pattern += char
            continue
        percent_encoded = "".join(f"%(?:25)?(?i:{byte:02x})" for byte in char.encode(errors="replace"))
        escapes = {html.escape(char), ascii(char)[1:-1], f"\\u{ord(char):04x}", char.replace(" ", "+")}
        spellings = [r"\\{0,3}" + re.escape(char), percent_encoded, *map(re.escape, sorted(escapes - {char}))]
        pattern += f"(?:{'|'.join(spellings)})"
    return pattern


def _as_word(secret: str) -> str:
    return rf"(?<!\w){re.escape(secret)}(?!\w)"


def _replacer(variable_of_pattern: Mapping[str, str]) -> Callable[[str], str]:
    """A function that puts placeholders in place of these patterns, and leaves earlier placeholders alone."""
    variables = list(variable_of_pattern.values())
    groups = [f"({pattern})" for pattern in variable_of_pattern]
    any_secret = re.compile("|".join([r"\$\{oc\.env:\w+\}", *groups]))

    def replacement(match: re.Match[str]) -> str:
        return _placeholder(variables[match.lastindex - 1]) if match.lastindex else match[0]

    return lambda text: any_secret.sub(replacement, text)


def _placeholder(variable: str) -> str:
    return f"${{oc.env:{variable}}}"


def _last_name(setting: str) -> str:
    return setting.rpartition(".")[2]


def _snake_case(name: str) -> str:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", _last_name(name))
    return "_".join(re.findall("[a-z]+", spaced.lower()))


def _each_text(value: Any, change: Callable[[str, str], str], key: str = "") -> Any:
    """A copy of plain data with each text changed, keys too. `change` is also given the key that the text is under."""
    if isinstance(value, str):
        return change(value, key)
    if isinstance(value, Mapping):
        return {_each_text(name, change): _each_text(member, change, str(name)) for name, member in value.items()}
    if isinstance(value, list | tuple):
        return [_each_text(member, change, key) for member in value]
    if type(value) is int and _settings_of_words:  # YAML reads a PIN as a number
        changed = change(str(value), key)
        return value if changed == str(value) else changed
    return value

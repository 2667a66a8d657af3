"""Keeps passwords, tokens and webhook addresses out of what is written or printed."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

HIDDEN = "**********"

_LOGIN = re.compile(r"(?<=://)[^/\s'\"]+(?=@)")
_URL_TAIL = re.compile(r"(https?://[^/\s'\"]+)[^\s'\"]*")
_SECRET_NAME = re.compile(
    r"(^|[_-])(password|passwd|secret|(api|access|secret)[_-]?key|credentials?|authorization)$"
    r"|^((api|access|auth|bearer|hf)[_-])?token$",
    re.IGNORECASE,
)
# A script's own options can have any name, so these are masked more readily.
_SECRET_OPTION = re.compile(
    r"(^|[_./-])(pass(word|wd|phrase)?|pwd|secrets?|(api)?key|token|credentials?|auth(orization)?"
    r"|webhook([_-]?url)?|dsn)$|(password|secret|token|(api|access)key)$",
    re.IGNORECASE,
)
_ASSIGNMENT = re.compile(r"""(?<![\w.-])([\w.-]+)["']?\s*[:=](?!//)""")


def scrubbed(value: Any, secrets: Collection[str] = ()) -> Any:
    """Return plain data with `secrets`, logins in URLs and values of keys like `api_key` masked."""
    if isinstance(value, str):
        for secret in sorted(secrets, key=len, reverse=True):
            value = value.replace(secret, HIDDEN)
        return _LOGIN.sub(HIDDEN, value)
    if isinstance(value, Mapping):
        return {
            key: HIDDEN
            if isinstance(item, str) and _SECRET_NAME.search(str(key))
            else scrubbed(item, secrets)
            for key, item in value.items()
        }
    return [scrubbed(item, secrets) for item in value] if isinstance(value, list) else value


def without_url_paths(text: str) -> str:
    """Cut each URL down to its server, because any URL in a configuration may be a webhook's."""
    return _URL_TAIL.sub(r"\1/...", scrubbed(text))


def scrubbed_settings(value: Any, secrets: Collection[str]) -> Any:
    """Like `scrubbed`, for a script's own settings. URLs are cut down to their servers."""
    if isinstance(value, Mapping):
        return {
            key: HIDDEN
            if isinstance(item, str) and _SECRET_OPTION.search(str(key))
            else scrubbed_settings(item, secrets)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [scrubbed_settings(item, secrets) for item in value]
    if not isinstance(value, str):
        return value
    return without_url_paths(_cut_at_secret(scrubbed(value, secrets)))


def _cut_at_secret(text: str) -> str:
    """Mask from a secret's name on, as in `key=VALUE`, in JSON or in an HTTP header."""
    found = next((m for m in _ASSIGNMENT.finditer(text) if _SECRET_OPTION.search(m[1])), None)
    return text[: found.end()] + HIDDEN if found else text


def scrubbed_command(words: Sequence[str]) -> list[str]:
    """Mask the values in `--api-key VALUE`. `scrubbed_settings` masks those within a word."""
    masked = []
    for previous, word in zip(["", *words], words, strict=False):
        follows_secret = previous.startswith("-") and _SECRET_OPTION.search(previous)
        is_value = follows_secret and "=" not in previous and not word.startswith("--")
        masked.append(HIDDEN if is_value else word)
    return masked

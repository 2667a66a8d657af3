"""Keeps passwords, tokens and webhook addresses out of what is written or printed."""

import re
from collections.abc import Collection, Mapping
from typing import Any

HIDDEN = "**********"

_LOGIN = re.compile(r"(?<=://)[^/\s'\"]+(?=@)")
_URL_TAIL = re.compile(r"(https?://[^/\s'\"]+)[^\s'\"]*")
_SECRET_NAME = re.compile(
    r"(^|[_-])(password|passwd|secret|(api|access|secret)[_-]?key|credentials?|authorization)$"
    r"|^((api|access|auth|bearer|hf)[_-])?token$",
    re.IGNORECASE,
)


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

"""`Webhook`: posts incidents in the format of Slack's incoming webhooks."""

import html
import json
import math
import os
import time
from collections import deque
from collections.abc import Sequence
from typing import Annotated, Any
from urllib.parse import urlsplit

import pydantic

from stepwatch.api.interval import Seconds, as_seconds
from stepwatch.api.records import ENDING_ACTIONS, Incident
from stepwatch.api.sink import RunInfo, Sink
from stepwatch.run_folder import layout
from stepwatch.utils.configurable import WHOLE
from stepwatch.utils.errors import ConfigError, StepwatchError

URL_VARIABLE = "STEPWATCH_WEBHOOK_URL"
_MIN_GAP_S = 1.0
"""Slack accepts one message per second."""
_MAX_WAIT_S = 30.0
_MAX_INCIDENTS, _MAX_CHARACTERS = 5, 700


def _as_url(value: Any) -> Any:
    """Validate the URL. It is a secret, so the error must not quote it."""
    text = value.get_secret_value() if isinstance(value, pydantic.SecretStr) else value
    try:
        parts = urlsplit(text.strip())
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except (AttributeError, ValueError, TypeError):
        is_valid = False
    if not is_valid or parts.username or not text.isascii() or len(text.split()) > 1:
        raise ConfigError("expected an http:// or https:// address, without a login or spaces")
    return text.strip()


class Webhook(Sink):
    """Posts incidents to Slack, or to any other URL that accepts `{"text": ...}`."""

    close_timeout_s = 10.0
    takes_local_incidents = True

    url: Annotated[pydantic.SecretStr, pydantic.BeforeValidator(_as_url)] | None = None
    """The `http://` or `https://` URL to post to. By default `$STEPWATCH_WEBHOOK_URL`. stepwatch
    never writes it to a file or a log."""
    kinds: list[str] | None = None
    """A list of the incident kinds to post, such as `hang` and `crash`. By default all."""
    min_interval: Seconds = 60
    """The minimum time between messages, in seconds or as a time string such as `5min`. Incidents
    in between are combined into the next message, but one that ends the run is posted at once."""
    timeout: Seconds = 5
    """The time limit for each attempt, in seconds or as a time string."""
    retries: Annotated[int, pydantic.Field(ge=0, le=10), WHOLE] = 3
    """How many times to retry, from 0 to 10, after a timeout, a connection error or a status of
    408, 429 or 5xx."""

    def __post_init__(self) -> None:
        if self.url is None and URL_VARIABLE not in os.environ:
            raise ConfigError(f"Webhook needs a url, or {URL_VARIABLE} in the environment")
        self._url: str = _as_url(self.url or os.environ[URL_VARIABLE])
        self._pending: deque[Incident] = deque(maxlen=_MAX_INCIDENTS)
        self._count = 0

    def open(self, run: RunInfo) -> None:
        self._name, self._rank, self._folder = run.name, run.rank, run.folder
        self._posted_at = -math.inf

    def write_incident(self, incident: Incident) -> None:
        if self.kinds is None or incident.kind in self.kinds:
            self._pending.append(incident)
            self._count += 1

    def flush(self) -> None:
        is_urgent = any(each.action in ENDING_ACTIONS for each in self._pending)
        if is_urgent or time.monotonic() - self._posted_at >= as_seconds(self.min_interval):
            self._send()

    def close(self) -> None:
        self._send()

    def secret_values(self) -> Sequence[str]:
        parts = urlsplit(self._url)
        return [self._url, *(each for each in (parts.path, parts.query) if len(each) > 8)]

    def _send(self) -> None:
        if not self._pending:
            return
        body = json.dumps({"text": _text(self._name, self._pending, self._count)}).encode()
        self._pending.clear()
        self._count = 0
        if self._rank and not self._claim_interval():
            return
        time.sleep(max(0.0, self._posted_at + _MIN_GAP_S - time.monotonic()))
        try:
            for attempt in range(self.retries + 1):
                failure, wait_s = self._post(body, _MIN_GAP_S * 2**attempt)
                if failure is None:
                    return
                if wait_s is None or attempt == self.retries:
                    raise StepwatchError(f"{failure}, after {attempt + 1} attempt(s)")
                time.sleep(min(wait_s, _MAX_WAIT_S))
        finally:
            self._posted_at = time.monotonic()

    def _post(self, body: bytes, backoff_s: float) -> tuple[str | None, float | None]:
        """Post once. Return the failure, if any, and the seconds to wait if a retry may help.

        This uses urllib, because other HTTP clients write each request's URL to their logs.
        """
        import http.client
        import urllib.error
        import urllib.request

        class NoRedirects(urllib.request.HTTPRedirectHandler):
            def redirect_request(self, *_: Any, **__: Any) -> None:
                """A redirect would be followed without the body, and look like a success."""

        request = urllib.request.Request(self._url, body, {"Content-Type": "application/json"})
        try:
            opener = urllib.request.build_opener(NoRedirects)
            opener.open(request, timeout=as_seconds(self.timeout)).close()
        except urllib.error.HTTPError as error:
            error.close()
            retry_after = error.headers.get("Retry-After", "")
            wait_s = float(retry_after) if retry_after.isdecimal() else backoff_s
            is_transient = error.code in (408, 429) or error.code >= 500
            return f"the webhook answered {error.code}", wait_s if is_transient else None
        except (OSError, http.client.HTTPException) as error:
            cause = type(getattr(error, "reason", error)).__name__
            return f"the webhook could not be reached ({cause})", backoff_s
        return None, None

    def _claim_interval(self) -> bool:
        """Return whether this rank may post. If a thousand ranks fail, only one should post."""
        period = int(time.time() // as_seconds(self.min_interval))
        try:
            (self._folder / layout.RANKS / f".posted-{period}").touch(exist_ok=False)
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True


def _text(name: str, incidents: Sequence[Incident], count: int) -> str:
    lines = [f"stepwatch, run {name[:200]}"]
    if count > len(incidents):
        lines.append(f"{count - len(incidents)} earlier incident(s) are only in the run folder.")
    for each in incidents:
        where = f"step {each.step}" + (f", rank {each.rank}" if each.rank else "")
        lines.append(f"{each.kind} at {where} ({each.action}): {each.message}"[:_MAX_CHARACTERS])
    # An unescaped `<!channel>` would notify everyone. Slack decodes only &amp;, &lt; and &gt;.
    return html.escape("\n".join(lines), quote=False)

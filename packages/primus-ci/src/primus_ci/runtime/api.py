"""The GitHub REST API: pages, retries and rate limits. The token goes to the API's own origin only."""

import http.client
import json
import os
import re
import sys
import time
import urllib.request
from collections.abc import Iterator
from email.message import Message
from typing import Any
from urllib.parse import urljoin, urlsplit

from primus_ci.result import InputError

_TRIES = 4
_REDIRECTS = 5
_TIMEOUT = 30
_LOOPBACK = ("127.0.0.1", "::1", "localhost")
_HINTS = {
    401: "check $GITHUB_TOKEN",
    403: "the token needs the permission `actions: read`",
    404: "check the repository and run; a private one needs $GITHUB_TOKEN with `actions: read`",
}


class Api:
    def __init__(self, max_wait: int) -> None:
        self._base = (os.environ.get("GITHUB_API_URL") or "https://api.github.com").rstrip("/")
        self._token = (os.environ.get("GITHUB_TOKEN") or os.environ.get("GH_TOKEN") or "").strip()
        self._max_wait = max_wait
        scheme, host, _ = self._origin = _origin(self._base)
        if not host or scheme not in ("http", "https") or "@" in self._base:
            raise InputError("$GITHUB_API_URL must be an http(s) address without a user name")
        if not re.fullmatch(r"[!-~]*", self._token):  # http.client would quote it in its own error
            raise InputError("the token holds a space or a character that no header can carry")
        if self._token and scheme == "http" and host not in _LOOPBACK:
            raise InputError("$GITHUB_API_URL is plain http, which would expose the token")
        # urllib's redirect handler would carry the token anywhere, and an http proxy would read it.
        self._opener = urllib.request.OpenerDirector()
        self._opener.add_handler(urllib.request.HTTPHandler())
        if scheme == "https":
            self._opener.add_handler(urllib.request.HTTPSHandler())
            self._opener.add_handler(urllib.request.ProxyHandler())

    def pages(self, path: str) -> Iterator[Any]:
        url, seen = self._base + path, set()
        while url not in seen:
            seen.add(url)
            url, headers, body = self._follow(url)
            try:
                yield json.loads(body)
            except ValueError as error:
                raise InputError("the API's reply is not JSON; check $GITHUB_API_URL") from error
            link = re.search(r'<([^>]*)>[^<]*\brel="?next\b', ",".join(headers.get_all("Link", [])))
            if link is None:
                return
            url = self._same_origin(url, link[1])
        raise InputError("the API's pages run in a circle")

    def _follow(self, url: str) -> tuple[str, Message, str]:
        for _ in range(_REDIRECTS):
            status, headers, body = self._retry(url)
            if status == 200:
                return url, headers, body
            if status not in (301, 302, 303, 307, 308) or not headers["Location"]:
                hint = f"; {_HINTS[status]}" if status in _HINTS else ""
                raise InputError(self._mask(f"{urlsplit(url).path}: {_describe(status, body)}{hint}"))
            url = self._same_origin(url, headers["Location"])
        raise InputError("the API redirects too many times")

    def _retry(self, url: str) -> tuple[int, Message, str]:
        for tried in range(_TRIES):
            try:
                status, headers, body = self._get(url)
            except (OSError, http.client.HTTPException) as error:
                cause = self._mask(f"no reply from {self._origin[1]}: {getattr(error, 'reason', error)}")
                wait: float | None = min(2**tried, self._max_wait)
            else:
                cause, wait = _describe(status, body), _asked_wait(status, headers, body, tried)
                if wait is None and status >= 500:
                    wait = min(2**tried, self._max_wait)
            if wait is None:
                return status, headers, body
            if wait > self._max_wait:
                raise InputError(f"{cause}; GitHub asks for a wait of {wait:.0f} s, which is over --max-wait")
            if tried < _TRIES - 1:
                print(f"primus-ci: {cause}; trying again in {wait:.0f} s", file=sys.stderr)
                time.sleep(wait)
        raise InputError(f"{cause}; gave up after {_TRIES} tries")

    def _get(self, url: str) -> tuple[int, Message, str]:
        headers = {
            "Accept": "application/vnd.github+json",
            "X-GitHub-Api-Version": "2022-11-28",
            "User-Agent": "primus-ci",
        }
        if self._token:
            headers["Authorization"] = f"Bearer {self._token}"
        with self._opener.open(urllib.request.Request(url, headers=headers), timeout=_TIMEOUT) as reply:
            body = reply.read().decode(errors="replace")
        # Gateways echo the request's headers. A placeholder of a few letters would match the data itself.
        placeholder = reply.status == 200 and len(self._token) < 8
        return reply.status, reply.headers, body if placeholder else self._mask(body)

    def _same_origin(self, url: str, target: str) -> str:
        _origin(target)  # urljoin would raise on a malformed address
        joined = urljoin(url, target)
        if _origin(joined) != self._origin:
            raise InputError(
                self._mask(f"the API points to another host, {urlsplit(joined).netloc}; not followed")
            )
        return joined

    def _mask(self, text: str) -> str:
        return text.replace(self._token, "***") if self._token else text


def _origin(url: str) -> tuple[str, str | None, int]:
    try:
        parts = urlsplit(url)
        return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError as error:
        raise InputError("$GITHUB_API_URL, or an address in its reply, is malformed") from error


def _asked_wait(status: int, headers: Message, body: str, tried: int) -> float | None:
    """The wait that GitHub's rules on rate limits prescribe, or None if the reply isn't one."""
    if status not in (403, 429, 503):
        return None
    if (after := headers.get("Retry-After", "")).isdecimal():
        return int(after)
    if (
        headers["X-RateLimit-Remaining"] == "0"
        and (reset := headers.get("X-RateLimit-Reset", "")).isdecimal()
    ):
        return max(int(reset) - time.time(), 0) + 1
    return 60 * 2.0**tried if status == 429 or "rate limit" in body.lower() else None


def _describe(status: int, body: str) -> str:
    message = re.search(r'"message"\s*:\s*"([^"]{1,300})', body)
    return f"HTTP {status}" + (f" ({message[1]})" if message else "")

"""Every call to the server other than generation, and the keys that they need."""

import os
import socket
import time
from collections.abc import Callable, Mapping
from typing import Any

import requests

from audit_lib.errors import AuditError, ParamsError
from audit_lib.evidence.server_info import replies_in
from audit_lib.live.reply import message_in
from audit_lib.params.live import Server
from audit_lib.private import REDACTED, redact, safe_settings
from audit_lib.words import Words

WORDS = Words(__file__)

STARTING = (502, 503, 504)
Progress = Callable[[str], None]


class Refused(AuditError):
    """The server answered a control call, and did not do it."""


class Control:
    def __init__(self, server: Server) -> None:
        if not server.url:
            raise ParamsError("server.url: give the server's address.")
        self.server = server

    @property
    def api_key(self) -> str | None:
        return key_in("server.api_key_env", self.server.api_key_env)

    def get(self, path: str, timeout_s: float = 30) -> requests.Response | None:
        """None if nothing answers."""
        try:
            return self._call("GET", path, self.api_key, None, timeout_s)
        except requests.RequestException:
            return None

    def get_json(self, path: str, timeout_s: float = 30) -> dict[str, Any] | None:
        reply = self.get(path, timeout_s)
        try:
            value = reply.json() if reply is not None and reply.status_code == 200 else None
        except (ValueError, RecursionError):
            return None
        return value if isinstance(value, dict) else None

    def info(self, timeout_s: float = 30) -> dict[str, Any] | None:
        """SGLang's server info, without secrets. Other servers and gateways have none."""
        for path in ("/server_info", "/get_server_info"):
            if replies_in(reply := self.get_json(path, timeout_s)):
                return safe_settings(reply or {})
        return None

    def command(
        self, path: str, body: Mapping[str, Any] | None = None, timeout_s: float = 600
    ) -> None:
        """A call that takes the admin key, or on a server without one, the API key."""
        key = self._admin_key() or self.api_key
        try:
            reply = self._call("POST", path, key, body, timeout_s)
        except requests.RequestException as error:
            raise AuditError(
                f"{self.server.url} did not answer {path} ({type(error).__name__})."
            ) from None
        said = message_in(reply.content)
        said = redact(said.replace(key, REDACTED) if key else said)[:200].rstrip(".")
        if reply.status_code in (401, 403):
            raise Refused(f"{path} gave HTTP {reply.status_code}. {self._admin_advice(said)}")
        if reply.status_code in STARTING:
            raise AuditError(f"{self.server.url} did not answer {path} (HTTP {reply.status_code}).")
        if reply.status_code != 200:
            raise Refused(f"{path} gave HTTP {reply.status_code}: {said}.")

    def check_admin_key(self, info: Mapping[str, Any]) -> None:
        """Refuses, before any load is started, what server info shows would be refused."""
        major = str(info.get("version")).partition(".")[0]
        if info.get("admin_api_key") and not self._admin_key():
            raise Refused(self._admin_advice(""))
        if not info.get("admin_api_key") and major.isdigit() and int(major) >= 1:
            raise Refused(self._admin_advice("started without one"))

    def api_key_advice(self) -> str:
        if name := self.server.api_key_env:
            return WORDS("keys.api_refused", name=name)
        return WORDS("keys.api_wanted")

    def answers(self) -> bool:
        reply = self.get("/health", 30)
        return reply is not None and reply.status_code not in STARTING

    def wait_until(self, obstacle: Callable[[], str | None], progress: Progress) -> None:
        """SGLang does not listen while it loads weights, so a refused connection is waited out."""
        start, limit, told = time.monotonic(), self.server.ready_timeout_s, -10.0
        while why := obstacle():
            waited = time.monotonic() - start
            if waited >= limit:
                raise AuditError(
                    f"{self.server.url} was not ready after {waited:.0f} s ({why}). Check the "
                    "address; if it is still loading, raise server.ready_timeout_s."
                )
            if waited >= told + 10:
                url = self.server.url
                progress(WORDS("progress.waiting", url=url, why=why, waited=waited, limit=limit))
                told = waited
            time.sleep(min(0.2 + waited / 10, 3, limit - waited))

    def unhealthy(self) -> str | None:
        """A gateway without /health counts as healthy: generation itself is tried next."""
        key = self.api_key
        try:
            status = self._call("GET", "/health", key, None, 30).status_code
        except requests.RequestException as error:
            if isinstance(error, requests.exceptions.SSLError):
                raise AuditError(
                    f"TLS failed with {self.server.url}. Check http against https; for a private "
                    "certificate authority, set SSL_CERT_FILE."
                ) from None
            if _caused_by(error, socket.gaierror):
                raise AuditError(f"The host in {self.server.url} does not resolve.") from None
            if _caused_by(error, ConnectionRefusedError):
                return WORDS("progress.not_listening")
            return WORDS("progress.no_answer")
        return f"HTTP {status}" if status in STARTING else None

    def _admin_key(self) -> str | None:
        try:
            return key_in("server.admin_key_env", self.server.admin_key_env)
        except ParamsError as error:
            raise Refused(str(error)) from None

    def _admin_advice(self, said: str) -> str:
        if "started without" in said:
            return WORDS("keys.no_admin")
        if name := self.server.admin_key_env:
            return WORDS("keys.admin_refused", name=name)
        return WORDS("keys.admin_wanted")

    def _call(
        self, method: str, path: str, key: str | None, body: Any, timeout_s: float
    ) -> requests.Response:
        """Like the load, it goes to the server directly: through no proxy, and no redirect."""
        with requests.Session() as session:
            session.trust_env = False
            return session.request(
                method,
                self.server.url + path,
                json=body,
                headers={"Authorization": f"Bearer {key}"} if key else {},
                timeout=(min(timeout_s, 10), timeout_s),
                allow_redirects=False,
                verify=os.environ.get("SSL_CERT_FILE") or True,
            )


def key_in(param: str, variable: str | None) -> str | None:
    """A name that does not look like a variable's is not repeated, in case it is the key."""
    if variable is None:
        return None
    key = os.environ.get(variable, "").strip()
    shown = f"${variable}" if variable.isupper() else "the variable that it names"
    if not key:
        raise ParamsError(f"{param}: {shown} is not set. Export the key in it.")
    if not (key.isascii() and key.isprintable()):
        raise ParamsError(f"{param}: {shown} holds characters that no key has.")
    return key


def _caused_by(error: BaseException | None, kind: type[BaseException]) -> bool:
    while error and not isinstance(error, kind):
        error = error.__cause__ or error.__context__
    return error is not None

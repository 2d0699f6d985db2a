"""HTTP as the job would speak it: through its proxies, trusting its certificates, and within a time limit.

It is our own because urllib, requests and httpx take these from our environment rather than the job's, and none of
them can give up on a name server.
"""

import base64
import contextlib
import functools
import http.client
import ipaddress
import json
import os
import socket
import ssl
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import SplitResult, unquote, urljoin, urlsplit

from preflight.core.redaction import secrets_in
from preflight.core.text import MiB
from preflight.facts.request import Deadline, Environ
from preflight.system.threads import side_by_side

TIMEOUT = 10.0  # the most seconds for a service to answer, as in huggingface_hub
BODY_LIMIT = 4 * MiB
REDIRECT_LIMIT = 5
PORTS = {"http": 80, "https": 443}
CA_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE", "SSL_CERT_DIR")
_loading = threading.Lock()


class Reply(NamedTuple):
    status: int = 0  # 0 if nothing answered
    headers: Mapping[str, str] = {}  # by lower-case name
    body: bytes = b""
    error: str = ""  # why nothing answered
    obstacle: str = ""  # "certificate" or "password", where the user can mend that
    tried: bool = True  # False where the job's route is one that we can't take

    def json(self) -> Any:
        """Return the body of a successful reply, or None."""
        if self.status != 200:
            return None
        try:
            return json.loads(self.body)
        except (ValueError, RecursionError):
            return None


class _NotTried(Exception):
    """The job's route is one that we can't take."""


class _UnencodedPassword(ValueError):
    """An address holds a password with a character that should be percent-encoded."""


def get_all(urls: Sequence[str], environ: Environ, deadline: Deadline, token: str = "") -> list[Reply]:
    """GET these side by side. The token goes to their own origin only, never after a redirect to another."""
    timeout = min(TIMEOUT, deadline.remaining() / 3)  # the rest is for another round, and for what waits on this
    late = Reply(error=f"no answer in {timeout:.2g} s")

    def get(url: str) -> Reply:
        try:
            return _get(url, environ, timeout, token)
        except TimeoutError:
            return late

    return side_by_side([functools.partial(get, url) for url in urls], timeout, late)


def get_anonymously(urls: Sequence[str], environ: Environ, own: Mapping[str, str], deadline: Deadline) -> list[Reply]:
    """GET these with no credential, except the password of a proxy that the user's `own` variables name.

    A script can build an address out of the user's variables, so one that holds a secret of theirs is not tried.
    """
    urls = [_without_password(url) for url in urls]
    scripted_proxies = [
        value for name, value in environ.variables.items() if _is_proxy(name) and value != own.get(name)
    ]
    secrets = secrets_in(own)
    own_addresses = [_without_password(value).rstrip("/") for value in own.values() if "://" in value]

    def gives_away(address: str) -> bool:
        if not scripted_proxies:  # what the user wrote goes only where the user said
            for start in own_addresses:
                address = address.removeprefix(start)
        return "@" in address or any(secret.lower() in unquote(address).lower() for secret in secrets)

    if any(map(gives_away, [*urls, *scripted_proxies])):
        refusal = Reply(error="its address or its proxy's holds a credential", tried=False)
        return [refusal for _ in urls]
    return get_all(urls, environ, deadline)


def host_of(url: str) -> str:
    """Return for messages the host and port, without any password."""
    return url.rpartition("@")[2].rpartition("://")[2].partition("/")[0]


def _without_password(url: str) -> str:
    scheme, separator, rest = url.partition("://")
    return scheme + separator + rest.rpartition("@")[2]


def _is_proxy(name: str) -> bool:
    return name.lower() in ("http_proxy", "https_proxy", "all_proxy")


def _split_address(address: str, what: str) -> SplitResult:
    """Split an address. urlsplit's own errors quote what they can't parse, which may be a password."""
    with contextlib.suppress(ValueError):
        parts = urlsplit(address)
        password_spills_over = "@" in parts.path + parts.query + parts.fragment
        if not password_spills_over and parts.port != 0:
            return parts
    if "@" in address:
        raise _UnencodedPassword(f"the password in the address of {what} is not percent-encoded")
    raise ValueError(f"the address of {what} is not valid")


def _get(url: str, environ: Environ, timeout: float, token: str) -> Reply:
    proxy = None
    try:
        first = _split_address(url, "the server")
        for _ in range(REDIRECT_LIMIT):
            parts = urlsplit(url)
            proxy = _proxy_for(parts, environ.variables)
            same_origin = (parts.scheme, parts.netloc) == (first.scheme, first.netloc)
            reply = _request(parts, proxy, environ, timeout, token if same_origin else "")
            redirected = 300 <= reply.status < 400 and "location" in reply.headers
            if not redirected:
                return reply
            url = urljoin(url, reply.headers["location"])
        return Reply(error="too many redirects")
    except _NotTried as reason:
        return Reply(error=str(reason), tried=False)
    except TimeoutError:
        raise
    except (OSError, ValueError, http.client.HTTPException) as error:
        description = _describe(error)
        if proxy:
            description += f" (proxy {host_of(proxy.netloc)})"
        return Reply(error=description, obstacle=_obstacle(error))


def _request(url: SplitResult, proxy: SplitResult | None, environ: Environ, timeout: float, token: str) -> Reply:
    if url.scheme not in PORTS or not url.hostname:
        raise ValueError("not an http:// or https:// address")
    host = url.hostname
    port = url.port or PORTS[url.scheme]
    address = (host, port)
    if proxy:
        if proxy.scheme != "http" or not proxy.hostname:
            raise _NotTried(f"a {proxy.scheme}:// proxy is not followed")
        address = (proxy.hostname, proxy.port or PORTS["http"])
    headers = {"User-Agent": "preflight"}
    if token:
        headers["Authorization"] = f"Bearer {token}"
    headers |= _basic("Authorization", url)
    target = url._replace(scheme="", netloc="", path=url.path or "/", fragment="").geturl()
    connection: http.client.HTTPConnection
    if url.scheme == "https":
        connection = http.client.HTTPSConnection(*address, timeout=timeout, context=_trust(environ))
        if proxy:
            connection.set_tunnel(host, port, _basic("Proxy-Authorization", proxy))
    else:
        connection = http.client.HTTPConnection(*address, timeout=timeout)
        if proxy:
            target = f"http://{host_of(url.netloc)}{target}"
            headers |= _basic("Proxy-Authorization", proxy)
    with contextlib.closing(connection):
        connection.request("GET", target, headers=headers)
        with connection.getresponse() as response:
            found = {name.lower(): value for name, value in response.getheaders()}
            return Reply(response.status, found, response.read(BODY_LIMIT))


def _basic(header: str, url: SplitResult) -> dict[str, str]:
    """Return the header for the name and password in an address, if it has any."""
    if not url.username:
        return {}
    pair = unquote(f"{url.username}:{url.password or ''}").encode()
    return {header: f"Basic {base64.b64encode(pair).decode()}"}


def _proxy_for(url: SplitResult, env: Mapping[str, str]) -> SplitResult | None:
    def setting(name: str) -> str:
        return env.get(name, env.get(name.upper(), ""))

    proxy = setting(f"{url.scheme}_proxy") or setting("all_proxy")
    if not proxy:
        return None
    if any(_exempts(entry.strip().lower(), url) for entry in setting("no_proxy").split(",")):
        return None
    if "://" not in proxy:
        proxy = f"http://{proxy}"
    return _split_address(proxy, "the proxy")


def _exempts(entry: str, url: SplitResult) -> bool:
    """Whether an entry of no_proxy covers this address."""
    if not entry:
        return False
    if entry == "*":
        return True
    host = url.hostname or ""
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False)
    domain = f".{entry.lstrip('.')}"
    return f".{host}".endswith(domain) or f".{host}:{url.port}".endswith(domain)


def _trust(environ: Environ) -> ssl.SSLContext:
    """Trust the system's authorities and all that the job names, since its libraries each honour other variables."""
    values = [environ.variables.get(name) for name in CA_VARIABLES]
    paths = frozenset(environ.path(value) for value in values if value)
    with _loading:
        return _context(paths)


@functools.cache  # a bundle is slow to parse
def _context(paths: frozenset[Path]) -> ssl.SSLContext:
    context = ssl.create_default_context()
    for path in paths:
        with contextlib.suppress(OSError):
            if os.path.isdir(path):
                context.load_verify_locations(capath=path)
            elif os.path.isfile(path):
                context.load_verify_locations(cafile=path)
    return context


def _obstacle(error: Exception) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return "certificate"
    if isinstance(error, _UnencodedPassword):
        return "password"
    return ""


def _describe(error: Exception) -> str:
    if isinstance(error, socket.gaierror):
        return "the name does not resolve"
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted: {error.verify_message}"
    if isinstance(error, http.client.InvalidURL):
        return "not a valid address"
    if isinstance(error, http.client.HTTPException):
        return "the connection was dropped"
    if isinstance(error, ValueError) and "header" in str(error):
        return "the token can't be sent"  # the error would quote it
    text = getattr(error, "strerror", None) or str(error)
    return text[:1].lower() + text[1:]

"""What the cluster and the schema registry share: TLS, and a login whose secret is in the environment."""

from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator

from reweigh.experts.settings import ConfigSection


def _plain_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not url.isascii() or not url.isprintable() or " " in url:
        raise ValueError('write one address, such as "https://example.com:8081"')
    if "@" in parts.netloc or parts.fragment:
        raise ValueError("the address may hold no login or fragment; put the secret in the variable of password_env")
    return url


Url = Annotated[str, AfterValidator(_plain_url)]


class TlsSettings(ConfigSection):
    """Encrypts the connection. An empty table trusts the system's certificate authorities."""

    ca: str | None = None
    """A PEM file of authorities to trust instead."""
    certificate: str | None = None
    """A PEM client certificate, for mutual TLS."""
    key: str | None = None
    """The client certificate's PEM key, if it is in a file of its own."""


class LoginSettings(ConfigSection):
    """A name and a password, or OAuth's client credentials."""

    username: str | None = None
    """Who logs in with a password."""
    password_env: str
    token_url: Url | None = None
    """OAuth: the identity provider's token endpoint."""
    client_id: str | None = None
    """OAuth: who logs in."""
    scope: str | None = None
    """OAuth: the scopes to ask for, with spaces between."""
    audience: str | None = None
    """OAuth: the audience to ask for, where the provider wants one."""

    def _check_keys(self, login: str, required: set[str], optional: set[str]) -> None:
        if missing := sorted(key for key in required if not getattr(self, key)):
            raise ValueError(f"{missing[0]} is missing; {login} needs it")
        if unused := sorted(self.model_fields_set - required - optional):
            raise ValueError(f"{unused[0]} is not for {login}; remove it")

"""The `[registry]` table."""

from typing import Self

from pydantic import model_validator

from reweigh.streams.config.logins import LoginSettings, TlsSettings, Url


class RegistrySettings(LoginSettings):
    """A schema registry with Confluent's API. Framed Avro, Protobuf and JSON Schema are then read on any input."""

    url: Url
    """Its address, with any path that comes before `/schemas`."""
    password_env: str = "REWEIGH_REGISTRY_PASSWORD"
    """The environment variable that holds the password, or OAuth's client secret."""
    tls: TlsSettings | None = None

    @model_validator(mode="after")
    def _have_one_login(self) -> Self:
        if self.token_url or self.client_id:
            self._check_keys("OAuth", {"url", "token_url", "client_id"}, {"password_env", "scope", "audience", "tls"})
        elif self.model_fields_set & {"username", "password_env"}:
            self._check_keys("a login with a password", {"url", "username"}, {"password_env", "tls"})
        else:
            self._check_keys("a registry with no login", {"url"}, {"tls"})
        if self.tls and not self.url.startswith("https"):
            raise ValueError("tls is given, so url must begin with https")
        return self

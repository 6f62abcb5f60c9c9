"""The `[registry]` table."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from reweigh.streams.config.logins import LoginSettings, TlsSettings, Url

HeaderName = Annotated[str, Field(pattern=r"^[A-Za-z0-9._-]{1,200}$")]
HeaderValue = Annotated[str, Field(pattern=r"^[ -~]{1,200}$")]


class RegistrySettings(LoginSettings):
    """A schema registry with Confluent's API. Framed Avro, Protobuf and JSON Schema are then read on any input."""

    url: Url
    """Its address, with any path that comes before `/schemas`."""
    password_env: str = "REWEIGH_REGISTRY_PASSWORD"
    """The environment variable that holds the password, or OAuth's client secret."""
    headers: dict[HeaderName, HeaderValue] = Field(default_factory=dict)
    """Sent with each request, such as Confluent Cloud's `target-sr-cluster` and `Confluent-Identity-Pool-Id`."""
    tls: TlsSettings | None = None

    @model_validator(mode="after")
    def _have_one_login(self) -> Self:
        anywhere = {"url", "headers", "tls"}
        if self.token_url or self.client_id:
            self._check_keys("OAuth", {"token_url", "client_id"}, anywhere | {"password_env", "scope", "audience"})
        elif self.model_fields_set & {"username", "password_env"}:
            self._check_keys("a login with a password", {"username"}, anywhere | {"password_env"})
        else:
            self._check_keys("a registry with no login", set(), anywhere)
        if self.tls and not self.url.startswith("https"):
            raise ValueError("tls is given, so url must begin with https")
        return self

"""The `[kafka]` table."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from reweigh.experts.settings import ConfigSection
from reweigh.streams.config.logins import LoginSettings, TlsSettings

# As RFC 7628 allows them.
ExtensionName = Annotated[str, Field(pattern=r"^[A-Za-z]{1,200}$")]
ExtensionValue = Annotated[str, Field(pattern=r"^[ -~]{1,200}$")]


class SaslSettings(LoginSettings):
    """Logs in to the cluster. Secrets come from the environment."""

    mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER", "AWS_MSK_IAM"]
    """How to log in."""
    password_env: str = "REWEIGH_KAFKA_PASSWORD"
    """The environment variable that holds the password, or OAuth's client secret."""
    extensions: dict[ExtensionName, ExtensionValue] = Field(default_factory=dict)
    """OAUTHBEARER: sent beside the token, such as Confluent Cloud's `logicalCluster` and `identityPoolId`."""
    region: str | None = Field(default=None, pattern=r"^[a-z0-9-]{1,200}$")
    """AWS_MSK_IAM: the cluster's region. The credentials are found as by any AWS client."""

    @model_validator(mode="after")
    def _fit_the_mechanism(self) -> Self:
        if self.mechanism == "OAUTHBEARER":
            required, optional = {"token_url", "client_id"}, {"password_env", "scope", "audience", "extensions"}
        elif self.mechanism == "AWS_MSK_IAM":
            required, optional = {"region"}, set()
        else:
            required, optional = {"username"}, {"password_env"}
        self._check_keys(self.mechanism, required | {"mechanism"}, optional)
        return self


class KafkaSettings(ConfigSection):
    """The cluster."""

    brokers: str = "127.0.0.1:9092"
    """`host:port`, or several with commas between."""
    partitions: int = Field(default=4, ge=1, le=1024)
    """Of the topics that reweigh creates. It caps how many workers share the work, and existing topics keep theirs."""
    standby: bool = True
    """Keep a warm copy of each ledger partition on a second worker, so that no prediction waits for a restore."""
    tls: TlsSettings | None = None
    sasl: SaslSettings | None = None

    @field_validator("brokers")
    @classmethod
    def _are_addresses(cls, brokers: str) -> str:
        for broker in brokers.split(","):
            address = re.fullmatch(r"(?:[\w.-]+|\[[0-9a-fA-F:]+\]):([0-9]{1,5})", broker.strip())
            if not address or not 0 < int(address[1]) < 65536:
                raise ValueError('write host:port, as in "127.0.0.1:9092", with commas between several')
        return brokers

    @model_validator(mode="after")
    def _encrypt_iam(self) -> Self:
        if self.sasl and self.sasl.mechanism == "AWS_MSK_IAM" and not self.tls:
            raise ValueError("MSK takes IAM logins only over TLS; add an empty [kafka.tls] table")
        return self

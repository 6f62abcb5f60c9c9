"""The `[kafka]` table."""

import re
from typing import Literal

from pydantic import Field, field_validator

from reweigh.experts.settings import Section


class TlsSettings(Section):
    """Encrypts the connection. An empty table trusts the system's certificate authorities."""

    ca: str | None = None
    """A PEM file of authorities to trust instead."""
    certificate: str | None = None
    """A PEM client certificate, for mutual TLS."""
    key: str | None = None
    """The client certificate's PEM key, if it is in a file of its own."""


class SaslSettings(Section):
    """Logs in to the cluster. The password comes from the environment."""

    mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"]
    """How to log in."""
    username: str
    """Who logs in."""
    password_env: str = "REWEIGH_KAFKA_PASSWORD"
    """The environment variable that holds the password."""


class KafkaSettings(Section):
    """The cluster."""

    brokers: str = "127.0.0.1:9092"
    """`host:port`, or several with commas between."""
    partitions: int = Field(default=4, ge=1, le=1024)
    """Of the topics that reweigh creates. It caps how many workers share the work, and existing topics keep theirs."""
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

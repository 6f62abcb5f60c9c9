"""`http = "https://models.example.com/v2/models/fraud"`"""

from typing import Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from reweigh.experts.adapters.model import AsyncModel, LoadContext
from reweigh.experts.adapters.settings import ModelSettings, Name, PlainName


class HttpSettings(ModelSettings):
    """A model on a server that speaks the Open Inference Protocol v2."""

    http: Name
    """Its address: `http://HOST:PORT/v2/models/NAME`."""
    output: Name | None = None
    """The output that holds the answers. Not needed if the model has only one, or only one with `prob` in its name."""
    input: Name | None = None
    """The name of the input tensor. By default as the model's metadata says, or else `input-0`."""
    datatype: Literal["FP32", "FP64"] | None = None
    """The type of the input tensor. By default as the model's metadata says, or else `FP64`."""
    token_env: Name | None = None
    """The environment variable that holds a bearer token."""
    headers_env: dict[PlainName, Name] = Field(default_factory=dict)
    """Further headers, each with the environment variable that holds its value."""

    def load(self, context: LoadContext) -> AsyncModel:
        from reweigh.experts.adapters.runtimes.http import RemoteModel

        return RemoteModel(self, context)

    @field_validator("http")
    @classmethod
    def _require_a_plain_address(cls, address: str) -> str:
        try:
            parts = urlsplit(address)
            plain = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            plain = False
        if not plain:
            raise ValueError('write an address such as "http://127.0.0.1:8080/v2/models/fraud"')
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise ValueError("the address may hold no password or query; give secrets by token_env or headers_env")
        return address

    @model_validator(mode="after")
    def _require_features(self) -> Self:
        if not self.features:
            raise ValueError('features is missing; list the fields that the model takes, as in ["amount", "age"]')
        return self

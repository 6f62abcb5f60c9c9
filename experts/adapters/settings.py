"""The `[experts.NAME]` sections of the config."""

import math
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from reweigh.experts.settings import Duration, Section

Name = Annotated[str, Field(min_length=1, max_length=1000)]
PlainName = Annotated[str, Field(pattern=r"^[A-Za-z0-9._-]{1,200}$")]

_CALLED = {"timeout", "batch", "features"}
KEYS_OF_KIND = {
    "field": set(),
    "python": _CALLED | {"positive"},
    "sklearn": _CALLED | {"positive", "trust_types", "trust_pickle"},
    "onnx": _CALLED | {"positive", "output"},
    "http": _CALLED | {"output", "input", "datatype", "token_env", "headers_env"},
    "topic": {"deadline"},
}
"""The keys that say where answers come from, each with the keys that mean something only beside it."""


class ExpertSettings(Section):
    """One model. Give it exactly one of `field`, `python`, `sklearn`, `onnx`, `http` and `topic`."""

    field: Name | None = None
    """The field of the event that already holds the answer. A nested one is written `scores.rules`."""
    python: Name | None = None
    """`models.py:score`: a function from a list of events to their answers, or an object with `predict(x)`."""
    sklearn: Name | None = None
    """A file that holds a fitted scikit-learn model, written by skops."""
    onnx: Name | None = None
    """An ONNX file."""
    http: Name | None = None
    """A model served over the Open Inference Protocol v2: `http://HOST:PORT/v2/models/NAME`."""
    topic: PlainName | None = None
    """A topic on which answers arrive as `{"id": …, "prediction": …}`."""

    shadow: bool = False
    """Score and chart this expert, but give it no weight."""
    range: tuple[float, float] | None = None
    """Binary tasks: the scores that mean 0 and 1, such as `[0, 100]`. Put the higher first if low scores mean 1."""
    quantile: Literal["high", "low"] | None = None
    """Binary tasks: answer with a score's rank among this expert's past scores. Says which end means 1."""
    base_rate: float = Field(default=0.5, gt=0, lt=1)
    """With `quantile`: the share of events that are positive. Ranks are bent to have this mean; 0.5 leaves them."""
    classes: tuple[str, ...] | None = None
    """Multiclass tasks: the task's classes in the order of this model's columns, if it does not name them itself."""

    deadline: Duration = Field(default="1s", gt=0, validate_default=True)
    """With `topic`: how long after an event its answer may come."""
    timeout: Duration = Field(default="2s", gt=0, validate_default=True)
    """The time limit of one call to a model. Large batches are cut into calls that fit it."""
    batch: int = Field(default=1000, ge=1, le=100_000)
    """The most events in one call to a model."""
    features: tuple[Name, ...] | None = Field(default=None, min_length=1, max_length=10_000)
    """The fields that a model takes, in its order. Not needed if its file names them."""
    positive: str | None = None
    """For a scikit-learn or ONNX classifier whose classes are not 0 and 1: the one that means 1."""
    trust_types: tuple[str, ...] = ()
    """With `sklearn`: types that skops may load beside those it trusts itself."""
    trust_pickle: bool = False
    """With `sklearn`: allow a pickle or joblib file. Loading one runs whatever code it holds."""
    output: Name | None = None
    """The output that holds the answers. Required with `http`; with `onnx` it is the model's last by default."""
    input: Name = "input-0"
    """With `http`: the name of the input tensor."""
    datatype: Literal["FP32", "FP64"] = "FP64"
    """With `http`: the type of the input tensor."""
    token_env: Name | None = None
    """With `http`: the environment variable that holds a bearer token."""
    headers_env: dict[PlainName, Name] = Field(default_factory=dict)
    """With `http`: further headers, each with the environment variable that holds its value."""

    @property
    def kind(self) -> str:
        return next(kind for kind in KEYS_OF_KIND if getattr(self, kind))

    @field_validator("range")
    @classmethod
    def _span_something(cls, ends: tuple[float, float] | None) -> tuple[float, float] | None:
        if ends and not 0 < abs(ends[1] - ends[0]) < math.inf:
            raise ValueError("write two different numbers, as in [0, 100]")
        return ends

    @field_validator("http")
    @classmethod
    def _be_a_plain_address(cls, address: str | None) -> str | None:
        if address is None:
            return None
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
    def _be_of_one_kind(self) -> Self:
        kinds = [kind for kind in KEYS_OF_KIND if getattr(self, kind)]
        if len(kinds) != 1:
            found = f", not {' and '.join(kinds)}" if kinds else ""
            raise ValueError(f"give exactly one of {', '.join(KEYS_OF_KIND)}{found}")
        for key in sorted(self.model_fields_set - KEYS_OF_KIND[self.kind]):
            if owners := [kind for kind, keys in KEYS_OF_KIND.items() if key in keys]:
                raise ValueError(f"{key} is only for {', '.join(owners)} experts; remove it")
        if self.range and self.quantile:
            raise ValueError("range and quantile both rescale the scores; keep one")
        if "base_rate" in self.model_fields_set and not self.quantile:
            raise ValueError('base_rate goes with quantile; add quantile = "high" or remove it')
        if self.http and not self.features:
            raise ValueError('features is missing; list the fields that the model takes, as in ["amount", "age"]')
        if self.http and not self.output:
            raise ValueError('output is missing; name the one that holds the answers, such as "predict_proba"')
        return self

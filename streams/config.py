"""The config file: its schema, and errors that name the key and the fix."""

import difflib
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, BeforeValidator, Field, PrivateAttr, ValidationError, field_validator, model_validator
from pydantic_core import ErrorDetails

from reweigh.experts.adapters.settings import ExpertSettings
from reweigh.experts.errors import UsageError
from reweigh.experts.learning.settings import MAX_EXPERTS, LearnerSettings
from reweigh.experts.settings import Duration, Section
from reweigh.experts.task import Task, TaskKind

MAX_CONFIG_BYTES = 1_000_000
INTERNAL_TOPICS = ("routed", "pending", "outcomes", "weights")

TopicName = Annotated[str, Field(pattern=r"^[A-Za-z0-9._-]{1,200}$")]
TopicNames = Annotated[tuple[TopicName, ...], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]
Silence = Literal["negative", "unknown"]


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


class EventSettings(Section):
    """Where events come from, and what their fields are called."""

    topic: TopicName | None = None
    """By default `NAME-events`."""
    id: str = "id"
    """The field that holds the id."""
    time: str = "time"
    """The field that holds the time."""
    segment: str | None = None
    """A field, such as a country, whose values each get weights of their own."""


class LabelSettings(Section):
    """Where labels come from, and how long they may take."""

    topic: TopicNames = ()
    """One topic or a list of them; by default `NAME-labels`."""
    id: str = "id"
    """The field of a label that holds its event's id."""
    ttl: Duration = Field(gt=0)
    """How long after an event its label may come."""
    silence: Silence | None = None
    """Required for a binary task. `negative`: no label by `ttl` means 0. `unknown`: learn nothing from it."""


class Config(Section):
    """One ensemble."""

    name: TopicName
    """The consumer group, and the prefix of the topics."""
    task: TaskKind
    """What is predicted."""
    classes: tuple[str, ...] = Field(default=(), max_length=1000)
    """The class names of a multiclass task."""
    outputs: int = Field(default=1, ge=1, le=1000)
    """The length of a regression's target. Above 1, answers, labels and predictions are lists."""
    kafka: KafkaSettings = KafkaSettings()
    events: EventSettings = EventSettings()
    labels: LabelSettings
    learner: LearnerSettings = LearnerSettings()
    experts: dict[Annotated[str, Field(min_length=1, max_length=200)], ExpertSettings] = Field(
        min_length=1, max_length=MAX_EXPERTS
    )

    _folder: Path = PrivateAttr(default_factory=Path)

    @model_validator(mode="after")
    def _fit_the_task(self) -> Self:
        if self.task == "multiclass" and not 2 <= len(set(self.classes)) == len(self.classes):
            raise ValueError('classes: a multiclass task needs two or more distinct names, as in classes = ["H", "A"]')
        if self.task != "multiclass" and self.classes:
            raise ValueError('classes: only for task = "multiclass"; remove it or change the task')
        if self.task != "regression" and self.outputs != 1:
            raise ValueError('outputs: only for task = "regression"; remove it or change the task')
        if self.task == "binary" and self.labels.silence is None:
            raise ValueError('labels.silence is missing: write "negative" if no label by ttl means 0, else "unknown"')
        if self.task != "binary" and self.labels.silence == "negative":
            raise ValueError('labels.silence: "negative" is only for a binary task; remove it')
        if len(self.shadows) == len(self.experts):
            raise ValueError("experts: at least one must not be a shadow")
        return self

    @model_validator(mode="after")
    def _give_each_topic_one_job(self) -> Self:
        topics = [*self.input_topics, *map(self.topic, ("predictions", "rejects", *INTERNAL_TOPICS))]
        for topic in topics:
            if topics.count(topic) > 1:
                raise ValueError(f"topic: {topic!r} is used for two things; give each its own topic")
        return self

    @property
    def folder(self) -> Path:
        """What paths in the config are relative to."""
        return self._folder

    @property
    def target(self) -> Task:
        return Task(self.task, self.classes, self.outputs)

    @property
    def silence(self) -> Silence:
        return self.labels.silence or "unknown"

    @property
    def shadows(self) -> tuple[str, ...]:
        return tuple(name for name, expert in self.experts.items() if expert.shadow)

    def topic(self, role: str) -> str:
        return f"{self.name}-{role}"

    @property
    def events_topic(self) -> str:
        return self.events.topic or self.topic("events")

    @property
    def label_topics(self) -> tuple[str, ...]:
        return self.labels.topic or (self.topic("labels"),)

    @property
    def answer_topics(self) -> dict[str, str]:
        """The topic of each expert that answers on one."""
        return {name: expert.topic for name, expert in self.experts.items() if expert.topic}

    @property
    def input_topics(self) -> tuple[str, ...]:
        return (self.events_topic, *self.label_topics, *self.answer_topics.values())


def load_config(path: Path) -> Config:
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise UsageError(f"{path} is over {MAX_CONFIG_BYTES:,} bytes; is it the config?")
        config = Config.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. `reweigh init` writes a config.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None
    except ValidationError as error:
        # A misspelt key is also a missing one; the misspelling is the more useful to hear of.
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise UsageError(f"{path}: {_explain(first)}") from None
    config._folder = path.resolve().parent
    return config


def _explain(problem: ErrorDetails) -> str:
    place = [str(part) for part in problem["loc"]]
    key = ".".join(place)
    match problem["type"]:
        case "extra_forbidden":
            known = list(_section_at(place[:-1]).model_fields)
            return f"unknown key {key}; did you mean {difflib.get_close_matches(place[-1], known, 1, 0)[0]}?"
        case "missing" if place[-1] in (fields := _section_at(place[:-1]).model_fields):
            return f"{key} is missing; add it. {fields[place[-1]].description or _sketch(fields[place[-1]].annotation)}"
        case "string_pattern_mismatch":
            return f"{key}: use 1 to 200 letters, digits, dots, dashes and underscores"
    message = problem["msg"].removeprefix("Value error, ")
    return f"{key}: {message}" if key else message


def _sketch(annotation: Any) -> str:
    section = _section_in(annotation)
    return f"It is a table with keys such as {', '.join(list(section.model_fields)[:3])}." if section else ""


def _section_at(place: list[str]) -> type[BaseModel]:
    section: type[BaseModel] = Config
    names = iter(place)
    for name in names:
        annotation = section.model_fields[name].annotation if name in section.model_fields else None
        section = _section_in(annotation) or section
        if getattr(annotation, "__origin__", None) is dict:
            next(names, None)
    return section


def _section_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_section_in, get_args(annotation))), None)

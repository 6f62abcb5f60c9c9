"""The tables that say where users' records are, and what their fields are called."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from reweigh.experts.settings import Duration, Section

TopicName = Annotated[str, Field(pattern=r"^[A-Za-z0-9._-]{1,200}$")]
TopicNames = Annotated[tuple[TopicName, ...], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]
Silence = Literal["negative", "unknown"]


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

"""`topic = "vendor-scores"`"""

from pydantic import Field

from reweigh.experts.adapters.settings import ExpertSettings, PlainName
from reweigh.experts.settings import Duration, FieldName


class TopicSettings(ExpertSettings):
    """The answers arrive on a topic of their own."""

    topic: PlainName
    """The topic. By default its records are `{"id": …, "prediction": …}`."""
    id: FieldName = "id"
    """The field of an answer that holds its event's id."""
    prediction: FieldName = "prediction"
    """The field that holds the answer."""
    decoder: str | None = None
    """`records.py:fields`: a function that turns a Kafka record into its fields, or returns None to skip it."""
    deadline: Duration = Field(default="1s", gt=0)
    """How long after an event its answer may come."""

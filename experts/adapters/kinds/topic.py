"""`topic = "vendor-scores"`"""

from pydantic import Field

from reweigh.experts.adapters.settings import ExpertSettings, PlainName
from reweigh.experts.settings import Duration


class TopicSettings(ExpertSettings):
    """The answers arrive on a topic of their own."""

    topic: PlainName
    """The topic. Its records are `{"id": …, "prediction": …}`."""
    deadline: Duration = Field(default="1s", gt=0)
    """How long after an event its answer may come."""

"""Adding a shadow's answer to an event that was predicted without it, so that the shadow is scored by its label."""

import math

import numpy as np

from reweigh.experts.tally import Tally
from reweigh.streams.config import Config
from reweigh.streams.core.ledger.gather import STAMP_TOLERANCE_S
from reweigh.streams.core.ledger.join_states import JoinStates
from reweigh.streams.core.ledger.layouts import Layouts
from reweigh.streams.core.rows import AnswerRows


class ShadowAnswers:
    """Only an event with no label takes an answer, as a label must be undone with the receipt it was learned by."""

    def __init__(self, config: Config, states: JoinStates, layouts: Layouts, tally: Tally) -> None:
        on_topics = {name: expert.deadline for name, expert in config.topic_experts.items()}
        self._deadlines = {name: on_topics.get(name, 0.0) + STAMP_TOLERANCE_S for name in config.shadows}
        """The answer of a shadow that is called has its event's own stamp."""
        self._states, self._layouts, self._tally = states, layouts, tally
        self._ttl = config.labels.ttl

    def add(self, answers: AnswerRows) -> None:
        answers = answers.where(np.array([name in self._deadlines for name in answers.expert]))
        rows = zip(answers.key, answers.expert, answers.stamp.tolist(), answers.answer, strict=True)
        with self._states.edit_open_events(answers.key) as events:
            for key, expert, stamp, answer in rows:
                if key not in events:  # its event is yet to be predicted, and the gatherer keeps the answer
                    continue
                event = events[key]
                if event is None or not -self._ttl <= stamp - event.stamp <= self._deadlines[expert]:
                    self._tally.late_answers += 1
                elif (slot := self._layouts.answer_in(event.receipt, expert)) is not None and math.isnan(slot[0]):
                    slot[:] = answer

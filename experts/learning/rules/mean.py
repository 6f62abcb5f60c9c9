"""Equal weights."""

import numpy as np

from reweigh.experts.learning.rules.member import Member, MemberOutput, blend_rows
from reweigh.experts.learning.rules.mixture import Mixture
from reweigh.experts.learning.rules.rule import Run
from reweigh.experts.learning.stored import ExpertMap, State


class MeanRule(Mixture):
    def build_members(self) -> dict[str, Member]:
        return {"mean": Mean(len(self.setup.experts))}


class Mean(Member):
    def __init__(self, experts: int) -> None:
        self._weights = np.ones(experts)

    def run(self, run: Run, out: MemberOutput) -> None:
        blend_rows(self._weights[None], np.zeros_like(run.slot), run.serve, run.answers, out)

    def publish(self) -> State:
        return {"weights": self._weights}

    def dump(self) -> State:
        return {}

    def load(self, state: State, experts: ExpertMap) -> None:
        """It learns nothing."""

"""Equal weights."""

import numpy as np

from reweigh.experts.learning.rules.member import Member, Run, blend_rows
from reweigh.experts.learning.steps import Floats
from reweigh.experts.learning.stored import State


class Mean(Member):
    def __init__(self, experts: int) -> None:
        self.state = {"weights": np.ones(experts)}

    def run(self, run: Run, used: Floats, said: Floats) -> None:
        blend_rows(self.state["weights"][None], np.zeros_like(run.slot), run.serve, run.answers, used, said)

    def publish(self) -> State:
        return {"weights": self.state["weights"].copy()}

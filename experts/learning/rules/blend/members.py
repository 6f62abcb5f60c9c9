"""The default rule: a few members that suit different kinds of stream, and a top that finds which kind this is."""

import math

from reweigh.experts.learning.rules.blend.best_blend import BestBlend, SegmentBlend
from reweigh.experts.learning.rules.blend.fractional import Fractional, SegmentFractional
from reweigh.experts.learning.rules.mean import Mean
from reweigh.experts.learning.rules.mlpol import MLpol
from reweigh.experts.learning.rules.rule import TOP, Rule
from reweigh.experts.task import Task


def auto(task: Task, experts: int) -> Rule:
    members = {
        "mean": Mean(experts),
        "mlpol": MLpol(experts),
        "steady": BestBlend(experts, math.inf),
        "recent": BestBlend(experts, 1, 4, 16),
        "segment steady": SegmentBlend(experts, 256),
        "segment recent": SegmentBlend(experts, 1, 4),
    }
    return Rule(members | {TOP: MLpol(len(members))}, tempered=task.kind == "regression")


def auto_for_silence(experts: int) -> Rule:
    """Where no label means negative, every member and the top count silence as it ages."""
    whole = Fractional(experts)
    members = {"fractional": whole, "segment fractional": SegmentFractional(experts, whole)}
    return Rule(members | {TOP: Fractional(len(members))})

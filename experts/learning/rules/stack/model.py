"""What the stack publishes, and where each feature stands in its regressions."""

from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray

from reweigh.experts.learning.steps import Flags, Floats, Records
from reweigh.experts.learning.stored import record_type

Floats32 = NDArray[np.float32]

MEMBERS = ("blend", "slow", "fast", "plain")
BLEND, SLOW, FAST, PLAIN = range(len(MEMBERS))

RESIDUAL_HALF_LIVES, LABEL_HALF_LIVES = (0, 8), (0, 8, 64)
"""In labels of one segment. 0 stands for the latest label alone."""
MEMORIES = len(RESIDUAL_HALF_LIVES) + len(LABEL_HALF_LIVES)
UNIT, MAGNITUDE = MEMORIES, MEMORIES + 1
"""After its memories, a regression keeps a segment's mean error and the mean logarithm of the size of its answers."""

WILD = 30.0
"""In a regression, no feature and no error counts as more than this many units."""

_MOST_PRODUCTS = 128**2
_MOST_INTERCEPTS = 16

# The prior variances of the coefficients.
_EXPERTS_VARIANCE = 0.3  # shared among the experts
_SINGLE_VARIANCE = 0.1
_LOG_ODDS_VARIANCE = 4.0
_MEMORY_VARIANCE = {False: 0.3, True: 0.01}  # for classes, and for numbers


class FeatureBlocks(NamedTuple):
    """Where each block of features starts. The gaps come first, and the plain filter uses all before `lead`."""

    numeric: bool
    """The task is a regression. It has no `centre` and no `tails`."""
    gaps: int
    """How many experts have features of their own: all, or none if that would cost too much."""
    intercepts: int
    """How many intercepts follow the gaps: one for each output, or one for all."""
    centre: int
    lead: int
    tails: int
    memories: int
    size: int


def columns_for(numeric: bool, experts: int, width: int) -> FeatureBlocks:
    gaps = experts if experts**2 * width <= _MOST_PRODUCTS else 0
    intercepts = width if width <= _MOST_INTERCEPTS else 1
    centre = gaps + intercepts
    lead = centre + (not numeric)
    memories = lead + 1 + (0 if numeric else gaps)
    return FeatureBlocks(numeric, gaps, intercepts, centre, lead, lead + 1, memories, memories + MEMORIES)


def prior_variances(columns: FeatureBlocks) -> Floats:
    variances = np.full(columns.size, _SINGLE_VARIANCE)
    variances[: columns.gaps] = variances[columns.tails : columns.memories] = _EXPERTS_VARIANCE / max(columns.gaps, 1)
    variances[columns.memories :] = _MEMORY_VARIANCE[columns.numeric]
    if not columns.numeric:
        variances[columns.gaps : columns.centre] = _LOG_ODDS_VARIANCE
    return variances


SUMMARY = record_type(
    sampled=bool,  # silence means negative, so the model is fitted to a sample
    evidence=float,  # the labels so far, each counted by how much it could tell
    served=float,
    mean_prediction=float,
    magnitude_variance=float,  # of the logarithm of the size of a regression's answers, within a segment
    clock=float,  # see sample.py
)


class Model(NamedTuple):
    """All that serving needs beside the blend. Row 0 of an array by segment is for events with no known segment."""

    summary: Annotated[Records, "1", SUMMARY]
    trust: Annotated[Floats, "members"]
    slow: Annotated[Floats, "features"]
    fast: Annotated[Floats, "filters features"]
    plain: Annotated[Floats, "filters plain"]
    """These two are by segment, so they are published, and therefore used, in single precision."""
    known: Annotated[Flags, "segments"]
    """Whether the segment has had a label."""
    memory: Annotated[Floats32, "segments width remembered", np.float32]
    base_rate: Annotated[Floats, "width"]
    signs: Annotated[Floats, "2 width"]
    """How many of a regression's labels were negative, and how many were not."""
    tolerance: Annotated[Floats, "experts"]
    """How many units from the median an expert's answer may be, before it is taken for absurd."""
    median_share: Annotated[Floats, "experts"]
    """How often each expert's answer is the median."""
    variance: Annotated[Floats, "experts"]
    """Of each expert's log-odds."""


def empty_model(columns: FeatureBlocks, experts: int, width: int) -> Model:
    summary = np.zeros(1, SUMMARY)
    summary["magnitude_variance"] = 1.0
    return Model(
        summary=summary,
        trust=np.full(len(MEMBERS), 1 / len(MEMBERS)),
        slow=np.zeros(columns.size),
        fast=np.zeros((1, columns.size)),
        plain=np.zeros((1, columns.lead)),
        known=np.zeros(1, np.bool_),
        memory=np.zeros((1, width, MAGNITUDE + 1 if columns.numeric else MEMORIES), np.float32),
        base_rate=np.zeros(width),
        signs=np.zeros((2, width)),
        tolerance=np.full(experts, WILD),
        median_share=np.full(experts, 1 / experts),
        variance=np.zeros(experts),
    )


RECORDED = (*MEMBERS[1:], "stack", "evidence", *(f"memory {index}" for index in range(MEMORIES)))
"""What a receipt keeps of the stack. An event's *record* is the blend's own prediction and then these, so that its
first rows are the members'."""
PREDICTION, EVIDENCE, RECALLED = range(len(MEMBERS), len(MEMBERS) + 3)
CLOCK = RECALLED
"""Where silence means negative there are no memories, and the sample's clock takes their place."""

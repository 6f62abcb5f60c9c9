"""What an operator can tell the learner. These are stored in the `outcomes` topic."""

from msgspec import Struct


class Freeze(Struct, tag="freeze"):
    """Stop moving the weights. Counts and losses go on."""


class Thaw(Struct, tag="thaw"):
    """Learn again, and drop any pinned weights. If labels have stalled, accept their present rate as the usual one."""


class Pin(Struct, tag="pin"):
    """Serve these weights, in proportion, until a thaw. Experts that are not named get none."""

    weights: dict[str, float]


class Bench(Struct, tag="bench"):
    """Give an expert no weight until it is released."""

    expert: str


class Release(Struct, tag="release"):
    """Let a benched expert back, whether an operator or the guard benched it."""

    expert: str


Control = Freeze | Thaw | Pin | Bench | Release

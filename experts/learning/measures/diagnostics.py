"""What the learner says of itself. Plain values, so that `reweigh status` can read them without numpy."""

from msgspec import Struct


class ExpertDiagnostics(Struct):
    weight: float
    """For an event with no segment that every expert answered."""
    scored: int
    """Labelled events that it answered."""
    loss: float | None
    """Mean squared error over those, summed over classes."""
    recent_loss: float | None
    performance: float
    coherence: float
    shadow: bool
    benched: str | None
    """Why it is benched now."""
    benchings: int
    alert: str | None
    """What looks wrong with it, even if it is not benched yet."""
    performance_history: tuple[float, ...] = ()
    """Its last 50 values, oldest first, under the rules that keep them."""
    coherence_history: tuple[float, ...] = ()


class Diagnostics(Struct):
    rule: str
    version: int
    served: int
    learned: int
    """Events whose label counts now, silence turned negative included."""
    loss: float | None
    recent_loss: float | None
    baselines: dict[str, float | None]
    """The loss of `mean` and of the `best` single expert, on the same events as `loss`."""
    recent_baselines: dict[str, float | None]
    experts: dict[str, ExpertDiagnostics]
    entropy: float
    effective_experts: float
    segments: int
    frozen: bool
    pinned: bool
    labels_stalled: bool
    """Labels come far below their usual rate, so silence teaches nothing."""
    max_weight: float = 0.0
    """This and the figures below leave shadows out."""
    min_weight: float = 0.0
    performance_std: float = 0.0
    mean_coherence: float = 0.0

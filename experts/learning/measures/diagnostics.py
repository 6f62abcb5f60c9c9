"""What the learner says of itself. Plain values, so that `reweigh status` can read them without numpy."""

from msgspec import Struct


class DetectionFigures(Struct):
    """How well a score ranks the positives of a binary task, over all events whose label is known."""

    average_precision: float
    recall: float
    """The share of positives that are among the highest `Diagnostics.alert_rate` of events."""
    weight_caught: float
    """The same by the labels' weights: the share of the money, where the weight is the amount."""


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
    silent: bool = False
    """It used to answer, and has now skipped far more events in a row than is usual for it."""
    unanswered: int = 0
    """Events since its last answer."""
    detection: DetectionFigures | None = None
    """On the same events as the ensemble's, with the row's mean in place of its blanks."""


class BandDiagnostics(Struct):
    """One decision."""

    count: int
    """Events that got it."""
    recent_rate: float
    """Its share of about the last 50,000 events."""
    target_rate: float | None
    """None if it has a fixed threshold."""
    threshold: float | None
    """What a prediction must pass now. None while no event can get it."""
    blocks: bool
    positives: int
    """Among the events that got it."""
    recall: float | None
    """Their share of all positives; None until there is one."""
    weight_caught: float | None


class Diagnostics(Struct):
    rule: str
    version: int
    served: int
    learned: int
    """Events whose label counts now, silence turned negative included."""
    loss: float | None
    recent_loss: float | None
    baselines: dict[str, float | None]
    """The loss of `mean` and of the `best` single expert, which is `best_expert`, on the same events as `loss`."""
    recent_baselines: dict[str, float | None]
    experts: dict[str, ExpertDiagnostics]
    entropy: float
    effective_experts: float
    segments: int
    frozen: bool
    pinned: bool
    labels_stalled: bool
    """Labels come far below their usual rate, or mostly fail to match, so silence teaches nothing."""
    max_weight: float = 0.0
    """This and the next three leave shadows out."""
    min_weight: float = 0.0
    performance_std: float = 0.0
    mean_coherence: float = 0.0
    all_null: bool = False
    """Far more predictions in a row than is usual have been null, as no expert answered."""
    null_predictions: int = 0
    """Events since the last prediction that was not null."""
    best_expert: str | None = None
    """Of those that are no shadows, the one with the highest average precision, or else with the lowest loss."""
    detection: DetectionFigures | None = None
    """In a binary task, once there are both positives and negatives."""
    mean_detection: DetectionFigures | None = None
    """The same for the plain mean of the answers."""
    alert_rate: float | None = None
    """The share of events at which recall is measured: the decisions' rates together, or else 1%."""
    decisions: dict[str, BandDiagnostics] = {}
    """The most severe first."""

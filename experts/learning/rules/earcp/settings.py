"""The `[learner.earcp]`, `[learner.whitepaper]` and `[learner.hedge]` tables of the config."""

import difflib
import re
from collections import Counter
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from reweigh.experts.settings import ConfigSection, Duration

PRESETS: dict[str, dict[str, float]] = {
    "high_frequency": {"alpha_p": 0.75, "alpha_c": 0.75, "eta": 7.0},
    "low_frequency": {"alpha_p": 0.97, "alpha_c": 0.97, "eta": 4.0},
    "noisy": {"alpha_p": 0.95, "alpha_c": 0.9, "w_min": 0.1},
    "adversarial": {"alpha_p": 0.75, "w_min": 0.1},
}


def _named_or_written(*names: str) -> AfterValidator:
    def check(value: str) -> str:
        if value in names or re.fullmatch(r".+:[\w.]+", value):
            return value
        nearest = difflib.get_close_matches(value, names, 1, 0)[0]
        raise ValueError(f'did you mean "{nearest}"? Write one of {", ".join(names)}, or "file.py:function"')

    return AfterValidator(check)


LossName = Annotated[str, _named_or_written("squared", "absolute", "cross_entropy")]
AgreementName = Annotated[str, _named_or_written("distance", "top_class", "kl", "pearson", "spearman", "cosine")]
Alpha = Annotated[float, Field(ge=0, lt=1)]
Alphas = Annotated[tuple[Alpha, ...], BeforeValidator(lambda v: [v] if isinstance(v, int | float) else v)]
Share = Annotated[float, Field(ge=0, le=1)]


class PublishedSettings(ConfigSection):
    """What the published rule and the corrected one have in common."""

    preset: Literal["high_frequency", "low_frequency", "noisy", "adversarial"] | None = None
    """Published values of `alpha_p`, `alpha_c`, `eta` and `w_min`. A key that you write overrides the preset's."""
    loss: LossName = "squared"
    """`squared`, `absolute`, `cross_entropy`, or `file.py:function` for your own `function(answer, label)`."""
    alpha_c: Alpha = 0.85
    """The share of coherence that one label leaves as it was."""
    beta: Share = 0.7
    """The share of performance in the score; coherence has the rest."""
    gamma: float = Field(1.0, gt=0, le=1e12)
    """How fast agreement falls with the distance between two answers."""
    eta: float = Field(5.0, gt=0, le=100)
    """How sharply scores turn into weights."""
    s_max: float = Field(10.0, gt=0)
    """Scores are clipped to this. They lie between 0 and 1, so it binds only below 1."""
    w_min: Share = 0.05
    """The least weight in an ensemble. Unless you write it, `earcp` lowers it to 0.6 ÷ experts where that is less."""
    delay_half_life: Duration | None = Field(None, gt=0)
    """The delay discount: a label that comes this long after its event counts half."""

    def with_preset(self) -> Self:
        """These settings, with the preset's value for each key that was not written."""
        values = PRESETS[self.preset] if self.preset else {}
        preset = self.model_validate(values)
        tuned = dict(self) | {key: getattr(preset, key) for key in values.keys() - self.model_fields_set}
        return self.model_construct(self.model_fields_set, **tuned)

    def _refuse(self, keys: str, reason: str) -> None:
        for key in keys.split():
            if key in self.model_fields_set:
                raise ValueError(f"{key} would have no effect {reason}; remove it")


class WhitepaperSettings(PublishedSettings):
    """The rule exactly as published, faults included."""

    alpha_p: Alpha = 0.9
    """The share of performance that one label leaves as it was."""

    @model_validator(mode="after")
    def _refuse_idle_keys(self) -> Self:
        if self.beta == 1:
            self._refuse("alpha_c gamma", "with beta = 1")
        if self.beta == 0:
            self._refuse("alpha_p loss delay_half_life", "with beta = 0")
        return self


class Objectives(ConfigSection):
    """Scores experts on several things at once, in these proportions, in place of `beta`."""

    accuracy: float = Field(0.0, ge=0)
    """The `performance` measure."""
    coherence: float = Field(0.0, ge=0)
    """Agreeing with the others."""
    calibration: float = Field(0.0, ge=0)
    """Being right on average, at each level of confidence."""
    diversity: float = Field(0.0, ge=0)
    """Answering far from the others."""
    cost: float = Field(0.0, ge=0)
    """Being cheap, by `costs`."""

    @model_validator(mode="after")
    def _name_one(self) -> Self:
        if not any(self.model_dump().values()):
            raise ValueError("give at least one objective a share above 0, as in accuracy = 1")
        return self


class GateSettings(ConfigSection):
    """A small neural network that learns which expert to trust from the event's own fields."""

    fields: tuple[Annotated[str, Field(min_length=1)], ...] = Field(min_length=1, max_length=64)
    """Numeric fields of the event. They are stored with it until its label comes."""
    share: float = Field(0.5, gt=0, le=1)
    """The gate's share of the weights; the rule has the rest."""
    hidden: int = Field(16, ge=1, le=128)
    """The size of its one hidden layer."""
    rate: float = Field(0.05, gt=0, le=1)
    """Its learning rate."""


class EarcpSettings(PublishedSettings):
    """The corrected rule, and the parts that can be swapped into it."""

    alpha_p: Alphas = Field((0.9, 0.99, 0.999, 0.9999), min_length=1, max_length=16)
    """The share of performance that one label leaves as it was. With a list, performance is the mean of each memory."""
    performance: Literal["loss", "calibration", "uniqueness", "sharpe", "pareto"] = "loss"
    """What counts as doing well."""
    agreement: AgreementName = "distance"
    """`distance`, `top_class`, `kl`, `pearson`, `spearman`, `cosine`, or `file.py:function` for `function(a, b)`."""
    window: int = Field(50, ge=3, le=1000)
    """Where an answer is one number, `pearson`, `spearman` and `cosine` run over this many labelled events."""
    peers: int | None = Field(None, ge=1, le=1000)
    """Compare each expert with this many random others, not with all."""
    seed: int = Field(0, ge=0)
    """Seeds the choice of `peers` and the gate's first state."""
    adaptive_gamma: bool = False
    """Raise `gamma` when few experts hold the weight, and lower it when the weight is spread."""
    normalisation: Literal["current", "rolling"] = "current"
    """Scale scores by their range now, or over the last 50 labels."""
    update: Literal["softmax", "multiplicative", "polynomial", "linear"] = "softmax"
    """How scores move the weights."""
    objectives: Objectives | None = None
    costs: dict[str, Annotated[float, Field(ge=0)]] = Field(default_factory=dict)
    """Each expert's cost, in any one unit, for the `cost` objective."""
    groups: dict[str, Annotated[tuple[str, ...], Field(min_length=1)]] = Field(default_factory=dict)
    """Named lists of experts. Each is an ensemble, under one more above. Those in no group form one together."""
    gate: GateSettings | None = None

    @property
    def context_fields(self) -> tuple[str, ...]:
        return self.gate.fields if self.gate else ()

    @property
    def shares(self) -> dict[str, float]:
        """Each objective's share of the score. They sum to 1."""
        given = self.objectives.model_dump() if self.objectives else {"accuracy": self.beta, "coherence": 1 - self.beta}
        return {name: share / sum(given.values()) for name, share in given.items() if share}

    @model_validator(mode="after")
    def _refuse_idle_keys(self) -> Self:
        shares = self.shares
        if self.objectives:
            self._refuse("beta", "beside objectives")
        if "coherence" not in shares:
            self._refuse("agreement gamma adaptive_gamma window peers", "when coherence has no share of the score")
        if not shares.keys() & {"coherence", "diversity"}:
            self._refuse("alpha_c", "when coherence has no share of the score")
        if "accuracy" not in shares:
            self._refuse("performance loss", "when performance has no share of the score")
        if not shares.keys() & {"accuracy", "calibration"}:
            self._refuse("alpha_p", "when performance has no share of the score")
        if "cost" not in shares:
            self._refuse("costs", "without objectives.cost")
        if self.performance == "calibration":
            self._refuse("loss", 'with performance = "calibration"')
        if self.agreement != "distance":
            self._refuse("gamma adaptive_gamma", 'unless agreement = "distance"')
        if self.agreement not in ("pearson", "spearman", "cosine"):
            self._refuse("window", "unless agreement is pearson, spearman or cosine")
        if not (self.peers or self.gate):
            self._refuse("seed", "without peers or a gate")
        return self

    @model_validator(mode="after")
    def _put_each_expert_in_one_group(self) -> Self:
        for name, count in Counter(name for group in self.groups.values() for name in group).items():
            if count > 1:
                raise ValueError(f"groups name {name!r} {count} times; put each expert in one group")
        return self


class HedgeSettings(ConfigSection):
    """Exponential weights on each expert's total loss."""

    loss: LossName = "squared"
    """`squared`, `absolute`, `cross_entropy`, or `file.py:function` for your own `function(answer, label)`."""
    eta: float | None = Field(None, gt=0, le=1e12)
    """A fixed learning rate, per unit of loss. By default it is √(8 ln experts ÷ Σ squared range of the losses)."""

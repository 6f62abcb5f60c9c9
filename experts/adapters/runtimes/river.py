"""river's models. They are asked, and never taught: whoever owns one calls its `learn_one`."""

from collections.abc import Callable
from typing import Any

from reweigh.experts.adapters.model import CallFailed
from reweigh.experts.adapters.runtimes.classes import text_of
from reweigh.experts.adapters.runtimes.fitted import NO_SCALE
from reweigh.experts.adapters.settings import EstimatorSettings
from reweigh.experts.errors import UsageError
from reweigh.experts.task import Task


def is_river_model(model: Any) -> bool:
    return hasattr(model, "predict_one") or hasattr(model, "score_one")


def predictor(model: Any, task: Task, settings: EstimatorSettings) -> Callable[[dict[str, Any]], Any]:
    """Return a function from a dict of features to a raw answer."""
    final = model
    while hasattr(final, "steps"):  # a pipeline has every method, whatever it ends in
        final = list(final.steps.values())[-1]
    if hasattr(final, "score_one"):
        if not settings.range and not settings.quantile:
            raise UsageError(NO_SCALE)
        return model.score_one
    if not hasattr(final, "predict_proba_one"):
        return model.predict_one
    if task.kind == "regression":
        raise UsageError("a regression task needs a regressor")

    def probabilities(x: dict[str, Any]) -> Any:
        shares = {text_of(name): share for name, share in model.predict_proba_one(x).items()}
        if not any(shares.values()):  # it has learned nothing yet
            return None
        if task.classes:
            return shares
        # It knows only the classes that it has met so far.
        if len(shares) > 2 or not (settings.positive or shares.keys() <= {"0", "1"}):
            raise CallFailed(
                "invalid", "its classes are not 0 and 1; if it has two, name the one that means 1 as `positive`"
            )
        if len(shares) == 2 and (settings.positive or "1") not in shares:
            raise CallFailed("invalid", "it has no class of the name that `positive` gives")
        return shares.get(settings.positive or "1", 0.0)

    return probabilities

"""Gathers the learner's diagnostics from its parts."""

from collections.abc import Callable
from itertools import compress
from typing import Any

import numpy as np

from reweigh.experts.learning.guard.guard import Guard
from reweigh.experts.learning.measures.diagnostics import ExpertDiagnostics
from reweigh.experts.learning.measures.scores import ENSEMBLE, MEAN, Scores
from reweigh.experts.learning.rules.member import Flags
from reweigh.experts.learning.rules.rule import TOP, Rule
from reweigh.experts.learning.steps import Floats


def describe_experts(
    names: tuple[str, ...], weighed: tuple[str, ...], weights: Floats, scores: Scores, rule: Rule, guard: Guard
) -> dict[str, ExpertDiagnostics]:
    losses, recent, scored = scores.losses("own"), scores.recent_losses("own"), scores.scored()
    experts = {
        name: ExpertDiagnostics(
            weight=float(weights[i]),
            scored=scored[i],
            loss=losses[i],
            recent_loss=recent[i],
            performance=0.0 - (recent[i] or 0.0),
            coherence=float(scores.state["coherence"][i]),
            shadow=name not in weighed,
            benched=None,
            benchings=0,
            alert=None,
        )
        for i, name in enumerate(names)
    }
    contenders = [experts[name] for name in weighed]
    for expert, alert, benched, count in zip(contenders, guard.alerts(), guard.benched, guard.benchings, strict=True):
        expert.alert, expert.benched, expert.benchings = alert, alert if benched else None, count
    for member in reversed([member for name, member in rule.members.items() if name != TOP]):
        vitals, trails = member.vitals(), member.trails()
        for i, expert in enumerate(contenders):
            if vitals and not np.isnan(vitals[0][i]):
                expert.performance, expert.coherence = float(vitals[0][i]), float(vitals[1][i])
                if trails:
                    expert.performance_history, expert.coherence_history = _known(trails[0][i]), _known(trails[1][i])
    return experts


def describe_ensemble(experts: dict[str, ExpertDiagnostics], scores: Scores) -> dict[str, Any]:
    weighed = [
        (expert.weight, expert.performance, expert.coherence) for expert in experts.values() if not expert.shadow
    ]
    weights, performance, coherence = np.array(weighed).T
    held = weights[weights > 0]
    return {
        "served": scores.served,
        "learned": scores.learned,
        "loss": scores.losses("whole")[ENSEMBLE],
        "recent_loss": scores.recent_losses("whole")[ENSEMBLE],
        "baselines": _baselines(scores.losses, scores.weighed),
        "recent_baselines": _baselines(scores.recent_losses, scores.weighed),
        "entropy": abs(float(held @ np.log(held))),
        "effective_experts": float(1 / (held @ held)) if len(held) else 0.0,
        "max_weight": float(weights.max()),
        "min_weight": float(weights.min()),
        "performance_std": float(performance.std()),
        "mean_coherence": float(coherence.mean()),
    }


def _baselines(losses: Callable[[str], list[float | None]], weighed: Flags) -> dict[str, float | None]:
    singles = [loss for loss in compress(losses("filled"), weighed) if loss is not None]
    return {"mean": losses("whole")[MEAN], "best": min(singles, default=None)}


def _known(values: Floats) -> tuple[float, ...]:
    return tuple(values[~np.isnan(values)].tolist())

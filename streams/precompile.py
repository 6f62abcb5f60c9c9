"""`python -m reweigh.streams.precompile` fills numba's cache for every rule, as the image's build does.

Given a rule and what silence means, it compiles only for those.
"""

import sys
from collections.abc import Iterator
from itertools import product
from typing import Any

from reweigh.experts.learning.rules.registry import RULES
from reweigh.streams.compiling import when_compiling
from reweigh.streams.config import Config
from reweigh.streams.core.learner.state import new_learner

TASKS: tuple[dict[str, Any], ...] = (
    {"task": "binary", "labels": {"ttl": "1d", "silence": "negative"}, "decisions": {"review": {"rate": 0.01}}},
    {"task": "binary", "labels": {"ttl": "1d", "silence": "unknown"}},
    {"task": "multiclass", "labels": {"ttl": "1d"}, "classes": ["a", "b", "c"]},
    {"task": "regression", "labels": {"ttl": "1d"}},
)


def _config(task: dict[str, Any], rule: str, interval: float | None = None) -> Config:
    experts = {name: {"field": name} for name in "abc"}
    learner = {"rule": rule, "guard": True, "interval": interval}
    return Config.model_validate({"name": "precompile", "experts": experts, "learner": learner, **task})


def every_config() -> Iterator[Config]:
    for task, rule in product(TASKS, RULES):
        has_intervals = (rule, task["task"]) == ("auto", "regression")
        yield _config(task, rule, interval=0.9 if has_intervals else None)


def one_config(rule: str, silence: str) -> Config:
    return _config({"task": "binary", "labels": {"ttl": "1d", "silence": silence}}, rule)


if __name__ == "__main__":
    with when_compiling(print):
        for config in [one_config(*sys.argv[1:])] if sys.argv[1:] else every_config():
            new_learner(config).warm_up()

"""The rules that a config can name."""

from pathlib import Path

from reweigh.experts.learning.rules.blend.members import auto, auto_for_silence
from reweigh.experts.learning.rules.earcp.assembly import published_rule
from reweigh.experts.learning.rules.mean import Mean
from reweigh.experts.learning.rules.mlpol import MLpol
from reweigh.experts.learning.rules.rule import Rule
from reweigh.experts.learning.settings import LearnerSettings
from reweigh.experts.task import Task


def build_rule(task: Task, experts: tuple[str, ...], settings: LearnerSettings, silence: str, folder: Path) -> Rule:
    count = len(experts)
    match settings.rule:
        case "auto":
            return auto_for_silence(count) if silence == "negative" else auto(task, count)
        case "mlpol":
            return Rule({"mlpol": MLpol(count)})
        case "mean":
            return Rule({"mean": Mean(count)})
    return published_rule(task, experts, settings, folder)

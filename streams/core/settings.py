"""The settings that an ensemble keeps, so that a mistake in one worker's config cannot destroy its state."""

from msgspec import Struct

from reweigh.experts.errors import UsageError
from reweigh.experts.formats import Format
from reweigh.experts.settings import SECONDS_PER
from reweigh.experts.task import Task
from reweigh.streams.config import Config


class KeptSettings(Struct, frozen=True):
    task: Task
    ttl: float
    silence: str
    rule: str

    @classmethod
    def of(cls, config: Config) -> "KeptSettings":
        return cls(config.target, config.labels.ttl, config.silence, config.learner.rule)


KEPT_SETTINGS = Format[KeptSettings]("the settings in the weights topic", b"rwK", KeptSettings)


def check_task(kept: KeptSettings, config: Config) -> None:
    ours, theirs = config.target, kept.task
    for key, new, old in (
        ("task", ours.kind, theirs.kind),
        ("classes", list(ours.classes), list(theirs.classes)),
        ("outputs", ours.outputs, theirs.outputs),
    ):
        if new != old:
            raise UsageError(
                f"{key} is {new!r} in this config, but {old!r} in the ensemble {config.name!r}. Its pending events and"
                " all that it has learned would be lost. Put that back, or give this config another name"
            )


def check_nothing_is_discarded(kept: KeptSettings, config: Config) -> None:
    check_task(kept, config)
    new, faults = KeptSettings.of(config), []
    if new.ttl < kept.ttl:
        fate = "and those with no label learned as negatives" if new.silence == "negative" else "and their labels lost"
        lost = f"older pending events would be forgotten, {fate}"
        faults.append(("labels.ttl", _duration(new.ttl), _duration(kept.ttl), lost))
    if new.silence != kept.silence:
        lost = "the learned weights would be lost, and pending events with no label would count otherwise"
        faults.append(("labels.silence", new.silence, kept.silence, lost))
    if new.rule != kept.rule:
        faults.append(("learner.rule", new.rule, kept.rule, f"the weights that {kept.rule} has learned would be lost"))
    if faults:
        told = ('{} is "{}" in this config, but "{}" in the ensemble: {}.'.format(*fault) for fault in faults)
        raise UsageError(f"{' '.join(told)} Put that back; or, if you mean it, run `reweigh control CONFIG accept`")


def _duration(seconds: float) -> str:
    """In the largest unit that leaves a whole number."""
    unit = next((unit for unit in "dhms" if seconds % SECONDS_PER[unit] == 0), "ms")
    return f"{seconds / SECONDS_PER[unit]:.12g}{unit}"


def describe_change(before: KeptSettings, after: KeptSettings) -> list[str]:
    pairs = {
        "labels.ttl": (_duration(before.ttl), _duration(after.ttl)),
        "labels.silence": (before.silence, after.silence),
        "learner.rule": (before.rule, after.rule),
    }
    return [f'{key} from "{old}" to "{new}"' for key, (old, new) in pairs.items() if old != new]

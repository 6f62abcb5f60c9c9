"""A file made ready for the learner: its experts' answers, and the steps of its events' lives."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from reweigh.experts.adapters.answers import Checker
from reweigh.experts.adapters.health import Health, HealthTracker
from reweigh.experts.adapters.settings import ExpertSettings
from reweigh.experts.errors import UsageError
from reweigh.experts.learning.settings import MAX_EXPERTS
from reweigh.experts.learning.steps import Events, Floats
from reweigh.experts.task import Task, TaskKind
from reweigh.streams.config import Config, Silence
from reweigh.streams.files.answers import infer, off_scale, read_answers
from reweigh.streams.files.log import Log, Roles, find_roles, read_log, refuse_any
from reweigh.streams.files.table import Positions, Table, open_table
from reweigh.streams.replay.asking import ask_panel
from reweigh.streams.replay.schedule import Schedule, schedule


@dataclass(frozen=True)
class Timing:
    """What the user said of the labels, in seconds. None is for what they left unsaid."""

    delay: float | None = None
    ttl: float | None = None
    silence: Silence | None = None


@dataclass(frozen=True)
class Stream:
    """Events are in the file's order."""

    task: Task
    experts: list[str]
    ids: list[str]
    time: Floats
    events: Events
    schedule: Schedule
    ttl: float
    silence: Silence
    notes: list[str]
    """What the user should know of how the file was read."""


def read_stream(path: Path, timing: Timing, experts: Sequence[str] = (), kind: TaskKind | None = None) -> Stream:
    """Read a file whose columns are the experts' answers."""
    with open_table(path) as table:
        roles = find_roles(table)
        task, columns = infer(table, roles, experts, kind)
        if len(columns) > MAX_EXPERTS:
            raise UsageError(f"{path} has {len(columns)} experts; list at most {MAX_EXPERTS} in --experts")
        log = read_log(table, roles, task)
        plan = _plan(table, roles, log, task, timing)
        answers = np.empty((len(plan.events), len(columns), task.width))
        for place, (name, cells) in enumerate(columns.items()):
            answers[:, place] = written = read_answers(table, task, cells)[plan.events]
            if not experts and off_scale(written, log.label, task):
                raise UsageError(_off_scale(table, name, task))
        used = {*roles, *(cell for cells in columns.values() for cell in cells)}
        unused = [] if experts else [repr(column) for column in table.columns if column not in used]
    order, health = plan.served_order, {}
    for place, name in enumerate(columns):
        tracker = HealthTracker(name)
        checker = Checker(task, ExpertSettings(field="answer"), tracker)
        answers[order, place] = checker.check_numbers(answers[order, place])
        health[name] = tracker.health()
    notes = [f"Not numeric, so not experts: {', '.join(unused)}."] if unused else []
    return _stream(log, task, plan, timing, answers, np.empty((len(answers), 0)), health, notes)


def ask_stream(path: Path, timing: Timing, config: Config, progress: Callable[[float], None]) -> Stream:
    """Read a file of features, and ask the config's experts. `progress` hears the share of events asked about."""
    with open_table(path) as table:
        roles = find_roles(table, config.events)
        if config.events.segment and not roles.segment:
            raise UsageError(f"{path} has no column {config.events.segment!r}; add it, or remove events.segment")
        log = read_log(table, roles, config.target)
        plan = _plan(table, roles, log, config.target, timing)
        order = plan.served_order
        answers, health = ask_panel(table, roles, log, config, plan.events[order], progress)
        context = _context(table, config.learner.context_fields, plan.events)
    return _stream(log, config.target, plan, timing, answers[np.argsort(order)], context, health, [])


def _plan(table: Table, roles: Roles, log: Log, task: Task, timing: Timing) -> Schedule:
    if not roles.label or not roles.time:
        missing = "label" if roles.time else "time"
        raise UsageError(f"{table.path} has no column {missing!r}; replay needs each row's time and label")
    if np.isnan(log.time).all():
        raise UsageError(f"{table.path}: column {roles.time!r} is blank; give every event its time")
    if timing.delay is None:
        if not roles.label_time:
            raise UsageError(
                f"{table.path} does not say when labels arrived: add a column label_time, or give --delay, "
                "as in --delay 7d. Assuming no delay would flatter every rule."
            )
        untimed = log.has_label & np.isnan(log.label_time)
        refuse_any(table, roles.label_time, untimed, "leaves a label with no arrival; fill it in, or give --delay")
    if timing.silence == "negative" and task.kind != "binary":
        raise UsageError(f"--silence negative is only for a binary task, and this one is {task.kind}; remove it")
    if task.kind == "binary" and timing.silence is None and (log.label == 1).any() and not (log.label == 0).any():
        raise UsageError(
            f"every label in {table.path} is positive: say what a blank means, with --silence negative and --ttl, "
            "as in --ttl 90d. With --silence unknown, the most alarmist expert wins."
        )
    if timing.silence == "negative" and timing.ttl is None:
        raise UsageError("--silence negative needs --ttl, as in --ttl 90d: how long to wait before silence means 0")
    return schedule(log, task, timing.delay or 0.0, timing.ttl or math.inf, timing.silence or "unknown")


def _off_scale(table: Table, name: str, task: Task) -> str:
    scores = " If it is a model's score, give its range in a --config." if task.kind == "binary" else ""
    return f"{table.path}: column {name!r} is mostly far off the label's scale; list the experts in --experts.{scores}"


def _context(table: Table, fields: Sequence[str], rows: Positions) -> Floats:
    context = np.empty((len(rows), len(fields)))
    for place, field in enumerate(fields):
        if not (column := table.find(field)):
            raise UsageError(f"{table.path} has no column {field!r}, which the learner's context names; add it")
        context[:, place] = table.numbers(column)[rows]
    return np.where(np.isfinite(context), context, np.nan)


def _stream(
    log: Log,
    task: Task,
    plan: Schedule,
    timing: Timing,
    answers: Floats,
    context: Floats,
    health: dict[str, Health],
    notes: list[str],
) -> Stream:
    if repeats := np.count_nonzero(log.is_event) - len(plan.events):
        notes.append(f"{repeats:,} rows repeat an id within its ttl, so they are no new events.")
    if plan.unmatched:
        notes.append(f"{plan.unmatched:,} labels have no event within the ttl of them, so they do not count.")
    for name, state in health.items():
        if failures := ", ".join(f"{count:,} {reason}" for reason, count in state.failures.items() if count):
            notes.append(f"Expert {name!r} slept through answers that failed: {failures}.")
        if state.alert:
            notes.append(f"Expert {name!r}: {state.alert}.")
    return Stream(
        task=task,
        experts=list(health),
        ids=log.ids if len(plan.events) == len(log.ids) else [log.ids[row] for row in plan.events],
        time=log.time[plan.events],
        events=Events(answers, log.segment[plan.events], context),
        schedule=plan,
        ttl=timing.ttl or math.inf,
        silence=timing.silence or "unknown",
        notes=notes,
    )

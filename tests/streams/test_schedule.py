import math
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reweigh.experts.learning.steps import Step
from reweigh.experts.task import Task
from reweigh.streams.files.log import Log
from reweigh.streams.replay.schedule import schedule

BINARY = Task("binary")


def log_of(*rows):
    """Each row is an id, a time, a label and its time; None is a blank, and the label "x" withdraws."""
    ids, times, labels, label_times = zip(*rows, strict=True)
    time = np.array(times, dtype=float)
    return Log(
        ids=list(ids),
        is_event=~np.isnan(time),
        time=time,
        segment=np.zeros(len(ids), np.uint64),
        label=np.array([[None if label == "x" else label] for label in labels], dtype=float),
        withdrawn=np.array([label == "x" for label in labels]),
        label_time=np.array(label_times, dtype=float),
        label_weight=np.ones(len(ids)),
    )


def story(*rows, **timing):
    log = log_of(*rows)
    plan = schedule(log, BINARY, **timing)
    steps = zip(plan.steps.step, plan.events[plan.rows], strict=True)
    return ", ".join(f"{Step(step).name.lower()} {log.ids[row]}" for step, row in steps)


def test_a_label_reaches_later_rows_at_its_instant_and_never_its_own():
    rows = [("a", 0, 1, None), ("b", 0, 0, None), ("c", 1, 0, None)]
    assert story(*rows, delay=0) == "served a, labelled a, served b, labelled b, served c, labelled c"
    assert story(*rows, delay=1) == "served a, served b, labelled a, labelled b, served c, labelled c"


def test_fractions_of_a_second_tie_as_they_are_written():
    assert story(("a", 0.1, 1, None), ("b", 0.3, None, None), delay=0.2) == "served a, labelled a, served b"


def test_a_label_before_its_event_waits_for_it():
    assert story(("a", 5, None, None), ("b", 9, 1, 2)) == "served a, served b, labelled b"
    assert story(("b", None, 1, 2), ("a", 5, None, None), ("b", 9, None, None)) == "served a, served b, labelled b"


def test_a_repeat_changes_nothing_until_the_ttl_has_ended():
    rows = [("a", 0, 1, 1), ("a", 10, 1, 2), ("a", 10.001, None, None)]
    assert story(*rows, ttl=10) == "served a, labelled a, served a"


def test_the_label_with_the_later_time_wins_wherever_its_row_is():
    log = log_of(("a", 0, 0, 9), ("a", 0, 1, 3))
    plan = schedule(log, BINARY)
    assert plan.steps.step.tolist() == [Step.SERVED, Step.LABELLED, Step.UNDONE, Step.LABELLED]
    assert (plan.steps.label[1:, 0].tolist(), plan.truth.tolist()) == ([1, 1, 0], [[0]])


def test_a_withdrawn_event_teaches_nothing_even_by_silence():
    rows = [("a", 0, 1, 1), ("a", None, "x", 2), ("b", 3, "x", 4)]
    timing = {"ttl": 10, "silence": "negative"}
    assert story(*rows, **timing) == "served a, labelled a, undone a, withdrawn a, served b, withdrawn b"
    assert np.isnan(schedule(log_of(*rows), BINARY, **timing).weight).all()


@pytest.mark.parametrize(("silence", "weights"), [("negative", [1, 1]), ("unknown", [1, np.nan])])
def test_a_label_counts_up_to_the_end_of_the_ttl(silence, weights):
    log = log_of(("a", 0, 1, 9.999), ("b", 0, 1, 10.001), ("nobody", None, 1, 5))
    plan = schedule(log, BINARY, ttl=10, silence=silence)
    np.testing.assert_array_equal(plan.weight, weights)
    assert (plan.truth[:, 0].tolist(), plan.unmatched) == ([1, 0], 2)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 9), st.sampled_from([0, 1, None, "x"]), st.integers(-5, 14)), min_size=1),
    st.sampled_from([0.5, 3.5, math.inf]),
    st.sampled_from(["negative", "unknown"]),
)
def test_rows_taken_in_bulk_hear_what_life_would_tell_them(rows, ttl, silence):
    log = log_of(*((str(k), *row) for k, row in enumerate(rows)))
    log = replace(log, label_weight=np.arange(len(rows)) + 1.0)
    bulk = schedule(log, BINARY, ttl=ttl, silence=silence)
    with patch("reweigh.streams.replay.schedule._repeated", lambda ids: np.ones(len(ids), dtype=bool)):
        one_by_one = schedule(log, BINARY, ttl=ttl, silence=silence)
    np.testing.assert_equal(vars(bulk.steps), vars(one_by_one.steps))
    np.testing.assert_equal(vars(replace(bulk, steps=None)), vars(replace(one_by_one, steps=None)))

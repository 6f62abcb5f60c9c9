"""The promises, checked record by record against what the input topics hold."""

import json
from collections import Counter, defaultdict

import pytest

from reweigh.experts.learning.receipts import read_receipt
from reweigh.experts.learning.steps import Step
from reweigh.streams.config import load_config
from reweigh.streams.core.learner.state import LearnerState
from reweigh.streams.core.topics.outcomes import OUTCOME, Outcomes, to_columns
from reweigh.streams.core.topics.weights import WeightsLog, read_snapshot, snapshots_in
from tests.service.upstream import SERIALS


class Truth:
    """What the committed input calls for, under `silence = "negative"`, once every ttl has ended."""

    def __init__(self, ensemble, replied_ids=()):
        self.labels, self.bad = dict.fromkeys(replied_ids, 0), set()
        said = []
        for role in ("events", "labels"):
            for record in ensemble.read(role):
                value = json.loads(record.value())
                if "id" not in value:
                    self.bad.add((record.topic(), record.partition(), record.offset()))
                elif role == "events":
                    self.labels[value["id"]] = 0
                else:
                    said.append(value)
        for value in sorted(said, key=lambda value: value["time"]):
            self.labels[value["id"]] = value["label"]
        self.learned = sum(label is not None for label in self.labels.values())


def check_one_prediction_each(truth, predictions):
    missing, extra = truth.labels.keys() - predictions.keys(), predictions.keys() - truth.labels.keys()
    assert not missing, f"{len(missing)} events have no prediction, such as {min(missing)}"
    assert not extra, f"{len(extra)} predictions are of events that were never committed"


def check_one_reject_each(truth, rejects):
    places = Counter((reject["topic"], int(reject["partition"]), int(reject["offset"])) for reject in rejects)
    due = Counter(truth.bad)
    assert places == due, f"{(due - places).total()} rejects are missing, and {(places - due).total()} are extra"


def check_each_label_learned_once(truth, predictions, outcomes):
    served, counting = Counter(), defaultdict(Counter)
    for record in outcomes:
        outcome = OUTCOME.decode(record.value())
        if not isinstance(outcome, Outcomes) or not outcome.step:
            continue
        steps, receipts = to_columns([outcome])
        for step, label, row in zip(steps.step.tolist(), steps.label[:, 0].tolist(), receipts.rows, strict=True):
            receipt = read_receipt(receipts.layout, row.tobytes())
            id_ = round(receipt["experts"]["serial"][0] * SERIALS)
            assert receipt["version"] == predictions[id_]["version"], f"{id_} taught from answers that were not served"
            served[id_] += step == Step.SERVED
            counting[id_][label] += (step in (Step.LABELLED, Step.SILENT)) - (step == Step.UNDONE)

    wrong = [id_ for id_ in truth.labels if served[id_] != 1]
    assert not wrong, (
        f"{len(wrong)} events did not reach the learner once, such as {wrong[0]}: {served[wrong[0]]} times"
    )
    due = {id_: Counter([] if label is None else [label]) for id_, label in truth.labels.items()}
    wrong = [id_ for id_ in due if counting[id_] != due[id_]]
    assert not wrong, f"{len(wrong)} labels were not learned once, such as {wrong[0]}: {counting[wrong[0]]}"


def check_table_equals_replay(ensemble, truth, outcomes):
    """Fold the whole log afresh: the last snapshot, the weights in use and the status must match, bit for bit."""
    follower, table = WeightsLog(), {}
    for record in ensemble.read("weights"):
        follower.hear(record.key(), record.value())
        table[record.key()] = record.value()
    table = {key: value for key, value in table.items() if value is not None}
    kept = [kept for kept in snapshots_in(table) if read_snapshot(table, kept)][-1]

    config = load_config(ensemble.path)
    state = LearnerState(config)
    state.apply([record.value() for record in outcomes if record.offset() < kept.offset], kept.offset)
    stored = LearnerState(config, read_snapshot(table, kept))
    assert state.learner.dump() == stored.learner.dump(), "the last snapshot differs from a replay of outcomes"

    state.apply([record.value() for record in outcomes if record.offset() >= kept.offset], outcomes[-1].offset() + 1)
    assert state.learner.weights().dump() == follower.serving.weights, "the weights differ from a replay of outcomes"
    assert state.learner.diagnostics() == follower.serving.status.learner, (
        "the status differs from a replay of outcomes"
    )
    assert follower.serving.status.learner.learned == truth.learned


def check_loss(truth, predictions, status):
    errors = [predictions[id_]["prediction"] - label for id_, label in truth.labels.items() if label is not None]
    assert status["loss"] == pytest.approx(sum(error**2 for error in errors) / len(errors), rel=1e-5)

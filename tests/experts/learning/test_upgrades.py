"""What version 1 of the learner's formats stored must go on to the same predictions.

`stored/1.msgpack.gz` was written by release cb8c729, from simulated streams; never write it again. In each, 120 events
were served a second apart with expert d benched, and 80 were labelled before the state was stored. It also holds what
that release predicted then, and after the other 40 labels.
"""

import gzip
from pathlib import Path

import numpy as np
import pytest
from msgspec import msgpack

from reweigh.experts.learning.learner import Learner
from reweigh.experts.learning.predictor import Predictor
from reweigh.experts.learning.receipts import read_receipt
from reweigh.experts.learning.settings import LearnerSettings
from reweigh.experts.learning.steps import Events, Receipts, Step, Steps
from reweigh.experts.task import Task

STORED = msgpack.decode(gzip.decompress((Path(__file__).with_name("stored") / "1.msgpack.gz").read_bytes()))


@pytest.mark.parametrize("stored", STORED.values(), ids=STORED)
def test_a_state_its_predictor_and_its_receipts_go_on(stored):
    task, settings = Task(stored["task"]), LearnerSettings(**stored["settings"])
    answers, segment = np.array(stored["answers"])[:, :, None], np.array(stored["segment"], np.uint64)
    events = Events(answers, segment, np.array(stored["context"]))
    published = Predictor.load(stored["published"], task, list("abcd"), (), settings.context_fields)
    np.testing.assert_allclose(published.serve(events).prediction[:, 0], stored["before"], rtol=1e-9)

    receipts = Receipts(stored["layout"], np.frombuffer(stored["receipts"], np.uint8).reshape(40, -1))
    first = read_receipt(receipts.layout, receipts.rows[0].tobytes())
    assert (first["benched"], first["weights"]["d"]) == (["d"], 0)

    learner = Learner(task, list("abcd"), settings, silence=stored["silence"], ttl=1000)
    learner.load(stored["state"])
    time, label = np.arange(80.0, 120.0), np.array(stored["label"])[80:, None]
    learner.learn(Steps(np.full(40, Step.LABELLED, np.uint8), time + 120, time, label, np.ones(40)), receipts)
    np.testing.assert_allclose(learner.weights().serve(events).prediction[:, 0], stored["after"], rtol=1e-9)
    assert learner.diagnostics().loss == pytest.approx(stored["loss"])

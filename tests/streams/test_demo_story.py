import io
from itertools import islice

import numpy as np
import orjson
import pytest
from rich.console import Console

from reweigh.streams.demo import models
from reweigh.streams.demo.screen import print_summary
from reweigh.streams.demo.script import BEST, MODELS, Script
from reweigh.streams.demo.story import Moment, Story

SCRIPT = Script.lasting(60)


def summary(story):
    console = Console(file=io.StringIO(), width=100)
    print_summary(console, story)
    return console.file.getvalue()


def test_every_model_beats_the_base_rate_and_only_the_best_breaks():
    pairs, frauds = zip(*islice(SCRIPT.transactions("tx-", seed=7), SCRIPT.events), strict=True)
    events, frauds = [orjson.loads(pair.event) for pair in pairs], np.array(frauds)
    assert [orjson.loads(pair.label)["label"] for pair in pairs] == frauds.tolist()
    broken = np.isin(np.arange(SCRIPT.events), SCRIPT.broken)
    errors = {name: (np.array(getattr(models, name)(events)) - frauds) ** 2 for name in MODELS}

    assert min(MODELS, key=lambda name: errors[name][~broken].mean()) == BEST
    for name, error in errors.items():
        assert error[~broken].mean() < 0.8 * frauds.var()
        assert (error[broken].mean() > frauds.var()) == (name == BEST)


def test_losses_come_from_the_predictions_heard_and_repeats_are_counted():
    story = Story(SCRIPT)
    story.note_sending(0, True, clock=0)
    story.note_sending(SCRIPT.broken.start, False, clock=24)
    experts = dict(zip(MODELS, (0.9, 0.5, 0.1, None), strict=True))
    for number in (0, 0, SCRIPT.broken.start):
        story.hear({"id": f"tx-{number}", "prediction": 0.8, "experts": experts, "weights": story.weights})

    assert (story.predictions, story.repeats) == (2, 1)
    assert story.phases["before"]["ensemble"] == pytest.approx(0.04)
    assert story.phases["broken"][BEST] == pytest.approx(0.81)
    assert story.whole["equal weights"] == pytest.approx(0.25)
    assert story.whole["bayes"] is None
    assert "36% above the best model's (stumps)" in summary(story)


@pytest.mark.parametrize(
    ("benched_at", "said"),
    [(25.0, "1.0 s after it broke, 9.0 s ahead of the labels"), (35.0, "labels were first"), (None, "ended before")],
)
def test_the_summary_claims_only_what_happened(benched_at, said):
    story = Story(SCRIPT)
    story.note_sending(0, False, clock=1000)
    story.note_sending(SCRIPT.broken.start, False, clock=1024)
    if benched_at:
        story.moments["bench"] = Moment(benched_at, "")
    assert said in summary(story)

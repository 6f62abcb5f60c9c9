"""The `auto` rule: stacked generalisation (Wolpert, 1992) over the experts and their blend.

Real models are miscalibrated, each in its own way. A weighted mean then trusts the best-scaled one, not the best
detector, and cannot remove a bias that all share. A regression on their answers can do both. An event passes through

    sleepers.py   stand-ins for missing answers
    ../blend      the weighted mean
    features.py   its answers and the blend's prediction, as features
    predict.py    the regressions, and a mix of them and the blend

`online.py` learns the regressions label by label. Where silence means negative, `sample.py` and `reports.py` do.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from reweigh.experts.learning.rules.blend.rule import Blend
from reweigh.experts.learning.rules.rule import Forecast, Rule, RuleInput, RuleSetup, Run, Server
from reweigh.experts.learning.rules.stack import sleepers
from reweigh.experts.learning.rules.stack.features import empty_frame
from reweigh.experts.learning.rules.stack.model import (
    BLEND,
    CLOCK,
    EVIDENCE,
    MEMBERS,
    MEMORIES,
    PREDICTION,
    RECORDED,
    SLOW,
    FeatureBlocks,
    Model,
    columns_for,
    empty_model,
    prior_variances,
)
from reweigh.experts.learning.rules.stack.online import Beliefs, Room, first_beliefs, run_online
from reweigh.experts.learning.rules.stack.predict import predict_all, share_out
from reweigh.experts.learning.rules.stack.refit import Refit
from reweigh.experts.learning.rules.stack.reports import fit
from reweigh.experts.learning.rules.stack.sample import Sample, empty_sample, run_sample, thin
from reweigh.experts.learning.rules.stack.sleepers import Moments, StandIns
from reweigh.experts.learning.rules.stack.top import MEAN, Regrets, flag_outdated, no_regrets
from reweigh.experts.learning.steps import Floats
from reweigh.experts.learning.stored import ExpertMap, State, StoredPart, from_state, require, to_state
from reweigh.experts.task import Task

_MODEL, _STAND_INS = "stack", "stand-ins"
_MOST_FILTERS, _MOST_COVARIANCES, _MOST_MEMORIES = 1024, 500_000, 30_000
"""Limits on the segments with filters of their own, on the numbers in those, and on segments × outputs."""

_SAMPLED = {"stack": PREDICTION, "evidence": EVIDENCE, "clock": CLOCK}
"""Where silence means negative a receipt keeps only these rows of an event's record."""
_SAMPLED_ROWS = list(_SAMPLED.values())
_SINGLE = "fast", "plain"


class Stack(Rule):
    def __init__(self, setup: RuleSetup) -> None:
        super().__init__(setup)
        task, experts = setup.task, len(setup.experts)
        self._blend, self._sampled = Blend(setup), setup.silence == "negative"
        self._columns = columns = columns_for(task.kind == "regression", experts, task.width)
        self.recorded = (*self._blend.recorded, *(_SAMPLED if self._sampled else RECORDED))
        self.damped = self._blend.damped
        self.max_segments = min(self._blend.max_segments, _MOST_MEMORIES // task.width)
        self._most_filters = max(min(_MOST_FILTERS, _MOST_COVARIANCES // columns.size**2), 1)

        self._model = empty_model(columns, experts, task.width)
        self._stand_ins, self._moments = sleepers.first_moments(_modelled(task, columns))
        if self._sampled:
            self._model.summary["sampled"], self._model.trust[:] = True, np.eye(len(MEMBERS))[SLOW]
            self._sample = empty_sample(columns)
        else:
            self._beliefs = first_beliefs(columns, experts, task.width)
            # Positives may be so rare that it takes long to tell the members apart, and then the slow one is best.
            self._regrets = no_regrets(MEAN) if columns.numeric else no_regrets(MEAN, SLOW)

    def run(self, run: Run, recorded: Floats) -> Forecast:
        answers, blended, alarm = run.answers, len(self._blend.recorded), np.zeros(len(run.answers))
        if len(self._stand_ins.mean):
            run = run._replace(answers=sleepers.fill_and_learn(self._stand_ins, self._moments, run, alarm))
        if not self._sampled:
            run = run._replace(outdated=np.empty_like(run.teach))
            flag_outdated(self._regrets, run, run.outdated)
        weights = self._blend.run(run, recorded[:blended]).weights
        own, frame = recorded[blended - 1 :], empty_frame(self._columns, *answers.shape[1:])
        if not self._sampled:
            self._make_room(int(run.slot.max(initial=0)))
            room = Room(frame, prior_variances(self._columns), np.empty(self._columns.size))
            run_online(run, alarm, own, weights, self._model, self._beliefs, self._regrets, self._columns, room)
            return _forecast(answers, weights, own[PREDICTION])

        records, done = _whole_records(own), 0
        while done < len(answers):
            done, due = run_sample(run, alarm, done, records, weights, self._model, self._sample, self._columns, frame)
            if due:
                fit(self._sample, self._model, self._columns, self.setup.ttl)
            if self._sample.progress[0]["size"] == len(self._sample.keys):
                thin(self._sample)
        own[1:] = records[_SAMPLED_ROWS]
        return _forecast(answers, weights, records[PREDICTION])

    def _make_room(self, slot: int) -> None:
        """Lengthen the arrays by segment to hold this slot."""
        if slot < len(self._model.known):
            return
        segments = min(1 << slot.bit_length(), self.max_segments + 1)
        filters = min(segments, self._most_filters)
        rows = {"fast": filters, "plain": filters} | dict.fromkeys(("known", "memory", "counts", "strangers"), segments)

        def lengthened(fields: Model | Beliefs) -> dict[str, NDArray[Any]]:
            arrays = {name: array for name, array in fields._asdict().items() if name in rows}
            return {
                name: np.concatenate([array, np.zeros((rows[name] - len(array), *array.shape[1:]), array.dtype)])
                for name, array in arrays.items()
            }

        self._model = self._model._replace(**lengthened(self._model))
        self._beliefs = self._beliefs._replace(**lengthened(self._beliefs))

    def publish(self) -> dict[str, State]:
        model = {name: array.copy() for name, array in to_state(self._model).items()}
        model |= {name: model[name].astype(np.float32) for name in _SINGLE}
        stand_ins = {name: array.copy() for name, array in to_state(self._stand_ins).items()}
        return self._blend.publish() | {_MODEL: model, _STAND_INS: stand_ins}

    @classmethod
    def check_published(cls, published: dict[str, State], task: Task, experts: int, context_fields: int) -> None:
        require({_MODEL, _STAND_INS} <= published.keys(), "the stack's model is missing")
        Blend.check_published(_of_blend(published), task, experts, context_fields)
        columns = columns_for(task.kind == "regression", experts, task.width)
        _read_model(_in_double_precision(published[_MODEL]), columns, experts, task.width)
        from_state(StandIns, published[_STAND_INS], modelled=_modelled(task, columns))

    @classmethod
    def serve(cls, published: dict[str, State], events: RuleInput, recorded: Floats) -> Forecast:
        return cls.server(published)(events, recorded)

    @classmethod
    def server(cls, published: dict[str, State]) -> Server:
        model = from_state(Model, _in_double_precision(published[_MODEL]))
        stand_ins, sampled = from_state(StandIns, published[_STAND_INS]), bool(model.summary[0]["sampled"])
        blend, blended = Blend.server(_of_blend(published)), len(_of_blend(published))
        experts, width = len(model.tolerance), len(model.base_rate)
        columns = columns_for(model.memory.shape[2] > MEMORIES, experts, width)

        def serve(events: RuleInput, recorded: Floats) -> Forecast:
            answers, alarm = sleepers.fill(stand_ins, events.answers)
            weights = blend(events._replace(answers=answers), recorded[:blended]).weights
            own = recorded[blended - 1 :]
            records = _whole_records(own) if sampled else own
            frame = empty_frame(columns, experts, width)
            predict_all(answers, alarm, events.slot, model, columns, frame, records, weights)
            if sampled:
                records[CLOCK] = model.summary[0]["clock"]
                own[1:] = records[_SAMPLED_ROWS]
            return _forecast(events.answers, weights, records[PREDICTION])

        return serve

    def _parts(self) -> dict[str, Any]:
        parts: dict[str, Any] = {_MODEL: self._model, _STAND_INS: self._stand_ins, "moments": self._moments}
        return parts | (
            {"sample": self._sample} if self._sampled else {"beliefs": self._beliefs, "regrets": self._regrets}
        )

    def dump(self) -> dict[str, StoredPart]:
        own = {name: StoredPart(self._kind, to_state(part)) for name, part in self._parts().items()}
        return self._blend.dump() | own

    @property
    def _kind(self) -> str:
        return "sampled stack" if self._sampled else "online stack"

    def load(self, parts: dict[str, StoredPart], experts: tuple[str, ...]) -> None:
        self._blend.load(parts, experts)
        if _MODEL not in parts or parts[_MODEL].kind != self._kind:
            self._start_from_blend()
            return
        require(self._parts().keys() <= parts.keys(), "part of the stack is missing")
        task, change = self.setup.task, ExpertMap.between(experts, self.setup.experts)
        old = columns_for(self._columns.numeric, len(experts), task.width)
        model = _read_model(parts[_MODEL].state, old, len(experts), task.width)
        stand_ins = from_state(StandIns, parts[_STAND_INS].state, modelled=_modelled(task, old))
        moments = from_state(Moments, parts["moments"].state, modelled=_modelled(task, old))
        if self._sampled:
            self._sample = from_state(Sample, parts["sample"].state, fitted=old.memories)
            require(0 <= self._sample.progress[0]["size"] < len(self._sample.keys), "the sample overflows")
        else:
            sizes = {"features": old.size, "plain": old.lead, "filters": len(model.fast), "segments": len(model.known)}
            self._beliefs = from_state(Beliefs, parts["beliefs"].state, experts=len(experts), width=task.width, **sizes)
            self._regrets = from_state(Regrets, parts["regrets"].state, contenders=len(MEMBERS) + 1)
        if change.unchanged:
            self._model, self._stand_ins, self._moments = model, stand_ins, moments
            return

        refit = Refit(change, old, self._columns, moments, model.median_share)
        limits = self.max_segments + 1, self._most_filters
        self._model = refit.model(model, *limits)
        if self._sampled:
            self._sample = refit.sample(self._sample)
            if self._sample.progress[0]["fitted_at"] > -np.inf and (change.source >= 0).sum() < change.former:
                fit(self._sample, self._model, self._columns, self.setup.ttl)
        else:
            self._beliefs = refit.beliefs(self._beliefs, *limits)
        if len(stand_ins.mean) and len(self._stand_ins.mean):
            self._stand_ins, self._moments = sleepers.refit(moments, change.source)

    def _start_from_blend(self) -> None:
        """Predict as the blend does, if it has learned anything, until labels show something better."""
        if not self._blend.labels:
            return
        self._model.summary["evidence"] = self._blend.labels
        self._model.slow[self._columns.lead] = self._model.fast[0, self._columns.lead] = 1.0
        if self._sampled:
            self._sample.prior_mean[self._columns.lead] = 1.0
        else:
            self._model.trust[:], self._regrets = np.eye(len(MEMBERS))[BLEND], no_regrets(BLEND)


def _modelled(task: Task, columns: FeatureBlocks) -> int:
    """How many experts get stand-ins when they sleep."""
    return columns.gaps if task.kind == "binary" else 0


def _of_blend(published: dict[str, State]) -> dict[str, State]:
    return {name: part for name, part in published.items() if name not in (_MODEL, _STAND_INS)}


def _in_double_precision(model: State) -> State:
    return {name: array.astype(np.float64) if name in _SINGLE else array for name, array in model.items()}


def _read_model(state: State, columns: FeatureBlocks, experts: int, width: int) -> Model:
    remembered = empty_model(columns, 1, 1).memory.shape[2]
    sizes = {"members": len(MEMBERS), "features": columns.size, "plain": columns.lead, "remembered": remembered}
    model = from_state(Model, state, experts=experts, width=width, **sizes)
    require(0 < len(model.fast) <= len(model.known), "the stack has no row for events without a segment")
    return model


def _whole_records(kept: Floats) -> Floats:
    """Whole records, from the blend's prediction and the rows of `_SAMPLED`."""
    records = np.full((1 + len(RECORDED), *kept.shape[1:]), np.nan)
    records[[BLEND, *_SAMPLED_ROWS]] = kept
    return records


def _forecast(answers: Floats, weights: Floats, prediction: Floats) -> Forecast:
    share_out(answers, weights)
    return Forecast(weights, prediction)

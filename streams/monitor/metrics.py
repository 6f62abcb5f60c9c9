"""A worker's vitals as Prometheus metrics, read at each scrape.

A worker's own figures add up across workers. The ensemble's figures are the same on every worker, so a query takes
them from the one with the latest `reweigh_status_timestamp_seconds`.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from reweigh.experts.adapters import health
from reweigh.experts.learning.measures.diagnostics import Diagnostics
from reweigh.streams.config import Config
from reweigh.streams.core.codecs.values import Reason
from reweigh.streams.core.learner.status import Status
from reweigh.streams.monitor.vitals import Histogram, Stage, Vitals

PREFIX = "reweigh_"
Values = float | Mapping[str, float | None] | None


class VitalsCollector(Collector):
    def __init__(self, vitals: Vitals, config: Config) -> None:
        self._vitals = vitals
        self._config = config

    def collect(self) -> Iterator[Metric]:
        vitals, config = self._vitals, self._config
        yield _gauge("info", "Always 1; names the ensemble.", {config.name: 1}, by="name")
        yield from _worker(vitals)
        yield from _panel(vitals.expert_health())
        if vitals.status:
            yield from _ensemble(vitals.status)
            yield from _experts(vitals.status.learner)
        if vitals.status or vitals.ready:
            yield _gauge("weight", "Weight for an event with no segment.", self._weights(), by="expert")

    def _weights(self) -> dict[str, float]:
        if status := self._vitals.status:
            return {name: expert.weight for name, expert in status.learner.experts.items()}
        experts, shadows = self._config.experts, self._config.shadows
        return {name: 0 if name in shadows else 1 / (len(experts) - len(shadows)) for name in experts}


def _worker(vitals: Vitals) -> Iterator[Metric]:
    lag = {stage: vitals.lag.get(stage, 0) for stage in get_args(Stage)}
    partitions = {stage: vitals.partitions.get(stage, 0) for stage in get_args(Stage)}
    rejects = {reason.value: vitals.rejects[reason] for reason in Reason}

    yield _gauge("ready", "1 while /readyz succeeds.", vitals.why_not_ready() is None)
    yield _gauge("kafka_reachable", "1 while the worker can reach Kafka.", vitals.kafka_reachable)
    yield _gauge("is_learner", "1 on the worker that runs the learner.", vitals.is_learner)
    yield _gauge("partitions", "Partitions that the worker owns.", partitions, by="stage")
    yield _gauge("lag_records", "Records not yet handled in the worker's partitions.", lag, by="stage")
    yield _gauge("pending_events", "Events held in the worker's partitions.", sum(vitals.pending.values()))
    yield _gauge("weights_age_seconds", "Time since the learner published the weights in use.", vitals.weights_age())
    yield _gauge("restoring_partitions", "Partitions being restored now.", vitals.restoring)
    yield _gauge("standby_partitions", "Ledger partitions of which it keeps a standby copy.", vitals.standbys)
    yield _gauge("warming_partitions", "Standby copies that have not caught up.", vitals.warming)
    yield _gauge("safe_to_stop", "1 if others have warm copies of all its partitions.", not vitals.uncovered)
    yield _gauge("trim_failing", "1 while old records cannot be deleted from the internal topics.", vitals.trim_failing)
    yield _counter("predictions", "Predictions committed.", vitals.predictions)
    yield _counter("rejects", "Records sent to the rejects topic.", rejects, by="reason")
    yield _counter("lost_records", "Input that retention removed before it was read.", vitals.lost_records)
    yield _counter("gaps", "Times that dropped batches were read again.", vitals.gaps)
    yield _counter("restores", "Partitions restored from the changelog.", vitals.restores)
    yield _counter("restore_seconds", "Time spent restoring.", vitals.restore_seconds)
    yield _histogram("latency_seconds", "From an event's timestamp to its prediction's commit.", vitals.latency)
    yield _histogram("label_delay_seconds", "From an event's timestamp to its label's.", vitals.label_delay)


def _panel(experts: Mapping[str, health.Health]) -> Iterator[Metric]:
    asked = {name: seen.answered + seen.silent + sum(seen.failures.values()) for name, seen in experts.items()}
    answered = {name: seen.answered for name, seen in experts.items()}
    troubled = {name: seen.alert is not None for name, seen in experts.items()}
    failures = CounterMetricFamily(PREFIX + "expert_failures", "Events that it failed on.", labels=["expert", "reason"])
    latency = HistogramMetricFamily(PREFIX + "expert_latency_seconds", "Time that a call took.", labels=["expert"])
    for name, seen in experts.items():
        for reason, count in seen.failures.items():
            failures.add_metric([name, reason], count)
        if any(seen.latency_counts):
            latency.add_metric([name], _buckets(health.LATENCY_BOUNDS, seen.latency_counts), seen.latency_seconds)

    yield _counter("expert_asked", "Events that it was asked about.", asked, by="expert")
    yield _counter("expert_answers", "Events that it answered.", answered, by="expert")
    yield _gauge("expert_asleep", "1 if it keeps failing, is out of range or never answered.", troubled, by="expert")
    yield failures
    yield latency


def _ensemble(status: Status) -> Iterator[Metric]:
    learner, tally = status.learner, status.tally

    yield _gauge("status_timestamp_seconds", "When the learner published these figures.", status.published_at)
    yield _gauge("weights_version", "The version of the learner's state.", learner.version)
    yield _gauge("learned_events", "Events whose label counts now.", learner.learned)
    yield _gauge("loss", "The ensemble's mean squared error.", learner.loss)
    yield _gauge("recent_loss", "The same over recent labels.", learner.recent_loss)
    yield _gauge("baseline_loss", "Loss of equal weights and of the best expert.", learner.baselines, by="baseline")
    yield _gauge("baseline_recent_loss", "The same over recent labels.", learner.recent_baselines, by="baseline")
    yield _gauge("weight_entropy", "Entropy of the weights, in nats.", learner.entropy)
    yield _gauge("effective_experts", "1 over the sum of the squared weights.", learner.effective_experts)
    yield _gauge("segments", "Segments with weights of their own.", learner.segments)
    yield _gauge("frozen", "1 while an operator has frozen learning.", learner.frozen)
    yield _gauge("pinned", "1 while an operator has pinned the weights.", learner.pinned)
    yield _gauge("labels_stalled", "1 while labels come far below their usual rate.", learner.labels_stalled)
    yield _gauge("waiting_labels", "Labels held with no event to join.", tally.waiting_labels)
    yield _counter("ensemble_predictions", "Predictions since the ensemble began.", tally.predictions)
    yield _counter("matched_events", "Events that got a label or a withdrawal.", tally.matched)
    yield _counter("silent_events", "Events whose ttl ended with no label.", tally.silences)
    yield _counter("corrections", "Labels that replaced an earlier one.", tally.corrections)
    yield _counter("withdrawals", "Null labels.", tally.withdrawals)
    yield _counter("late_labels", "Labels that came after their event's ttl.", tally.late_labels)
    yield _counter("orphan_labels", "Labels whose own ttl ended with no event.", tally.orphan_labels)
    yield _counter("late_answers", "Answers that came after the prediction.", tally.late_answers)
    yield _counter("repeats", "Events and labels that changed nothing.", tally.repeats)


def _experts(learner: Diagnostics) -> Iterator[Metric]:
    def each(field: str) -> dict[str, float | None]:
        return {name: getattr(expert, field) for name, expert in learner.experts.items()}

    def whether(field: str) -> dict[str, float | None]:
        return {name: bool(value) for name, value in each(field).items()}

    yield _gauge("expert_loss", "Mean squared error on the events that it answered.", each("loss"), by="expert")
    yield _gauge("expert_recent_loss", "The same over recent labels.", each("recent_loss"), by="expert")
    yield _gauge("expert_performance", "P: smoothed negative loss.", each("performance"), by="expert")
    yield _gauge("expert_coherence", "C: smoothed agreement with the others.", each("coherence"), by="expert")
    yield _gauge("expert_shadow", "1 if it is scored but given no weight.", whether("shadow"), by="expert")
    yield _gauge("expert_benched", "1 while the guard or an operator benches it.", whether("benched"), by="expert")
    yield _gauge("expert_suspect", "1 while the guard finds its answers odd.", whether("alert"), by="expert")
    yield _counter("expert_benchings", "Times that it was benched.", each("benchings"), by="expert")


def _gauge(name: str, meaning: str, values: Values, by: str | None = None) -> Metric:
    return _fill(GaugeMetricFamily(PREFIX + name, meaning, labels=[by] if by else []), values)


def _counter(name: str, meaning: str, values: Values, by: str | None = None) -> Metric:
    return _fill(CounterMetricFamily(PREFIX + name, meaning, labels=[by] if by else []), values)


def _histogram(name: str, meaning: str, seen: Histogram) -> Metric:
    buckets = _buckets(seen.bounds.tolist(), seen.counts.tolist())
    return HistogramMetricFamily(PREFIX + name, meaning, buckets=buckets, sum_value=seen.total)


def _fill(family: GaugeMetricFamily | CounterMetricFamily, values: Values) -> Metric:
    """A figure that is not known yet has no sample, which a chart shows as a gap rather than as zero."""
    samples = [([key], value) for key, value in values.items()] if isinstance(values, Mapping) else [([], values)]
    for labels, value in samples:
        if value is not None:
            family.add_metric(labels, float(value))
    return family


def _buckets(bounds: Sequence[float], counts: Sequence[int]) -> list[tuple[str, float]]:
    return list(zip([*map(floatToGoString, bounds), "+Inf"], accumulate(counts), strict=True))

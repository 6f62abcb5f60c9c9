"""Plain figures as Prometheus metric families."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from reweigh.streams.monitor.vitals import DurationHistogram

PREFIX = "reweigh_"
Values = float | Mapping[str, float | None] | None


def gauge(name: str, meaning: str, values: Values, by: str | None = None) -> Metric:
    return _fill(GaugeMetricFamily(PREFIX + name, meaning, labels=[by] if by else []), values)


def counter(name: str, meaning: str, values: Values, by: str | None = None) -> Metric:
    return _fill(CounterMetricFamily(PREFIX + name, meaning, labels=[by] if by else []), values)


def histogram(name: str, meaning: str, seen: DurationHistogram) -> Metric:
    counts = buckets(seen.bounds.tolist(), seen.counts.tolist())
    return HistogramMetricFamily(PREFIX + name, meaning, buckets=counts, sum_value=seen.total)


def _fill(family: GaugeMetricFamily | CounterMetricFamily, values: Values) -> Metric:
    """A figure that is not known yet has no sample, which a chart shows as a gap rather than as zero."""
    samples = [([key], value) for key, value in values.items()] if isinstance(values, Mapping) else [([], values)]
    for labels, value in samples:
        if value is not None:
            family.add_metric(labels, float(value))
    return family


def buckets(bounds: Sequence[float], counts: Sequence[int]) -> list[tuple[str, float]]:
    return list(zip([*map(floatToGoString, bounds), "+Inf"], accumulate(counts), strict=True))

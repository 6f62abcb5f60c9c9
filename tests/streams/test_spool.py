"""What `reweigh feed` would send, and that a worker with the same config reads it back."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from reweigh.experts.errors import UsageError
from reweigh.experts.segment import segment_hash
from reweigh.streams.config import Config
from reweigh.streams.core.codecs.decoding import Decoder
from reweigh.streams.files.options import FileOptions
from reweigh.streams.kafka.commands.spool import spooled

PLAIN = {"name": "t", "task": "regression", "labels": {"ttl": "1d"}, "experts": {"a": {"field": "a"}}}


@pytest.fixture
def feed(tmp_path):
    def records(text, options=None, **config):
        (tmp_path / "log").write_text(text)
        with spooled(tmp_path / "log", FileOptions(**options or {}), Config.model_validate(PLAIN | config)) as spool:
            return [record for step in spool for record in step if record]

    return records


def values(records):
    return [json.loads(record.value) for record in records]


def read_back(records, **config):
    """Return the events' ids, segments and answers, and each label's topic, id and value."""
    decoder = Decoder(Config.model_validate(PLAIN | config))
    events, labels = [], []
    for record in records:
        batch = [SimpleNamespace(**record._asdict())]
        sifted = decoder.events(batch) if record.topic == "t-events" else decoder.labels(record.topic, batch)
        assert not sifted.bad
        found = sifted.columns
        if record.topic == "t-events":
            events.append((found.key[0], found.segment[0], found.fields[0].get("a")))
        else:
            labels.append((record.topic, found.key[0], None if np.isnan(found.value[0, 0]) else found.value[0, 0]))
    return events, labels


def binary(**labels):
    return {"task": "binary", "labels": {"ttl": "1d", "silence": "negative"} | labels}


def test_rows_become_events_that_do_not_give_the_label_away(feed):
    text = "ID,time,label,Label Time,label_weight,A,zip,n,ok\n8,,withdrawn,9,,,,,\n007,1,2.5,5,3,0.5,01234,4,true\n"
    assert values(feed(text)) == [
        {"id": "007", "time": 1.0, "a": 0.5, "zip": "01234", "n": 4, "ok": True},
        {"id": "007", "label": 2.5, "time": 5.0, "weight": 3.0},
        {"id": "8", "label": None, "time": 9.0},
    ]


def test_an_events_time_is_rewritten_only_if_the_service_could_not_read_it(feed):
    events = values(feed("id,time,a\n1,2026-01-01T00:00:00Z,1\n2,2 Jan 2026,1\n"))
    assert [event["time"] for event in events] == ["2026-01-01T00:00:00Z", 1767312000]


def test_nested_json_is_kept_but_for_its_label_and_its_codes_for_blanks(feed):
    text = '{"id": 7, "a": 1, "truth": {"y": 2}, "scores": {"a": [1, {"b": NaN}], "c": "5", "d": -9999}}'
    assert values(feed(text, {"label": "truth.y", "missing": ("-9999",)})) == [
        {"id": 7, "a": 1, "truth": {}, "scores": {"a": [1, {"b": None}], "c": "5"}},
        {"id": 7, "label": 2},
    ]


def test_a_trailing_comma_costs_no_digit(feed):
    assert values(feed('{"id": 12345678901234567890, "a": 0.1,}')) == [{"id": "12345678901234567890", "a": 0.1}]


def test_class_columns_become_one_field(feed):
    records = feed("id,label,a:H,a:A\n1,A,0.25,0.75\n", task="multiclass", classes=["H", "A"])
    assert values(records) == [{"id": 1, "a": {"H": 0.25, "A": 0.75}}, {"id": 1, "label": "A"}]


def test_a_label_follows_its_event_by_the_given_rows(feed):
    records = feed("id,a,label\n1,1,1\n2,1,1\n3,1,1\n", {"delay_rows": 2})
    assert [record.topic[2] + record.key.decode() for record in records] == ["e1", "e2", "l1", "e3", "l2", "l3"]


@pytest.mark.parametrize("field", ["tx", "payload.id", "@key", "@key.id", "@header.tx"])
def test_a_worker_finds_ids_segments_and_codes_where_the_config_says(feed, field):
    config = binary(id=field, label="why.code", positive=["10.4", 4837], negative="13.1")
    config["events"] = {"id": field, "segment": "@header.country"}
    records = feed("ref,country,a,why.code\n7.0,FR ,0.5,4837\nx,,0.25,13.1\n", {"id": "ref"}, **config)
    assert read_back(records, **config) == (
        [(b"7", segment_hash("FR"), 0.5), (b"x", 0, 0.25)],
        [("t-labels", b"7", 1), ("t-labels", b"x", 0)],
    )
    assert values(records)[1]["why.code"] == "4837"


def test_each_label_goes_to_a_topic_that_can_say_it(feed):
    text = "id,a,label\n1,0.5,1\n2,0.5,0\n"
    chargebacks = {"chargebacks": {"constant": 1, "id": "payment"}}
    config = binary(topics=chargebacks | {"reviews": {"label": "verdict", "negative": "ok"}})
    assert read_back(feed(text, **config), **config)[1] == [("chargebacks", b"1", 1), ("reviews", b"2", 0)]
    config = binary(topics=chargebacks)
    assert read_back(feed(text, **config), **config)[1] == [("chargebacks", b"1", 1)]
    with pytest.raises(UsageError, match="the label 0 of id '2'"):
        feed(text, **binary(topics=chargebacks, silence="unknown"))


def test_dumps_of_debezium_topics_are_read_as_the_topics_are(feed, tmp_path):
    def change(op, **row):
        return json.dumps({"schema": {}, "payload": {"op": op, "before" if op == "d" else "after": row}}) + "\n"

    config = binary(id="tx", constant=1) | {"events": {"id": "payload.after.id"}}
    text = change("c", id=1, a=0.5) + change("u", id=1, a=0.75) + change("r", id=3, a=0.25)
    (tmp_path / "disputes").write_text(change("c", tx=1))
    records = feed(text, {"labels": tmp_path / "disputes"}, **config)
    assert read_back(records, **config) == ([(b"1", 0, 0.5), (b"3", 0, 0.25)], [("t-labels", b"1", 1)])


def test_a_code_that_a_worker_would_reject_is_refused(feed):
    with pytest.raises(UsageError, match="row 2, column 'label': 'FRAUD' is neither"):
        feed("id,a,label\n1,0.5,fraud\n2,0.5,FRAUD\n", **binary(positive="fraud"))


def test_a_file_of_labels_alone_sends_no_events(feed):
    config = binary() | {"experts": {"a": {"field": "a"}, "b": {"topic": "t-b"}}}
    assert read_back(feed("id,label\npay-1,1\n", **config), **config) == ([], [("t-labels", b"pay-1", 1)])

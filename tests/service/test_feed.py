import json
import signal
import subprocess

import pytest

from tests.service.harness import Tail, refusal, reweigh


def values(records):
    return sorted((json.loads(record.value()) for record in records), key=lambda value: str(value))


def test_rows_go_as_events_and_their_labels_go_later(new_ensemble):
    ensemble = new_ensemble(events={"topic": "fed-payments", "id": "tx", "time": "at"})
    file = ensemble.folder / "log.csv"
    file.write_text(
        "tx,at,a,b,label,label_time\n"
        "tx-1,1767225600,0.9,0.2,1,1769817600\n"
        "tx-2,1767225601,0.1,,,\n"
        "tx-3,1767225602,0.3,0.4,0,1769817602\n"
    )
    assert "3 events" in ensemble.ask("feed", file, "--delay", "700ms", "--rate", "5")

    tail = Tail(ensemble.kafka, ensemble.config["events"]["topic"])
    events, labels = tail.drain(), ensemble.read("labels")
    tail.close()
    assert values(events) == [
        {"tx": "tx-1", "at": 1767225600, "a": 0.9, "b": 0.2},
        {"tx": "tx-2", "at": 1767225601, "a": 0.1, "b": None},
        {"tx": "tx-3", "at": 1767225602, "a": 0.3, "b": 0.4},
    ]
    assert values(labels) == [
        {"id": "tx-1", "label": 1, "time": 1769817600},
        {"id": "tx-3", "label": 0, "time": 1769817602},
    ]
    sent_at = {event.key(): event.timestamp()[1] for event in events}
    assert all(label.timestamp()[1] - sent_at[label.key()] >= 699 for label in labels)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("id,a,label\n1,0.5,1\n2,0.5,maybe\n", "row 2"),
        ("id,a,note\n1,0.5,x\n2,0.5," + "x" * 1_100_000 + "\n", "id '2'"),
        ("id,amount,label\n1,50,1\n", "no answer for any expert"),
    ],
    ids=["bad label", "oversized row", "another ensemble's file"],
)
def test_a_bad_file_is_refused_before_anything_is_sent(new_ensemble, text, named):
    ensemble = new_ensemble()
    (file := ensemble.folder / "log.csv").write_text(text)
    assert named in refusal(ensemble.run("feed", file))
    assert ensemble.topic("events") not in ensemble.kafka.topics()


def test_a_record_that_kafka_refuses_fails_the_feed(new_ensemble):
    ensemble = new_ensemble()
    ensemble.kafka.create(ensemble.topic("events"), 1, max_message_bytes=1000)
    (file := ensemble.folder / "log.csv").write_text("id,a,note\n1,0.5," + "x" * 2000 + "\n")
    assert "MessageSizeTooLarge" in refusal(ensemble.run("feed", file))


def test_the_rate_holds_rows_back_and_a_signal_stops_the_feed(new_ensemble):
    ensemble = new_ensemble()
    (file := ensemble.folder / "log.csv").write_text("id,a,label\n1,0.5,1\n2,0.5,0\n")
    command = [*ensemble.command, "feed", ensemble.path, file, "--rate", "0.001"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as feed:
        try:
            ensemble.read("labels", at_least=1)
        finally:
            feed.send_signal(signal.SIGTERM)
        output, errors = feed.communicate()
    assert (feed.returncode, errors.splitlines()[1:]) == (130, ["Columns: id is 'id'; label is 'label'."])
    assert output.startswith("Stopped after")
    assert len(ensemble.read("events")) == 1


def test_what_init_drafts_learns_live_what_it_learned_in_replay(new_ensemble):
    ensemble = new_ensemble()
    rows = [
        {"payload": {"id": float(n), "at": n, "a": f"0.{n % 9 + 1}", "b": 0.5}, "verdict": ["Legit", "Fraud"][n % 2]}
        for n in range(30)
    ]
    (file := ensemble.folder / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = "--time", "payload.at", "--label", "verdict", "--positive", "Fraud"
    drafted = reweigh("init", file, *options, "--name", ensemble.config["name"], "--out", ensemble.path, "--force")
    assert drafted.returncode == 0, drafted.stderr
    ensemble.path.write_text(ensemble.path.read_text().replace("127.0.0.1:9092", ensemble.config["kafka"]["brokers"]))
    replayed = json.loads(reweigh("replay", file, "--config", ensemble.path, "--delay", "1s", "--json").stdout)
    ensemble.start()
    ensemble.ask("feed", file)
    ensemble.status(learned=replayed["learned"])
    assert replayed["learned"] == 30
    assert json.loads(ensemble.read("labels")[0].value())["verdict"] in ("Legit", "Fraud")
    assert {str(id_): found["experts"]["payload.a"] for id_, found in ensemble.predictions().items()} == {
        str(n): (n % 9 + 1) / 10 for n in range(30)
    }
    assert ensemble.read("rejects") == []

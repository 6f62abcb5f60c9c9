import random


def test_a_gate_and_a_written_loss_learn_in_the_service(new_ensemble):
    table = {"loss": "losses.py:miss", "gate": {"fields": ["card.night"], "share": 0.9}}
    ensemble = new_ensemble(learner={"rule": "earcp", "earcp": table})
    (ensemble.folder / "losses.py").write_text("def miss(answer, label):\n    return abs(answer - label)\n")
    ensemble.start()
    coin, events, labels = random.Random(0), [], []
    for number in range(1000):
        night, label = coin.getrandbits(1), coin.getrandbits(1)
        events.append({"id": number, "card": {"night": night}, "a": label ^ night, "b": 1 - (label ^ night)})
        labels.append({"id": number, "label": label})
    ensemble.send("events", events)
    ensemble.send("labels", labels)
    ensemble.status(learned=1000)

    def trust_in_a(night):
        return ensemble.predict(a=1, b=0, card={"night": night})["prediction"]

    ensemble.until(lambda: trust_in_a(0) > 0.75 and trust_in_a(1) < 0.25, "a to be trusted by day and b by night")

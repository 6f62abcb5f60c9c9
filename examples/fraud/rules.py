def score(events: list[dict]) -> list[float]:
    return [0.4 if event["tries"] > 2 and event["distance_km"] > 50 else 0.03 for event in events]

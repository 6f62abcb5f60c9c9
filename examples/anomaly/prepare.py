"""Simulates a pump's sensors, fits two detectors on healthy readings, and writes later readings to sensors.csv."""

from pathlib import Path

import numpy as np
import pandas as pd
import skops.io
from sklearn.covariance import EllipticEnvelope
from sklearn.ensemble import IsolationForest

HERE = Path(__file__).parent
START, COUNT = 1767225600, 10_000


def healthy(count: int, random: np.random.Generator) -> pd.DataFrame:
    load = np.sin(np.arange(count) * 2 * np.pi / 1440)
    noise = random.normal(size=(3, count))
    return pd.DataFrame(
        {"flow": 50 + 10 * load + noise[0], "power": 20 + 4 * load + noise[1] / 2, "heat": 60 + 8 * load + noise[2] / 4}
    )


random = np.random.default_rng(1)
past = healthy(3000, random)
skops.io.dump(IsolationForest(n_estimators=30, random_state=1).fit(past), HERE / "forest.skops")
skops.io.dump(EllipticEnvelope(random_state=1).fit(past[["flow", "power"]]), HERE / "envelope.skops")

readings = healthy(COUNT, random)
fault = random.choice(["none", "leak", "heat", "surge"], COUNT, p=[0.97, 0.01, 0.01, 0.01])
readings.loc[fault == "leak", "flow"] -= 7  # too little flow for the power drawn
readings.loc[fault == "heat", "heat"] += 3  # within the day's range, but sudden
readings.loc[fault == "surge"] *= 1.25  # everything high at once
readings = readings.round(2).assign(time=START + 60 * np.arange(COUNT), label=(fault != "none").astype(int))
readings.to_csv(HERE / "sensors.csv", index_label="id")
print(f"Wrote {COUNT:,} simulated readings, {readings.label.sum():,} of them faults.")

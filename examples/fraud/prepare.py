"""Simulates card payments, fits two models on the earlier ones, and writes the later ones to payments.csv."""

from pathlib import Path

import lightgbm
import numpy as np
import onnxmltools
import pandas as pd
import skops.io
from onnxmltools.convert.common.data_types import FloatTensorType
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

HERE = Path(__file__).parent
START, DAY = 1767225600, 86400
NUMBERS = ["amount", "distance_km", "tries", "hour"]


def simulate(count: int, days: int, random: np.random.Generator) -> pd.DataFrame:
    time = START + np.sort(random.integers(days * DAY, size=count))
    payments = pd.DataFrame(
        {
            "id": [f"tx-{number}" for number in range(count)],
            "time": time,
            "country": random.choice(["DE", "FR", "US"], count),
            "amount": random.lognormal(3.5, 1, count).round(2),
            "distance_km": random.exponential(30, count).round(1),
            "tries": 1 + random.poisson(0.4, count),
            "hour": time % DAY // 3600,
        }
    )
    stolen_device = random.random(count) < 0.03  # which only the vendor can see
    night_spree = (payments.hour < 5) & (payments.amount > 80)
    odds = -7 + payments.distance_km / 40 + payments.tries + (payments.country == "US") + 4 * night_spree
    fraud = random.random(count) < 1 / (1 + np.exp(-odds - 4 * stolen_device))
    vendor = np.where(stolen_device, random.integers(40, 90, count), random.integers(0, 5, count))
    return payments.assign(vendor_score=vendor, label=fraud.astype(int))


random = np.random.default_rng(1)
past, payments = simulate(10_000, 60, random), simulate(20_000, 120, random)

columns = make_column_transformer((StandardScaler(), NUMBERS), (OneHotEncoder(handle_unknown="ignore"), ["country"]))
logistic = make_pipeline(columns, LogisticRegression()).fit(past[[*NUMBERS, "country"]], past.label)
skops.io.dump(logistic, HERE / "logistic.skops")

settings = {"objective": "binary", "num_leaves": 6, "num_threads": 1, "verbose": -1}
trees = lightgbm.train(settings, lightgbm.Dataset(past[NUMBERS].to_numpy(), past.label), 60)
converted = onnxmltools.convert_lightgbm(trees, initial_types=[("x", FloatTensorType([None, len(NUMBERS)]))])
(HERE / "trees.onnx").write_bytes(converted.SerializeToString())

payments.loc[10_000:, "vendor_score"] = random.integers(0, 101, 10_000)
reported = payments.label == 1
delay = np.minimum(random.lognormal(np.log(4), 0.7, len(payments)), 19) * DAY
payments = payments.assign(label=payments.label.where(reported), label_time=(payments.time + delay).where(reported))
payments.to_csv(HERE / "payments.csv", index=False)
print(f"Wrote {len(payments):,} simulated payments, {reported.sum():,} of them fraud.")

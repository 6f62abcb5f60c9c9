"""Simulates hourly demand in three shops, fits two models on eight weeks, and writes the rest to demand.csv."""

from pathlib import Path

import numpy as np
import pandas as pd
import skl2onnx
import skops.io
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.linear_model import Ridge

HERE = Path(__file__).parent
START, WEEK = 1767225600, 168
HOURS = np.arange(28 * WEEK)


def simulate(shop: str, size: float, growth: float, random: np.random.Generator) -> pd.DataFrame:
    hour, weekday = HOURS % 24, HOURS // 24 % 7
    warmth = np.repeat(random.normal(15, 5, len(HOURS) // 24), 24).round(1)
    usual = size * (1.2 + np.sin((hour - 8) * np.pi / 12)) * np.where(weekday < 5, 1, 1.3) * (0.7 + warmth / 50)
    demand = pd.Series(random.poisson(usual * np.where(HOURS < 14 * WEEK, 1, growth)))
    known = {"shop": shop, "size": size, "hour": hour, "weekday": weekday, "warmth": warmth}
    past = {"yesterday": demand.shift(24), "last_week": demand.shift(WEEK)}
    ids = [f"{shop}-{number}" for number in HOURS]
    return pd.DataFrame({"id": ids, "time": START + 3600 * HOURS, **known, **past, "label": demand})


random = np.random.default_rng(1)
shops = [simulate(*shop, random) for shop in [("harbour", 40, 1), ("station", 80, 1), ("market", 60, 1.6)]]
demand = pd.concat(shops).dropna().sort_values("time", kind="stable")
early = demand.time < START + 9 * WEEK * 3600
past, demand = demand[early], demand[~early]

skops.io.dump(Ridge().fit(past[["yesterday", "last_week", "warmth"]], past.label), HERE / "linear.skops")

calendar = past[["size", "hour", "weekday", "warmth"]].to_numpy(np.float32)
trees = GradientBoostingRegressor(max_depth=4, random_state=1).fit(calendar, past.label)
(HERE / "trees.onnx").write_bytes(skl2onnx.to_onnx(trees, calendar[:1]).SerializeToString())

demand.to_csv(HERE / "demand.csv", index=False)
print(f"Wrote {len(demand):,} simulated hours of demand.")

"""Four small models, each fitted to simulated history when this module is imported. Each is a `python` expert.

Only `network` reads the device score. That makes it the best of them, and the one that breaks with the score.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit

from reweigh.experts.learning.steps import Floats
from reweigh.streams.demo.transactions import simulate

CARD_FIELDS = ("amount", "km_from_home", "purchases_last_hour", "card_age_days", "online")
HISTORY, FRAUD = simulate(np.random.default_rng(0), 12_000)

LogOdds = Callable[[Floats], Floats]


def fit_logistic(x: Floats, y: Floats) -> LogOdds:
    def loss(w: Floats) -> tuple[float, Floats]:
        value, slope = _log_loss(x @ w[1:] + w[0], y)
        return value, np.append(slope.sum(), slope @ x)

    w = minimize(loss, np.zeros(x.shape[1] + 1), jac=True, method="L-BFGS-B").x
    return lambda rows: rows @ w[1:] + w[0]


def fit_bayes(x: Floats, y: Floats) -> LogOdds:
    """Gaussian naive Bayes."""
    honest, fraud = ((group.mean(0), group.std(0)) for group in (x[y == 0], x[y == 1]))

    def log_density(rows: Floats, mean: Floats, spread: Floats) -> Floats:
        return -(((rows - mean) / spread) ** 2 / 2 + np.log(spread)).sum(1)

    return lambda rows: logit(y.mean()) + log_density(rows, *fraud) - log_density(rows, *honest)


def fit_stumps(x: Floats, y: Floats, rounds: int = 40) -> LogOdds:
    """Gradient boosting, with trees of one split."""
    cuts = np.quantile(x, np.linspace(0.03, 0.97, 16), axis=0)

    def sides(rows: Floats) -> Floats:
        above = (rows[:, None, :] > cuts).reshape(len(rows), cuts.size)
        return np.hstack([above, ~above]).astype(float)

    side = sides(x)
    leaves, prior = np.zeros(side.shape[1]), logit(y.mean())
    for _ in range(rounds):
        p = expit(prior + side @ leaves)
        pull, curvature = (y - p) @ side, (p * (1 - p)) @ side + 1
        best = (pull**2 / curvature).reshape(2, -1).sum(0).argmax()
        pair = [best, best + cuts.size]
        leaves[pair] += 0.5 * pull[pair] / curvature[pair]
    return lambda rows: prior + sides(rows) @ leaves


def fit_network(x: Floats, y: Floats, units: int = 8, decay: float = 5e-4) -> LogOdds:
    """One hidden layer of tanh units."""

    def forward(w: Floats, rows: Floats) -> tuple[Floats, Floats]:
        inner = w[units + 1 :].reshape(-1, units)
        hidden = np.tanh(rows @ inner[1:] + inner[0])
        return hidden @ w[1 : units + 1] + w[0], hidden

    def loss(w: Floats) -> tuple[float, Floats]:
        log_odds, hidden = forward(w, x)
        value, slope = _log_loss(log_odds, y)
        back = np.outer(slope, w[1 : units + 1]) * (1 - hidden**2)
        gradient = np.concatenate([[slope.sum()], slope @ hidden, back.sum(0), (x.T @ back).ravel()])
        return value + decay * float(w @ w) / 2, gradient + decay * w

    start = np.random.default_rng(0).normal(0, 0.3, 1 + units * (x.shape[1] + 2))
    w = minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxiter": 80}).x
    return lambda rows: forward(w, rows)[0]


def _log_loss(log_odds: Floats, y: Floats) -> tuple[float, Floats]:
    """The mean log loss, and its slope in each row's log odds."""
    return float(np.mean(np.logaddexp(0, log_odds) - y * log_odds)), (expit(log_odds) - y) / len(y)


def _expert(
    fit: Callable[[Floats, Floats], LogOdds], fields: tuple[str, ...]
) -> Callable[[list[dict[str, Any]]], list[float]]:
    history = np.log1p(np.column_stack([HISTORY[field] for field in fields]))
    mean, spread = history.mean(0), history.std(0)
    log_odds = fit((history - mean) / spread, FRAUD.astype(float))

    def score(events: list[dict[str, Any]]) -> list[float]:
        rows = np.log1p([[event[field] for field in fields] for event in events])
        return expit(log_odds((rows - mean) / spread)).tolist()

    return score


network = _expert(fit_network, (*CARD_FIELDS, "device_risk"))
stumps = _expert(fit_stumps, CARD_FIELDS)
logistic = _expert(fit_logistic, CARD_FIELDS)
bayes = _expert(fit_bayes, CARD_FIELDS)

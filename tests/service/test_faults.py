"""The short form of the fault suite. `benchmarks/faults.py` is the long one."""

from tests.service.faults import WORKER_FAULTS, inflict
from tests.service.trial import Trial


def test_faults_under_load_lose_and_repeat_nothing(new_ensemble):
    with Trial(new_ensemble(), seed=1, ttl=10) as trial:
        for fault in trial.random.sample(WORKER_FAULTS, len(WORKER_FAULTS)):
            inflict(trial, fault)
        tally = trial.judge()["tally"]
    assert all(tally[kind] for kind in ("silences", "corrections", "withdrawals", "repeats", "rejects"))

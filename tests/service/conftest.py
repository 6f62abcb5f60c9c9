from contextlib import ExitStack

import pytest

from reweigh.streams.broker import Broker
from tests.service.harness import Ensemble, Kafka


@pytest.fixture(scope="session")
def broker(tmp_path_factory):
    """One node for the whole run. A test that stops or reconfigures a broker starts its own."""
    node = Broker(tmp_path_factory.mktemp("kafka"), properties={"auto.create.topics.enable": "false"})
    node.start()
    yield node
    node.kill()


@pytest.fixture(scope="session")
def kafka(broker):
    return Kafka(broker.address)


@pytest.fixture
def new_ensemble(kafka, tmp_path):
    """Makes ensembles from changes to the default config, and ends their workers after the test."""
    with ExitStack() as stack:
        made = []

        def make(**config):
            made.append(stack.enter_context(Ensemble(kafka, tmp_path / f"ensemble-{len(made)}", **config)))
            return made[-1]

        yield make

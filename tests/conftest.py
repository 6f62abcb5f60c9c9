import os
import subprocess
import sys
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: runs only with --slow, as the long form of the fault suite does")


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session):
    """Compile the learner once. Otherwise every worker would, at the same time, and outlast the waits for it."""
    config = session.config
    if config.getoption("numprocesses") and not hasattr(config, "workerinput"):
        subprocess.run([sys.executable, "-m", "reweigh.streams.precompile"], check=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("slow"):
        pytest.skip("slow: run with --slow")


@pytest.fixture(scope="session")
def data():
    """The folder of public evaluation streams, which the project does not ship."""
    folder = os.environ.get("REWEIGH_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("needs the public evaluation streams: set REWEIGH_DATA to their folder")
    return Path(folder)


def pytest_collection_modifyitems(items):
    """Tests on Kafka take longest, so they start first."""
    items.sort(key=lambda item: not item.nodeid.startswith("tests/service"))

import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def data():
    """The folder of public evaluation streams, which the project does not ship."""
    folder = os.environ.get("REWEIGH_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("needs the public evaluation streams: set REWEIGH_DATA to their folder")
    return Path(folder)

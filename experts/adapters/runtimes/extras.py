"""The heavy libraries that only some experts need."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from reweigh.experts.errors import UsageError
from reweigh.experts.usercode import describe


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f"needs {error.name or module}, which is not installed. In reweigh's folder, run "
            f'`uv sync --extra {extra}` or `pip install ".[{extra}]"`'
        ) from None


@contextmanager
def loading(source: object) -> Iterator[None]:
    """Turn whatever a library raises on a model that it cannot load into a `UsageError`."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"cannot load {source}: {describe(error, text=True)}") from error

"""The heavy libraries that only some experts need."""

import importlib
from typing import Any

from reweigh.experts.errors import UsageError


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f"needs {error.name or module}, which is not installed. In reweigh's folder, run "
            f'`uv sync --extra {extra}` or `pip install ".[{extra}]"`'
        ) from None

"""Reading a config file, with errors that name the key and the fix."""

import difflib
import tomllib
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from reweigh.experts.errors import UsageError
from reweigh.streams.config.ensemble import Config

MAX_CONFIG_BYTES = 1_000_000


def load_config(path: Path) -> Config:
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise UsageError(f"{path} is over {MAX_CONFIG_BYTES:,} bytes; is it the config?")
        config = Config.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. `reweigh init` writes a config.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None
    except ValidationError as error:
        # A misspelt key is also a missing one; the misspelling is the more useful to hear of.
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise UsageError(f"{path}: {_explain(first)}") from None
    config._folder = path.resolve().parent
    return config


def _explain(problem: ErrorDetails) -> str:
    place = [str(part) for part in problem["loc"]]
    key = ".".join(place)
    match problem["type"]:
        case "extra_forbidden":
            known = list(_section_at(place[:-1]).model_fields)
            return f"unknown key {key}; did you mean {difflib.get_close_matches(place[-1], known, 1, 0)[0]}?"
        case "missing" if place[-1] in (fields := _section_at(place[:-1]).model_fields):
            return f"{key} is missing; add it. {fields[place[-1]].description or _sketch(fields[place[-1]].annotation)}"
        case "string_pattern_mismatch":
            return f"{key}: use 1 to 200 letters, digits, dots, dashes and underscores"
    message = problem["msg"].removeprefix("Value error, ")
    return f"{key}: {message}" if key else message


def _sketch(annotation: Any) -> str:
    section = _section_in(annotation)
    return f"It is a table with keys such as {', '.join(list(section.model_fields)[:3])}." if section else ""


def _section_at(place: list[str]) -> type[BaseModel]:
    section: type[BaseModel] = Config
    names = iter(place)
    for name in names:
        annotation = section.model_fields[name].annotation if name in section.model_fields else None
        section = _section_in(annotation) or section
        if getattr(annotation, "__origin__", None) is dict:
            next(names, None)
    return section


def _section_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_section_in, get_args(annotation))), None)

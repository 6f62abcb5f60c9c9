"""Filling the pages' templates. Everything is escaped, and a page loads nothing from elsewhere."""

import base64
import hashlib
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import orjson
from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from markupsafe import Markup


class Inlined(NamedTuple):
    """Scripts or styles, and the hash by which the content security policy allows these and no others."""

    text: Markup
    hash: str


def figure(value: float | None) -> str:
    """Write a measurement with four significant digits, or a dash if there is none."""
    if value is None or value != value:
        return "–"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:#.4g}".rstrip(".")


def percent(share: float | None, sign: str = "") -> str:
    """One decimal, or as many as it takes for a small share not to read as zero."""
    if share is None:
        return "–"
    decimals = next((places for places in (1, 2, 3, 4) if round(100 * share, places)), 1)
    return f"{share:{sign}z,.{decimals}%}"


def render(package: str, template: str, **values: object) -> str:
    """Fill a template in this package's folder. It may extend `page.html` and import `parts.html`."""
    return _environment(package).get_template(template).render(values)


@cache
def _inlined(*names: str) -> Inlined:
    text = "\n".join(files("reweigh.streams.pages").joinpath(name).read_text("utf-8") for name in names)
    return Inlined(Markup(text), f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}")


@cache
def _environment(package: str) -> Environment:
    environment = Environment(
        loader=ChoiceLoader([PackageLoader(package, "."), PackageLoader("reweigh.streams.pages", ".")]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": figure, "percent": percent}
    environment.globals["inlined"] = _inlined
    environment.policies["json.dumps_function"] = _json
    return environment


def _json(value: object, **_: object) -> str:
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY).decode()

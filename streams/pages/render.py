"""Filling the pages' templates. Everything is escaped, and a page refers to nothing outside itself."""

from functools import cache

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined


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
def _environment(package: str) -> Environment:
    environment = Environment(
        loader=ChoiceLoader([PackageLoader(package, "."), PackageLoader("reweigh.streams.pages", ".")]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": figure, "percent": percent}
    return environment

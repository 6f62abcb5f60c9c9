import re
import tomllib
from pathlib import Path

from reweigh.experts.adapters.kinds.registry import KINDS, expert_settings


def test_the_page_shows_a_valid_table_for_every_kind():
    page = (Path(__file__).parents[2] / "docs" / "experts.md").read_text(encoding="utf-8")
    tables = tomllib.loads("".join(re.findall(r"```toml\n(.*?)```", page, re.DOTALL)))["experts"]
    assert {type(expert_settings(table)) for table in tables.values()} == set(KINDS.values())

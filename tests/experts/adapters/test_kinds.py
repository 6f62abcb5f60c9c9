import subprocess
import sys

import pytest

from reweigh.experts.adapters.kinds import registry
from reweigh.experts.adapters.settings import ModelSettings
from reweigh.experts.errors import UsageError
from reweigh.streams.config import load_config

HEAD = 'name = "f"\ntask = "regression"\nlabels.ttl = "1d"\n[experts.a]\n'


class ConstantSettings(ModelSettings):
    constant: float
    scale: float
    """What to multiply it by."""

    def load(self, context):
        return lambda events: [self.constant * self.scale] * len(events)


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setitem(registry.KINDS, "constant", ConstantSettings)
    for key, field in ConstantSettings.model_fields.items():
        monkeypatch.setitem(registry.ALL_KEYS, key, field)

    def load(table):
        (tmp_path / "f.toml").write_text(HEAD + table)
        return load_config(tmp_path / "f.toml")

    return load


def test_a_registered_kind_is_configured_and_asked(bench, load):
    config = load("constant = 3\nscale = 2")
    assert config.model_dump()["experts"]["a"]["constant"] == 3
    assert bench.ask(bench.panel(config.target, **config.experts), [{}, {}]) == {"a": [6, 6]}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("constant = 3", "experts.a.scale is missing; add it. What to multiply it by"),
        ("constant = 3\nscael = 2", "unknown key experts.a.scael; did you mean scale?"),
        ("constnat = 3", "unknown key experts.a.constnat; did you mean constant?"),
        ('constant = "x"\nscale = 2', "experts.a.constant: Input should be a valid number"),
        ('field = "a"\nscale = 2', "experts.a: scale is only for constant experts; remove it"),
        ('onnx = "m"\ntimeout = 3', "experts.a.timeout: 3 is not a duration"),
        ("shadow = true", "experts.a: give exactly one of field, python"),
        ('field = "a"\n[experts]\nb = "score"', "experts.b: an expert is a table"),
    ],
)
def test_a_mistake_names_its_key_whatever_the_kind(load, table, message):
    with pytest.raises(UsageError) as refusal:
        load(table)
    assert message in str(refusal.value)


def test_no_kind_makes_a_config_slow_to_load():
    code = "import sys, reweigh.experts.adapters.kinds.registry; print({'numpy', 'aiohttp'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"

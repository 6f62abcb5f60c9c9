import sys

import pytest

from reweigh.experts.errors import UsageError
from reweigh.experts.usercode import load_reference


@pytest.mark.parametrize("name", ["experts.py", "json.py", "reweigh.py", "my model.v2.py", "deep/models.py"])
def test_a_file_may_have_any_name_and_runs_once(bench, name):
    bench.write("import dataclasses, json\n@dataclasses.dataclass\nclass A:\n  x: 'int'\na = A(json.loads('1'))", name)
    first = load_reference(f"{name}:a", bench.folder)
    assert first.x == 1
    assert load_reference(f"./{name}:a", bench.folder) is first
    assert hasattr(sys.modules["json"], "loads")


def test_a_file_and_its_siblings_see_the_same_modules(bench):
    bench.write("token = object()", "shared.py")
    bench.write("from shared import token")
    assert bench.peek("token") is load_reference("shared.py:token", bench.folder)


def test_siblings_of_one_name_in_two_folders_stay_apart(bench):
    for team in "ab":
        bench.write(f"name = {team!r}", f"{team}/helpers.py")
        bench.write("from helpers import name", f"{team}/models.py")
    assert [load_reference(f"{team}/models.py:name", bench.folder) for team in "ab"] == ["a", "b"]


def test_installed_modules_can_be_named(tmp_path):
    assert load_reference("reweigh.experts.errors:UsageError", tmp_path) is UsageError


@pytest.mark.parametrize(
    ("code", "reference", "message"),
    [
        ("", "models.py", "write a file and a name"),
        ("", "model.py:score", "there is no file"),
        ("", "no_such_module:score", "No module named"),
        ("def score(): ...", "models.py:scor", "has no scor; it has score"),
        ("\n1 / 0", "models.py:score", r"ZeroDivisionError.*\(models.py, line 2\)"),
        ("def", "models.py:score", "SyntaxError.*line 1"),
        ("raise SystemExit(3)", "models.py:score", "SystemExit"),
    ],
)
def test_errors_name_the_cause(bench, code, reference, message):
    bench.write(code)
    with pytest.raises(UsageError, match=message):
        load_reference(reference, bench.folder)

"""A first start says that it compiles, and gets a second process to help."""

import gc
import os

import numba
import psutil
import pytest

from reweigh.streams.compiling import COMPILING, when_compiling


def helpers():
    living = (child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE)
    return [child for child in living if "reweigh.streams.precompile" in child.cmdline()]


@pytest.mark.parametrize(("rule", "cores", "helped"), [("auto", 2, True), ("auto", 1, False), ("mlpol", 2, False)])
def test_help_comes_only_when_something_is_compiled_and_ends_with_the_block(monkeypatch, rule, cores, helped):
    monkeypatch.setattr(os, "cpu_count", lambda: cores)
    told, thresholds = [], gc.get_threshold()
    with when_compiling(told.append, rule, "negative"):
        assert (told, helpers()) == ([], [])
        for number in (1, 1.5):
            numba.njit(lambda x: 2 * x)(number)
        started = helpers()
        assert [helper.cmdline()[-2:] for helper in started] == [["blend", "negative"]] * helped
    assert told == [COMPILING]
    assert not any(helper.is_running() for helper in started)
    assert gc.get_threshold() == thresholds

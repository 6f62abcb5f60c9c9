"""Faust and aiokafka sit behind a narrow seam. These tests show what an upgrade of either would break."""

import ast
import inspect
import re
from pathlib import Path

import pytest
from aiokafka import AIOKafkaConsumer
from aiokafka.consumer.group_coordinator import GroupCoordinator
from faust.transport.conductor import Conductor

from reweigh.streams.kafka.client import driver

ROOT = Path(__file__).parents[2]
SOURCES = {
    path.relative_to(ROOT).as_posix(): ast.parse(path.read_text())
    for package in ("experts", "streams")
    for path in (ROOT / package).rglob("*.py")
}
SEAM = {"streams/kafka/client/driver.py", "streams/kafka/client/group.py"}
PRIVATE_NAMES = {
    "_assignment": driver.PartitionAssignor,
    "_consumer": driver.stock.AIOKafkaConsumerThread,
    "_coordinator": AIOKafkaConsumer,
    "_new_producer": driver.stock.Producer,
    "_send_req": GroupCoordinator,
    "_thread": driver.stock.Consumer,
    "_tp_to_callback": Conductor,
    "_update_channels": driver.TableManager,
}
COORDINATOR_NAMES = ("check_errors", "close", "ensure_coordinator_known", "generation", "member_id", "request_rejoin")
ADDED_NAMES = {"App": {"batches", "deliver", "is_throttled", "settled"}, "Producer": {"throttle"}}
SUBCLASSES = [
    kind
    for kind in vars(driver).values()
    if inspect.isclass(kind) and kind.__module__ == driver.__name__ and kind.__base__.__module__.startswith("faust")
]


def has(kind, name):
    """As an attribute of the class, or one that its methods set."""
    sources = (inspect.getsource(base) for base in kind.__mro__ if base.__module__.startswith(("faust", "aiokafka")))
    return hasattr(kind, name) or any(re.search(rf"self\.{name}\b[^=\n]* = ", source) for source in sources)


def private_attributes(tree):
    return [node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr)]


def on_self(node):
    return isinstance(node.value, ast.Name) and node.value.id == "self"


def borrowed_names(tree):
    """The private names that a file uses but does not make: those of other objects, and those that it inherits."""
    made = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
    made |= {node.attr for node in private_attributes(tree) if isinstance(node.ctx, ast.Store)}
    return {node.attr for node in private_attributes(tree) if not on_self(node) or node.attr not in made}


def imports_upstream(tree):
    modules = [node.module or "" for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    modules += [name.name for node in ast.walk(tree) if isinstance(node, ast.Import) for name in node.names]
    return any(module.partition(".")[0] in ("faust", "aiokafka", "mode") for module in modules)


def test_only_streams_kafka_imports_them():
    assert {path.split("/")[1] for path, tree in SOURCES.items() if imports_upstream(tree)} == {"kafka"}


def test_only_the_seam_reaches_into_private_names_and_each_is_listed():
    reaching = {
        path
        for path, tree in SOURCES.items()
        if path.startswith("streams/kafka/")
        and any(not on_self(node) and node.attr not in ("_replace", "_asdict") for node in private_attributes(tree))
    }
    assert reaching == SEAM
    assert set().union(*(borrowed_names(SOURCES[path]) for path in SEAM)) <= PRIVATE_NAMES.keys()


@pytest.mark.parametrize(
    ("name", "kind"), [*PRIVATE_NAMES.items(), *((name, GroupCoordinator) for name in COORDINATOR_NAMES)]
)
def test_each_private_name_exists_upstream(name, kind):
    assert has(kind, name)
    assert not has(kind, f"{name}_renamed")


@pytest.mark.parametrize("kind", SUBCLASSES, ids=lambda kind: kind.__name__)
def test_each_override_has_something_to_override(kind):
    (body,) = (node.body for node in ast.parse(inspect.getsource(kind)).body)
    names = {node.name for node in body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
    names |= {node.targets[0].id for node in body if isinstance(node, ast.Assign)}
    names |= {node.target.id for node in body if isinstance(node, ast.AnnAssign)}
    assert {name for name in names if not has(kind.__base__, name)} == ADDED_NAMES.get(kind.__name__, set())

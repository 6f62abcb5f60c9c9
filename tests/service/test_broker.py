"""`reweigh broker`, the local Kafka."""

import socket
import subprocess
from contextlib import closing, contextmanager

import psutil
import pytest

from reweigh.streams.broker import free_port
from tests.service.harness import PATIENCE, REWEIGH, Kafka, Tail, refusal, reweigh, until


@contextmanager
def running(folder):
    port = free_port()
    command = [*REWEIGH, "broker", "--dir", str(folder), "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any(f"ready on 127.0.0.1:{port}" in line for line in process.stdout)
            yield process, Kafka(f"127.0.0.1:{port}")
        finally:
            process.kill()


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_it_keeps_its_data_on_another_port_and_never_outlives_the_command(tmp_path):
    folder = tmp_path / "Kafka's données, here"
    with running(folder) as (process, kafka):
        kafka.create("kept", 1)
        kafka.send("kept", [b"still here"])
        children = psutil.Process(process.pid).children()
        listening = [c for child in children for c in child.net_connections() if c.status == psutil.CONN_LISTEN]
        assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
        assert "another broker is using" in refusal(reweigh("broker", "--dir", folder, "--port", free_port()))
        process.terminate()
        assert process.wait(PATIENCE) == 0
        assert not any(map(alive, children))

    with running(folder) as (process, kafka):
        with closing(Tail(kafka, "kept")) as tail:
            assert [record.value() for record in tail.drain()] == [b"still here"]
        children = psutil.Process(process.pid).children()
        assert children
        process.kill()
        until(lambda: not any(map(alive, children)), "Java to end with its parent")


def test_a_busy_port_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        message = refusal(reweigh("broker", "--dir", tmp_path, "--port", port))
    assert message == f"reweigh: cannot listen on port {port}: address already in use; choose another with --port\n"


@pytest.mark.parametrize(("version", "cause"), [(None, "Java not found"), ("11.0.2", "version 11.0.2")])
def test_a_missing_or_old_java_is_named(tmp_path, version, cause):
    if version:
        (tmp_path / "java").write_text(f"#!/bin/sh\necho 'openjdk version \"{version}\"' >&2\n")
        (tmp_path / "java").chmod(0o755)
    env = {"PATH": str(tmp_path), "JAVA_HOME": ""}
    (message,) = refusal(reweigh("broker", "--dir", tmp_path / "kafka", "--port", free_port(), env=env)).splitlines()
    assert "needs Java 17 or later; install it" in message
    assert cause in message

"""`reweigh broker`, the local Kafka."""

import hashlib
import socket
import subprocess
import threading
from contextlib import closing, contextmanager
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import psutil
import pytest

from reweigh.experts.errors import UsageError
from reweigh.streams.broker import free_port
from reweigh.streams.java import fetch_jars, find_java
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


@pytest.mark.slow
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


def fake_java(path, says):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\necho '{says}' >&2\n")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize(("version", "cause"), [(None, "Java not found"), ("11.0.2", "version 11.0.2")])
def test_a_missing_or_old_java_is_named(tmp_path, version, cause):
    if version:
        fake_java(tmp_path / "java", f'openjdk version "{version}"')
    env = {"PATH": str(tmp_path), "JAVA_HOME": "", "HOMEBREW_PREFIX": str(tmp_path)}
    (message,) = refusal(reweigh("broker", "--dir", tmp_path / "kafka", "--port", free_port(), env=env)).splitlines()
    assert "needs Java 17 or later; install it" in message
    assert cause in message


def test_homebrews_java_is_found_behind_the_stub_that_macos_has(tmp_path, monkeypatch):
    fake_java(tmp_path / "java", "Unable to locate a Java Runtime.")
    brewed = fake_java(tmp_path / "opt/openjdk/bin/java", 'openjdk version "25" 2025-09-16')
    monkeypatch.delenv("JAVA_HOME", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("HOMEBREW_PREFIX", str(tmp_path))
    assert find_java() == brewed


def test_a_cut_jar_is_fetched_again_a_good_one_is_not_and_a_wrong_download_is_refused(tmp_path):
    original = tmp_path / "repository/org/example/a/1.0/a-1.0.jar"
    original.parent.mkdir(parents=True)
    original.write_bytes(b"the whole jar")
    checksums = {"org.example:a:1.0": hashlib.sha256(b"the whole jar").hexdigest()}
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "repository")) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        fetch = partial(fetch_jars, checksums, tmp_path / "cache", f"http://127.0.0.1:{server.server_port}")
        (jar,) = fetch()
        jar.write_bytes(b"the wh")
        assert fetch()[0].read_bytes() == b"the whole jar"

        original.write_bytes(b"a proxy's login page")
        assert fetch() == [jar]
        jar.unlink()
        with pytest.raises(UsageError, match="wrong checksum"):
            fetch()
        server.shutdown()
    assert not jar.exists()

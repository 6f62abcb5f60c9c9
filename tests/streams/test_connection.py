import asyncio
import ssl

import pytest
from aiokafka.errors import NodeNotReadyError, TopicAuthorizationFailedError

from reweigh.experts.errors import UsageError
from reweigh.streams.config import TlsSettings
from reweigh.streams.kafka.client import connection
from reweigh.streams.kafka.client.connection import TROUBLE, connected, patiently
from reweigh.streams.logins import ssl_context
from tests.streams.in_memory import make_config


class Client:
    def __init__(self, **options):
        pass

    async def start(self):
        pass

    stop = start


def ask(failures):
    @patiently
    async def request():
        async with connected(make_config(), Client):
            if failures:
                raise failures.pop()
            return "answered"

    return asyncio.run(request())


def test_a_request_that_met_a_dead_broker_is_made_again():
    assert ask([NodeNotReadyError(), NodeNotReadyError()]) == "answered"


def test_a_refusal_is_not_waited_out():
    with pytest.raises(UsageError, match="TopicAuthorizationFailed"):
        ask([TopicAuthorizationFailedError("t")])


def test_lasting_failure_is_a_message_to_a_command_and_trouble_to_a_worker(monkeypatch):
    monkeypatch.setattr(connection, "PATIENCE_S", 0)
    with pytest.raises(UsageError, match="failed the request") as failure:
        ask([NodeNotReadyError()])
    assert isinstance(failure.value, TROUBLE)


def test_certificates_are_checked_alike_on_every_python(monkeypatch, tmp_path):
    """From 3.13 the default context is strict, and refuses a certificate with no authority key identifier."""
    strict = ssl.create_default_context()
    strict.verify_flags |= ssl.VERIFY_X509_STRICT
    monkeypatch.setattr(ssl, "create_default_context", lambda **_: strict)
    context = ssl_context("kafka.tls", TlsSettings(), tmp_path)
    assert not context.verify_flags & ssl.VERIFY_X509_STRICT
    assert (context.verify_mode, context.check_hostname) == (ssl.CERT_REQUIRED, True)

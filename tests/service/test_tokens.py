"""Logging in with tokens: OAuth on a broker that checks their signatures and ends sessions, and MSK's IAM unsent."""

import asyncio
import base64
import time
from urllib.parse import parse_qs, urlsplit

import pytest

from reweigh.streams.broker import Broker, free_port
from reweigh.streams.kafka.client.connection import client_options
from reweigh.streams.logins import NoToken, Token, Tokens
from tests.servers import IdentityProvider
from tests.service.harness import Ensemble, Kafka, refusal
from tests.streams.in_memory import make_config

LIFE_S = 8
OAUTH = "org.apache.kafka.common.security.oauthbearer"


@pytest.fixture(scope="module")
def provider():
    with IdentityProvider(LIFE_S) as server:
        yield server


@pytest.fixture(scope="module")
def secured(tmp_path_factory, provider):
    listener = "listener.name.sasl_plaintext.oauthbearer"
    properties = {
        "sasl.enabled.mechanisms": "OAUTHBEARER",
        f"{listener}.sasl.jaas.config": f"{OAUTH}.OAuthBearerLoginModule required;",
        f"{listener}.sasl.server.callback.handler.class": f"{OAUTH}.OAuthBearerValidatorCallbackHandler",
        "sasl.oauthbearer.jwks.endpoint.url": f"{provider.url}/keys",
        "sasl.oauthbearer.expected.issuer": provider.url,
        "sasl.oauthbearer.expected.audience": provider.AUDIENCE,
        "sasl.oauthbearer.clock.skew.seconds": 0,
        "connections.max.reauth.ms": 3_600_000,  # with any limit, a session also ends when its token does
    }
    node = Broker(tmp_path_factory.mktemp("oauth"), properties=properties, listeners={"SASL_PLAINTEXT": free_port()})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JDK_JAVA_OPTIONS", f"-Dorg.apache.kafka.sasl.oauthbearer.allowed.urls={provider.url}/keys")
        node.start()
    yield node
    node.kill()


@pytest.fixture
def ensemble(secured, provider, tmp_path):
    sasl = {"mechanism": "OAUTHBEARER", "token_url": f"{provider.url}/token", "client_id": provider.CLIENT}
    kafka = {
        "brokers": f"127.0.0.1:{secured.listeners['SASL_PLAINTEXT']}",
        "sasl": sasl | {"extensions": {"pool": "1"}},
    }
    with Ensemble(Kafka(secured.address), tmp_path, kafka=kafka) as ensemble:
        ensemble.env = {"REWEIGH_KAFKA_PASSWORD": provider.SECRET}
        yield ensemble


@pytest.mark.slow
def test_a_worker_outlives_its_tokens_and_loses_and_repeats_nothing(ensemble, provider):
    worker = ensemble.start()
    issued, began, sent = len(provider.tokens), time.monotonic(), 0
    while time.monotonic() - began < 2.5 * LIFE_S:
        ensemble.send("events", [{"id": sent, "a": 0.5}])
        ensemble.send("labels", [{"id": sent, "label": 1}])
        sent += 1
        time.sleep(0.1)
    assert 2 <= len(provider.tokens) - issued <= (time.monotonic() - began) / (0.75 * LIFE_S) + 1
    assert len(ensemble.predictions(sent)) == sent
    ensemble.status(learned=sent)
    worker.stop()
    assert worker.log().count("Took ledger partition") == 2, "no transaction may fail at the end of a session"
    assert not [secret for secret in (provider.SECRET, *provider.tokens) if secret in worker.log()]


@pytest.mark.slow
def test_a_command_logs_in_and_a_wrong_secret_or_token_is_named(ensemble, provider):
    assert "cannot" not in (result := ensemble.run("status")).stderr, result.stderr
    assert provider.tokens
    ensemble.configure(kafka={"sasl": ensemble.config["kafka"]["sasl"] | {"audience": "another"}})
    assert "accepts tokens" in refusal(ensemble.run("status"))
    ensemble.env = {"REWEIGH_KAFKA_PASSWORD": f"not-{provider.SECRET}"}
    message = refusal(ensemble.run("status"))
    assert "invalid_client" in message
    assert provider.SECRET not in message


def test_a_token_is_renewed_early_and_used_through_an_outage_until_it_expires():
    now, replies = 0, ["first", "second", None, None, "third"]

    def fetch():
        if (text := replies.pop(0)) is None:
            raise NoToken("down")
        return Token(text, 100)

    tokens = Tokens(fetch, lambda: now)
    for now, expected in [(0, "first"), (74, "first"), (76, "second"), (160, "second"), (160.5, "second")]:  # noqa: B007
        assert tokens.current() == expected
    now = 177
    with pytest.raises(NoToken, match="down"):
        tokens.current()
    now = 179
    assert (tokens.current(), tokens.failure) == ("third", None)


def test_an_iam_login_is_a_request_signed_for_the_region(monkeypatch, tmp_path):
    monkeypatch.delenv("AWS_PROFILE", raising=False)
    for name, value in {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": tmp_path / "none",
        "AWS_SHARED_CREDENTIALS_FILE": tmp_path / "none",
        "AWS_ACCESS_KEY_ID": "FAKEKEYID",
        "AWS_SECRET_ACCESS_KEY": "fake-secret",
        "AWS_SESSION_TOKEN": "fake-session",
    }.items():
        monkeypatch.setenv(name, str(value))
    options = client_options(
        make_config(kafka={"tls": {}, "sasl": {"mechanism": "AWS_MSK_IAM", "region": "eu-west-1"}})
    )
    assert (options["security_protocol"], options["sasl_mechanism"]) == ("SASL_SSL", "OAUTHBEARER")
    token = asyncio.run(options["sasl_oauth_token_provider"].token())
    request = parse_qs(urlsplit(base64.urlsafe_b64decode(token + "==").decode()).query)
    assert request["Action"] == ["kafka-cluster:Connect"]
    assert request["X-Amz-Credential"][0].startswith("FAKEKEYID/")
    assert "/eu-west-1/kafka-cluster/" in request["X-Amz-Credential"][0]

"""TLS, SASL and ACLs, on a broker of their own."""

import json
import re

import pytest
import trustme
from confluent_kafka.admin import (
    AclBinding,
    AclOperation,
    AclPermissionType,
    ResourcePatternType,
    ResourceType,
    ScramCredentialInfo,
    ScramMechanism,
    UserScramCredentialUpsertion,
)
from cryptography.hazmat.primitives import serialization

from reweigh.streams.broker import Broker, free_port
from tests.service.harness import Ensemble, Kafka, refusal

PASSWORD = "s3cret-Never-Logged"
ROLES = ("events", "labels", "predictions", "rejects", "routed", "pending", "outcomes", "weights")
LOGIN_MODULE = "org.apache.kafka.common.security.{}LoginModule required"


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@pytest.fixture(scope="module")
def secured(tmp_path_factory, authority):
    """The tests themselves use its plain listener, where they are a super user."""
    folder = tmp_path_factory.mktemp("secured")
    key = authority.issue_cert("127.0.0.1")
    (folder / "key.pem").write_bytes(_pkcs8(key) + key.cert_chain_pems[0].bytes())
    authority.cert_pem.write_to_path(folder / "ca.pem")
    properties = {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": "key.pem",
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": "ca.pem",
        "listener.name.ssl.ssl.client.auth": "required",
        "ssl.principal.mapping.rules": "RULE:.*CN=([^,]*).*/$1/,DEFAULT",
        "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512",
        "listener.name.sasl_ssl.plain.sasl.jaas.config": (
            f'{LOGIN_MODULE.format("plain.Plain")} user_trusted="{PASSWORD}" user_limited="{PASSWORD}";'
        ),
        "listener.name.sasl_ssl.scram-sha-256.sasl.jaas.config": f"{LOGIN_MODULE.format('scram.Scram')};",
        "listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config": f"{LOGIN_MODULE.format('scram.Scram')};",
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS;User:trusted",
    }
    node = Broker(folder, properties=properties, listeners={"SSL": free_port(), "SASL_SSL": free_port()})
    node.start()
    admin = Kafka(node.address).admin
    for mechanism in (ScramMechanism.SCRAM_SHA_256, ScramMechanism.SCRAM_SHA_512):
        user = UserScramCredentialUpsertion("trusted", ScramCredentialInfo(mechanism, 4096), PASSWORD.encode(), b"salt")
        admin.alter_user_scram_credentials([user])["trusted"].result()
    yield node
    node.kill()


def _pkcs8(leaf):
    """The one form of PEM key that Kafka reads."""
    key = serialization.load_pem_private_key(leaf.private_key_pem.bytes(), None)
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


@pytest.fixture
def ensemble(secured, authority, tmp_path):
    with Ensemble(Kafka(secured.address), tmp_path) as ensemble:
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        ensemble.configure(kafka={"brokers": f"127.0.0.1:{secured.listeners['SASL_SSL']}", "tls": {"ca": "ca.pem"}})
        ensemble.env = {"REWEIGH_KAFKA_PASSWORD": PASSWORD}
        yield ensemble


def log_in(ensemble, mechanism, username="trusted"):
    ensemble.configure(kafka={"sasl": {"mechanism": mechanism, "username": username}})


def test_the_service_and_its_commands_work_over_tls_with_each_login(ensemble, secured, authority):
    log_in(ensemble, "SCRAM-SHA-512")
    worker = ensemble.start("--json-logs")
    ensemble.predict(id=1, a=0.5)
    ensemble.send("labels", [{"id": 1, "label": 1}])
    for mechanism in ("SCRAM-SHA-512", "SCRAM-SHA-256", "PLAIN"):
        log_in(ensemble, mechanism)
        ensemble.status(learned=1)

    authority.issue_cert("client", common_name="trusted").private_key_and_cert_chain_pem.write_to_path(
        ensemble.folder / "client.pem"
    )
    del ensemble.config["kafka"]["sasl"]
    mutual = {"brokers": f"127.0.0.1:{secured.listeners['SSL']}", "tls": {"ca": "ca.pem", "certificate": "client.pem"}}
    ensemble.configure(kafka=mutual)
    ensemble.ask("control", "freeze")
    ensemble.status(frozen=True)

    shown = worker.get("/metrics") + worker.get("/")
    worker.stop()
    assert PASSWORD not in shown + worker.log()
    assert [json.loads(line) for line in worker.log().splitlines()]


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-256"])
def test_a_wrong_password_is_named_but_not_shown(ensemble, mechanism):
    log_in(ensemble, mechanism)
    ensemble.env = {"REWEIGH_KAFKA_PASSWORD": f"not-{PASSWORD}"}
    message = ensemble.refused()
    assert "password" in message
    assert PASSWORD not in message


def test_a_broker_that_the_authority_did_not_sign_is_refused(ensemble):
    log_in(ensemble, "PLAIN")
    trustme.CA().cert_pem.write_to_path(ensemble.folder / "ca.pem")
    message = refusal(ensemble.run("status"))
    assert "kafka.tls" in message
    assert "unable to get local issuer certificate" in message


def test_with_no_right_to_create_topics_it_says_what_to_create_then_uses_them(ensemble):
    rights = {
        ResourceType.TOPIC: ("READ", "WRITE", "DELETE", "DESCRIBE_CONFIGS"),
        ResourceType.GROUP: ("READ",),
        ResourceType.TRANSACTIONAL_ID: ("WRITE",),
    }
    prefixed, allow = ResourcePatternType.PREFIXED, AclPermissionType.ALLOW
    bindings = [
        AclBinding(kind, ensemble.name, prefixed, "User:limited", "*", AclOperation[operation], allow)
        for kind, operations in rights.items()
        for operation in operations
    ]
    for future in ensemble.kafka.admin.create_acls(bindings).values():
        future.result()
    log_in(ensemble, "PLAIN", "limited")

    message = ensemble.refused()
    # Follow the message to the letter, as an administrator would.
    for line in re.findall(r"--topic .*", message):
        topic, partitions = re.match(r"--topic (\S+).* --partitions (\d+)", line).groups()
        ensemble.kafka.create(topic, int(partitions), **dict(re.findall(r"--config (\S+)=(\S+)", line)))
    assert set(map(ensemble.topic, ROLES)) <= set(ensemble.kafka.topics()), message

    ensemble.start()
    ensemble.predict(id=1, a=0.5)
    ensemble.send("labels", [{"id": 1, "label": 1}])
    ensemble.status(learned=1)

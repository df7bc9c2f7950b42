"""What only Ringway does of SASL: its limits, its log, its first users and a provider's keys."""

import contextlib
import socket
import ssl
import struct
import subprocess
import time
from functools import partial
from pathlib import Path

import pytest

from client import Client, eventually
from cluster import HOST, Cluster, free_port, ringway_binary
from harness import KIB, MIB, is_closed
from oauth import (
    CLIENT_ID,
    CLIENT_SECRET,
    PACKAGE,
    Key,
    Provider,
    bearer,
    key_set,
    oauth_settings,
)
from records import build_batch
from scraping import Scrape, until
from security import (
    AUTHENTICATION_FAILED,
    AUTHORIZER,
    PASSWORDS,
    READ,
    TOPIC,
    Certificates,
    add_acl,
    delete_acls,
    is_served,
    plain,
    sasl_settings,
    scram,
    store_scram,
)

METRICS = "kafka_server_socket_server_metrics_"
INITIAL_USERS = "ringway.sasl.scram.initial.users"
BOUNDED = {"as": 8 << 30}


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    return [Key(folder, name) for name in ("old", "new")]


@pytest.fixture
def secured(prepare):
    """Makes a broker with a further listener, SASL, that `stranger()` connects to."""

    def make(own, settings=None, limits=None):
        broker, address = prepare(None, limits), f"{HOST}:{free_port()}"
        broker.settings = {
            "listeners": f"PLAINTEXT://{broker.address},SASL://{address}",
            "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,SASL:SASL_PLAINTEXT",
            "ringway.http.listener": f"{HOST}:0",
            "connection.failed.authentication.delay.ms": 0,
            **{f"listener.name.sasl.{key}": value for key, value in own.items()},
            **(settings or {}),
        }

        def stranger(**options):
            broker.opened.append(Client(address, **options))
            return broker.opened[-1]

        broker.stranger = stranger
        broker.start()
        return broker

    return make


def test_the_log_says_who_failed_and_why_and_never_a_secret(secured, keys, tmp_path):
    (tmp_path / "keys.json").write_bytes(key_set(keys[0]))
    own = oauth_settings(f"file:{tmp_path}/keys.json") | sasl_settings("PLAIN", "SCRAM-SHA-256")
    own["sasl.enabled.mechanisms"] += ",OAUTHBEARER"
    first = {INITIAL_USERS: "SCRAM-SHA-256=[name=carol,password=carol-secret]"}
    broker = secured(own, first | {"ringway.logging.level": "TRACE"})
    expired, foreign = keys[0].token(exp=1), keys[0].token(aud="mail")
    attempts = {
        'PLAIN login as "alice" failed: wrong password': lambda c: plain(c, "alice", "a-secret"),
        r'as "x\nERROR y" failed: unknown user': lambda c: plain(c, "x\nERROR y", "x-secret"),
        '256 login as "carol" failed: wrong': lambda c: scram(c, "SCRAM-SHA-256", "carol", "x"),
        '"GSSAPI" is not enabled': lambda c: c.call("SaslHandshake", 1, mechanism="GSSAPI"),
        "client without SASL on a SASL listener; set security.protocol": is_served,
        'the token of "alice" expired': lambda c: bearer(c, expired),
        'has the audience "mail"': lambda c: bearer(c, foreign),
        "TLS client": lambda c: c.socket.sendall(b"\x16\x03\x01\x02"),
    }
    for words, attempt in attempts.items():
        client = broker.stranger()
        attempt(client)
        (line, *_) = [
            line
            for line in broker.wait_for_line(words)
            if "{}:{}".format(*client.socket.getsockname()) in line
        ]
        assert "ended" in line or "WARN" in line
    assert plain(broker.stranger(), "bob", PASSWORDS["bob"]).error_code == 0
    assert scram(broker.stranger(), "SCRAM-SHA-256", "carol", "carol-secret") == 0
    scrape = until(broker, f"{METRICS}successful_authentication_total", 2, listener="SASL")
    assert scrape(f"{METRICS}failed_authentication_total", listener="SASL") == len(attempts)
    eventually(lambda: broker.output().count("closed the connection") == len(attempts))

    command = [ringway_binary(), "check", *(f"--set={k}={v}" for k, v in broker.settings.items())]
    checked = subprocess.run(command, capture_output=True, text=True, check=True)
    resource = {"resource_type": 4, "resource_name": "1", "configuration_keys": None}
    described = broker.connect().call("DescribeConfigs", 4, resources=[resource])
    stored = b"".join(file.read_bytes() for file in broker.data.rglob("*") if file.is_file())
    for shown in (broker.output(), checked.stdout + checked.stderr, repr(described), repr(stored)):
        assert "-secret" not in shown and expired.split(".")[2] not in shown


def test_renewals_and_expired_sessions_are_counted(secured):
    broker = secured(sasl_settings("PLAIN"), {"connections.max.reauth.ms": 1})
    clients = [broker.stranger() for _ in range(3)]
    for client in clients:
        assert plain(client, "alice", PASSWORDS["alice"]).session_lifetime_ms == 1
    assert plain(clients[0], "alice", PASSWORDS["alice"]).error_code == 0
    assert plain(clients[1], "bob", PASSWORDS["bob"]).error_code == AUTHENTICATION_FAILED
    eventually(lambda: not is_served(clients[2]))
    scrape = until(broker, f"{METRICS}expired_connections_killed_count", 1, listener="SASL")
    for outcome in ("successful", "failed"):
        assert scrape(f"{METRICS}{outcome}_reauthentication_total", listener="SASL") == 1
    broker.wait_for_line('the session of "alice" ran out')


def test_a_login_has_a_deadline_that_dripping_bytes_do_not_move(secured):
    broker = secured(sasl_settings("PLAIN"), {"ringway.sasl.login.timeout.ms": 300})
    silent, dripping = broker.stranger(), broker.stranger()
    dripping.socket.sendall(struct.pack(">i", 10_000))
    with pytest.raises(ConnectionError):
        for _ in range(2000):
            dripping.socket.sendall(b"\0")
            time.sleep(0.02)
    assert is_closed(silent)
    broker.wait_for_line("did not log in within the 300 ms of ringway.sasl.login.timeout.ms")


def test_strangers_take_little_memory_and_none_of_the_budget(secured):
    patient = {"ringway.sasl.login.timeout.ms": 600_000, "ringway.shards": 1}
    broker = secured(sasl_settings("PLAIN"), patient, BOUNDED)
    before_mib, budget = broker.memory_mib(), Scrape(broker).all("ringway_memory_used_bytes")
    for number in range(600):
        client = broker.stranger(client_id="ringway-peer-2")
        with contextlib.suppress(ConnectionError):
            sent_bytes = 500 * KIB if number % 2 else 1
            client.socket.sendall(struct.pack(">i", MIB // 2) + bytes(sent_bytes))
    broker.wait_for_line("too many large or unchecked logins")
    assert sum(Scrape(broker).all("ringway_memory_used_bytes")) <= sum(budget)
    client = broker.stranger()
    assert plain(client, "alice", PASSWORDS["alice"]).error_code == 0 and is_served(client)
    assert broker.memory_mib() - before_mib < 80


def test_the_frame_limit_holds_only_until_the_login(secured):
    broker = secured(sasl_settings("PLAIN") | {"sasl.server.max.receive.size": 100})
    with pytest.raises(ConnectionError):
        plain(broker.stranger(), "alice", "x" * 100)
    broker.wait_for_line("sasl.server.max.receive.size is 100")
    client = broker.stranger()
    assert plain(client, "alice", PASSWORDS["alice"]).error_code == 0
    assert client.produce(client.create_topic(), build_batch([bytes(KIB)])).error_code == 0


def test_a_failure_waits_out_its_delay_while_others_log_in(secured):
    broker = secured(sasl_settings("PLAIN"), {"connection.failed.authentication.delay.ms": 600_000})
    wrong = broker.stranger()
    wrong.call("SaslHandshake", 1, mechanism="PLAIN")
    wrong.send("SaslAuthenticate", 2, auth_bytes=b"\0alice\0wrong")
    until(broker, f"{METRICS}failed_authentication_total", 1, listener="SASL")
    assert plain(broker.stranger(), "bob", PASSWORDS["bob"]).error_code == 0
    wrong.socket.setblocking(False)
    with pytest.raises(BlockingIOError):
        wrong.socket.recv(1, socket.MSG_PEEK)


def test_the_first_users_are_not_brought_back_by_a_later_start(secured):
    users = "SCRAM-SHA-512=[name=kept,password=first],SCRAM-SHA-512=[name=gone,password=first]"
    snapshots = {"metadata.log.max.record.bytes.between.snapshots": 1}
    broker = secured(sasl_settings("SCRAM-SHA-512"), {INITIAL_USERS: users} | snapshots)

    def admitted():
        logins = [("kept", "first"), ("kept", "second"), ("gone", "first")]
        return [scram(broker.stranger(), "SCRAM-SHA-512", *login) == 0 for login in logins]

    assert admitted() == [True, False, True]
    admin = broker.connect()
    assert store_scram(admin, "SCRAM-SHA-512", "kept", "second") == 0
    admin.call("AlterUserScramCredentials", 0, deletions=[{"name": "gone", "mechanism": 2}])
    broker.kill()
    broker.start()
    assert admitted() == [False, True, False]
    broker.wait_for_line(f'the SCRAM user "gone" of {INITIAL_USERS} is not added')


def change_listener(broker, key, value):
    configs = [{"name": f"listener.name.sasl.{key}", "config_operation": 0, "value": value}]
    resource = {"resource_type": 4, "resource_name": "1", "configs": configs}
    return broker.connect().call("IncrementalAlterConfigs", 1, resources=[resource]).responses[0]


def test_a_jaas_line_changes_for_new_logins_but_the_source_of_keys_does_not(secured):
    broker = secured(sasl_settings("PLAIN"))
    change = partial(change_listener, broker)
    line = f'{PACKAGE}.plain.PlainLoginModule required user_dave="dave-secret"'
    refused = change("plain.sasl.jaas.config", line)
    assert "must end with ;" in refused.error_message and "-secret" not in refused.error_message
    assert change("sasl.oauthbearer.jwks.endpoint.url", "file:/keys.json").error_code != 0
    assert change("plain.sasl.jaas.config", f"{line};").error_code == 0
    eventually(lambda: plain(broker.stranger(), "dave", "dave-secret").error_code == 0)
    assert plain(broker.stranger(), "bob", PASSWORDS["bob"]).error_code == AUTHENTICATION_FAILED
    assert "-secret" not in broker.output()


def test_a_provider_is_asked_by_one_thread_however_often_its_options_change(secured, keys):
    with Provider(keys[0]) as provider:
        url, often = f"{provider.url}/keys", {"sasl.oauthbearer.jwks.endpoint.refresh.ms": 100}
        broker, key = secured(oauth_settings(url), often), "oauthbearer.sasl.jaas.config"

        def threads():
            listing = ["grep", "-lsx", "jwks", *Path(f"/proc/{broker.pid}/task").glob("*/comm")]
            return set(subprocess.run(listing, capture_output=True, check=False).stdout.split())

        for number in range(3):
            before = eventually(threads)
            line = oauth_settings(url, f'ssl.truststore.password="{number}"')[key]
            assert change_listener(broker, key, line).error_code == 0
            eventually(lambda it=before: len(now := threads()) == 1 and now != it)
            assert bearer(broker.stranger(), keys[0].token()).error_code == 0


def test_keys_follow_their_file_and_outlast_a_bad_one(secured, keys, tmp_path):
    file = tmp_path / "keys.json"
    file.write_bytes(key_set(keys[0]))
    broker = secured(oauth_settings(f"file://{file}"))

    def admitted():
        return [bearer(broker.stranger(), key.token()).error_code == 0 for key in keys]

    assert admitted() == [True, False]
    file.write_bytes(key_set(keys[1]) + b"\n")
    assert admitted() == [False, True]
    file.write_text("{")
    assert admitted() == [False, True]
    broker.wait_for_line("is not a JWKS")
    broker.stop()
    broker.launch()
    assert broker.process.wait(60) == 2 and f"{file}, which is not a JWKS" in broker.output()


def test_the_credentials_in_a_url_are_shown_nowhere(secured, keys):
    with Provider(keys[0]) as provider:
        provider.keys = None
        url = provider.url.replace("://", "://me:url-secret@") + "/keys?key=url-secret"
        own = oauth_settings(url) | {"sasl.oauthbearer.token.endpoint.url": url}
        broker = secured(own, {"ringway.logging.level": "TRACE"})
        broker.wait_for_line("answered with HTTP")
    command = [ringway_binary(), "check", *(f"--set={k}={v}" for k, v in broker.settings.items())]
    resource = {"resource_type": 4, "resource_name": "1", "configuration_keys": None}
    asked = {"resources": [resource], "include_synonyms": True}
    for shown in (
        subprocess.check_output(command, text=True, stderr=subprocess.STDOUT),
        subprocess.check_output([*command, "--json"], text=True),
        repr(broker.connect().call("DescribeConfigs", 4, **asked)),
        broker.output(),
    ):
        assert url.replace("me:url-secret", "[hidden]").partition("?")[0] in shown
        assert "-secret" not in shown


def test_the_name_of_whoever_changes_acls_is_escaped_in_the_log(secured, keys, tmp_path):
    (tmp_path / "keys.json").write_bytes(key_set(keys[0]))
    anyone = {"authorizer.class.name": AUTHORIZER, "allow.everyone.if.no.acl.found": "true"}
    broker = secured(oauth_settings(f"file:{tmp_path}/keys.json"), anyone)
    client = broker.stranger()
    assert bearer(client, keys[0].token(sub="x\n  try: \u202ey")).error_code == 0
    add_acl(client, "alice", READ, TOPIC, "orders")
    delete_acls(client)
    for verb in "created", "deleted":
        broker.wait_for_line(rf'"x\n  try: \u{{202e}}y" {verb} 1 ACL')


def test_a_new_key_is_fetched_on_sight_but_strangers_cannot_flood_the_provider(secured, keys):
    with Provider(keys[0]) as provider:
        provider.keys = None
        broker = secured(oauth_settings(f"{provider.url}/keys"))
        broker.wait_for_line("answered with HTTP 503")
        provider.keys = key_set(keys[0])
        broker.wait_for_line("gives its keys again")
        assert bearer(broker.stranger(), keys[0].token()).error_code == 0
        provider.keys, provider.fetches = key_set(keys[1]), 0
        assert bearer(broker.stranger(), keys[1].token()).error_code == 0
        began, withdrawn = time.monotonic(), keys[0].token()
        for _ in range(30):
            assert bearer(broker.stranger(), withdrawn).error_code == AUTHENTICATION_FAILED
        assert 1 <= provider.fetches <= 2 + (time.monotonic() - began) / 5


def test_a_provider_is_trusted_by_the_jaas_modules_store_and_asked_at_intervals(
    secured, keys, tmp_path
):
    certificates, tls = Certificates(tmp_path), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    certificates.issue("provider", "/CN=provider", key="ec -pkeyopt ec_paramgen_curve:P-256")
    tls.load_cert_chain(certificates / "provider.pem")
    store = f'ssl.truststore.type=PEM ssl.truststore.location="{certificates / "ca.crt"}"'
    with Provider(keys[0], tls=tls) as provider:
        url, often = f"{provider.url}/keys", {"sasl.oauthbearer.jwks.endpoint.refresh.ms": 100}
        trusting, wary = secured(oauth_settings(url, store), often), secured(oauth_settings(url))
        assert bearer(trusting.stranger(), keys[0].token()).error_code == 0
        assert bearer(wary.stranger(), keys[0].token()).error_code == AUTHENTICATION_FAILED
        wary.wait_for_line("certificate")
        provider.keys = key_set(keys[1])
        eventually(lambda: bearer(trusting.stranger(), keys[0].token()).error_code != 0)


@pytest.mark.parametrize("mechanism", ["SCRAM-SHA-512", "OAUTHBEARER"])
def test_nodes_found_a_cluster_and_replicate_by_logging_in_to_each_other(mechanism, keys):
    with Provider(keys[0]) as provider:
        if mechanism == "OAUTHBEARER":
            client = f'clientId="{CLIENT_ID}" clientSecret="{CLIENT_SECRET}"'
            own = oauth_settings(f"{provider.url}/keys", client)
            own["sasl.oauthbearer.token.endpoint.url"] = f"{provider.url}/token"
        else:
            own = sasl_settings(mechanism)
            own["scram-sha-512.sasl.jaas.config"] = lambda node: (
                f"{PACKAGE}.scram.ScramLoginModule required username=n{node.id} password=p;"
            )
        settings = {
            "listeners": lambda node: (
                f"PLAINTEXT://{node.address},BROKERS://{HOST}:{free_port()},"
                f"CONTROLLER://{HOST}:{node.controller_port}"
            ),
            "listener.security.protocol.map": (
                "PLAINTEXT:PLAINTEXT,BROKERS:SASL_PLAINTEXT,CONTROLLER:SASL_PLAINTEXT"
            ),
            "inter.broker.listener.name": "BROKERS",
            "sasl.mechanism.inter.broker.protocol": mechanism,
            "sasl.mechanism.controller.protocol": mechanism,
            "ringway.http.listener": f"{HOST}:0",
            INITIAL_USERS: " ".join(f"SCRAM-SHA-512=[name=n{n},password=p]" for n in (1, 2)),
        }
        for listener in ("brokers", "controller"):
            settings |= {f"listener.name.{listener}.{key}": value for key, value in own.items()}
        with (
            Cluster("ringway", 2, settings) as cluster,
            contextlib.closing(Client(cluster.nodes[0].address)) as client,
        ):
            topic = client.create_topic(2, replicas=2, configs={"min.insync.replicas": 2})
            (found,) = client.call("Metadata", 12, topics=[{"name": topic.name}]).topics
            (led,) = [part.partition_index for part in found.partitions if part.leader_id == 1]
            assert client.produce(topic, build_batch([b"copied"]), led).error_code == 0
            logins = [
                Scrape(node).all(f"{METRICS}successful_authentication_total")
                for node in cluster.nodes
            ]
            assert all(map(sum, zip(*logins, strict=True)))

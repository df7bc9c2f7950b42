"""JAAS files, signed tokens, re-authentication, and the order of a login's requests."""

import hmac
import time

import confluent_kafka
import pytest

from client import eventually, unique
from oauth import (
    CLIENT_ID,
    CLIENT_SECRET,
    MODULE,
    PACKAGE,
    Key,
    Provider,
    bearer,
    encode,
    key_set,
    oauth_settings,
    signing_input,
)
from records import build_batch
from security import (
    AUTHENTICATION_FAILED,
    PASSWORDS,
    SCRAM,
    SecuredCluster,
    exchange_raw,
    is_served,
    plain,
    sasl_settings,
    scram,
    scram_tokens,
    store_scram,
)
from tools import tool

UNSUPPORTED_MECHANISM, ILLEGAL_SASL_STATE, UNSUPPORTED_VERSION = 33, 34, 35
RESOURCE_NOT_FOUND, DUPLICATE_RESOURCE, UNACCEPTABLE_CREDENTIAL = 91, 92, 93
HOUR_MS, BRIEF_MS = 3_600_000, 1500

JAAS_FILE = rf"""
/* Every listener that has
   no section of its own. */
KafkaServer {{
    {PACKAGE}.scram.ScramLoginModule required;
    {PACKAGE}.plain.PlainLoginModule required
        user_carol="a \"quoted\" // \\ ;"  // user_hidden="hidden"
        user_dave=bare-word
        user_erin="${{test.password}}";
}};
own.KafkaServer {{ {PACKAGE}.plain.PlainLoginModule required user_frank="frank-secret"; }};
"""


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    kinds = {"ec": "P-256", "large": "P-384", "rsa": "RSA", "stranger": "P-256"}
    return {name: Key(folder, name, kind) for name, kind in kinds.items()}


@pytest.fixture(scope="module")
def provider(keys):
    with Provider(keys["ec"], keys["large"], keys["rsa"]) as serving:
        yield serving


@pytest.fixture(scope="module")
def cluster(kind, keys, provider, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sasl")
    (folder / "jaas.conf").write_text(JAAS_FILE)
    (folder / "keys.json").write_bytes(key_set(keys["ec"]))
    urls = [f"{provider.url}/keys", f"file:{folder}/keys.json", f"{provider.url}/token"]
    listeners = {
        "FILE": {"sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256"},
        "OWN": {"sasl.enabled.mechanisms": "PLAIN"},
        "SASL": sasl_settings("PLAIN", *SCRAM) | {"plain.connections.max.reauth.ms": HOUR_MS},
        "BRIEF": sasl_settings("PLAIN") | {"connections.max.reauth.ms": BRIEF_MS},
        "OAUTH": oauth_settings(urls[0]),
        "BRIEFOAUTH": oauth_settings(urls[1]) | {"connections.max.reauth.ms": BRIEF_MS},
        "NAMED": oauth_settings(urls[1]) | {"sasl.oauthbearer.sub.claim.name": "login"},
    }
    options = (
        f"-Djava.security.auth.login.config={folder}/jaas.conf -Dtest.password=erin-secret "
        f"-Dorg.apache.kafka.sasl.oauthbearer.allowed.urls={','.join(urls)}"
    )
    secured = {name: ("SASL_PLAINTEXT", own) for name, own in listeners.items()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KAFKA_OPTS", options)
        with SecuredCluster(kind, secured) as running:
            yield running


@pytest.mark.parametrize(
    ("listener", "user", "password", "admitted"),
    [
        ("FILE", "carol", 'a "quoted" // \\ ;', True),
        ("FILE", "dave", "bare-word", True),
        ("FILE", "erin", "erin-secret", True),
        ("FILE", "hidden", "hidden", False),
        ("FILE", "frank", "frank-secret", False),
        ("OWN", "frank", "frank-secret", True),
        ("OWN", "dave", "bare-word", False),
        ("SASL", "dave", "bare-word", False),
    ],
)
def test_a_jaas_line_beats_a_listeners_section_which_beats_the_common_one(
    cluster, listener, user, password, admitted
):
    assert (plain(cluster.connect(listener), user, password).error_code == 0) == admitted


def test_an_unknown_user_is_told_the_same_as_a_wrong_password(cluster):
    replies = [plain(cluster.connect("SASL"), user, "wrong") for user in ("alice", "nobody")]
    assert replies[0] == replies[1]
    assert replies[0].error_message == "Authentication failed: Invalid username or password"


def test_a_client_that_is_too_new_may_ask_for_versions_again_but_no_other(cluster):
    client = cluster.connect("SASL")
    client.socket.sendall(bytes.fromhex("0000000b 0012 7fff 00000007 ffff 00"))
    assert client.receive_frame()[:6] == (7).to_bytes(4) + UNSUPPORTED_VERSION.to_bytes(2)
    assert {17, 36, 50, 51} <= {api.api_key for api in client.call("ApiVersions", 2).api_keys}
    with pytest.raises(ConnectionError):
        client.call("ApiVersions", 2)


def test_a_token_before_the_handshake_is_not_answered(cluster):
    with pytest.raises(ConnectionError):
        cluster.connect("SASL").call("SaslAuthenticate", 2, auth_bytes=b"\0bob\0bob-secret")


def test_a_second_handshake_ends_the_login(cluster):
    client = cluster.connect("SASL")
    codes = [client.call("SaslHandshake", 1, mechanism="PLAIN").error_code for _ in range(2)]
    assert codes == [0, ILLEGAL_SASL_STATE]
    assert not is_served(client)


def test_a_session_without_an_end_cannot_be_renewed_and_goes_on(cluster):
    client = cluster.connect("OWN")
    assert plain(client, "frank", "frank-secret").session_lifetime_ms == 0
    assert client.call("SaslHandshake", 1, mechanism="PLAIN").error_code == ILLEGAL_SASL_STATE
    assert client.call("SaslAuthenticate", 2, auth_bytes=b"").error_code == ILLEGAL_SASL_STATE
    assert is_served(client)


def test_scram_runs_over_bare_tokens_for_a_name_that_needs_escapes(cluster, client):
    user = unique("a=b,c")
    assert store_scram(client, "SCRAM-SHA-256", user, "secret") == 0
    eventually(lambda: scram(cluster.connect("FILE"), "SCRAM-SHA-256", user, "secret") == 0)
    bare, tokens = cluster.connect("FILE"), scram_tokens("SCRAM-SHA-256", user, "secret")
    assert bare.call("SaslHandshake", 0, mechanism="SCRAM-SHA-256").error_code == 0
    token = next(tokens)
    while token:
        token = tokens.send(exchange_raw(bare, token))
    assert is_served(bare)


def test_each_user_of_a_change_of_credentials_has_its_own_answer(client):
    def upsertion(name, mechanism=1, iterations=4096):
        secrets = {"salt": b"salt", "salted_password": bytes(32)}
        return {"name": name, "mechanism": mechanism, "iterations": iterations, **secrets}

    upsertions = [upsertion("good"), upsertion("twice"), upsertion("twice", 2), upsertion("odd", 3)]
    upsertions += [upsertion("weak", iterations=-1), upsertion("weak", 2), upsertion("missing")]
    deletions = [{"name": "missing", "mechanism": 1}]
    reply = client.call("AlterUserScramCredentials", 0, upsertions=upsertions, deletions=deletions)
    assert sorted((result.user, result.error_code) for result in reply.results) == [
        ("good", 0),
        ("missing", RESOURCE_NOT_FOUND),
        ("odd", UNSUPPORTED_MECHANISM),
        ("twice", DUPLICATE_RESOURCE),
        ("weak", UNACCEPTABLE_CREDENTIAL),
    ]

    def described(users):
        results = client.call("DescribeUserScramCredentials", 0, users=users).results
        return {result.user: result.error_code for result in results}

    eventually(lambda: "good" in described(None))
    assert described([]) == described(None) and "twice" not in described(None)
    assert described([{"name": "good"}] * 2) == {"good": DUPLICATE_RESOURCE}


@pytest.mark.parametrize(
    ("key", "algorithm"),
    [("ec", "ES256"), ("large", "ES384")]
    + [("rsa", f"{scheme}{bits}") for scheme in ("RS", "PS") for bits in (256, 384, 512)],
)
def test_a_signed_token_opens_a_session_that_ends_when_it_expires(cluster, keys, key, algorithm):
    client = cluster.connect("OAUTH")
    reply = bearer(client, keys[key].token(algorithm, aud=["elsewhere", "kafka"], scope="a b"))
    assert reply.error_code == 0 and HOUR_MS // 2 < reply.session_lifetime_ms <= HOUR_MS
    assert is_served(client)


def with_hmac(keys):
    signed = signing_input({"alg": "HS256", "kid": "rsa"})
    secret = keys["rsa"].jwk()["n"].encode()
    return f"{signed}.{encode(hmac.digest(secret, signed.encode(), 'sha256'))}"


def with_other_claims(keys):
    signed = signing_input({"alg": "ES256", "kid": "ec"}, sub="root")
    return f"{signed}.{keys['ec'].token().split('.')[2]}"


BAD_TOKENS = {
    "expired": lambda keys: keys["ec"].token(iat=1, exp=int(time.time()) - 100),
    "issued late": lambda keys: keys["ec"].token(iat=int(time.time()) + 7200),
    "early": lambda keys: keys["ec"].token(nbf=int(time.time()) + 1000),
    "audience": lambda keys: keys["ec"].token(aud="elsewhere"),
    "issuer": lambda keys: keys["ec"].token(iss="https://other.test"),
    "blank scope": lambda keys: keys["ec"].token(scope=["a", " "]),
    **{
        f"no {claim}": lambda keys, claim=claim: keys["ec"].token(**{claim: None})
        for claim in ("sub", "exp", "iat", "aud", "iss")
    },
    "unknown key": lambda keys: keys["stranger"].token(),
    "wrong key": lambda keys: keys["stranger"].token(kid="ec"),
    "other claims": with_other_claims,
    "unsigned": lambda keys: signing_input({"alg": "none", "kid": "ec"}) + ".",
    "hmac": with_hmac,
    "no token": lambda keys: "words",
}


@pytest.mark.parametrize("fault", BAD_TOKENS)
def test_a_bad_token_is_refused_and_its_connection_closed(cluster, keys, fault):
    client = cluster.connect("OAUTH")
    assert bearer(client, BAD_TOKENS[fault](keys)).error_code == AUTHENTICATION_FAILED
    assert not is_served(client)


def test_a_token_within_the_clock_skew_logs_in_to_a_session_that_is_over(cluster, keys):
    client = cluster.connect("OAUTH")
    reply = bearer(client, keys["ec"].token(iat=1, exp=int(time.time()) - 1))
    assert (reply.error_code, reply.session_lifetime_ms) == (0, 0)
    assert not is_served(client)


@pytest.mark.parametrize(("user", "code"), [("bob", 0), ("alice", AUTHENTICATION_FAILED)])
def test_the_chosen_claim_names_the_user_who_may_act_only_as_itself(cluster, keys, user, code):
    token = keys["ec"].token(sub="alice", login="bob")
    assert bearer(cluster.connect("NAMED"), token, acting_as=user).error_code == code


def test_a_session_is_renewed_between_pipelined_produces(cluster, client):
    topic, alice = client.create_topic(), cluster.connect("SASL")
    assert plain(alice, "alice", PASSWORDS["alice"]).session_lifetime_ms == HOUR_MS

    def send_produce(value):
        data = {"name": topic.name, "partition_data": [{"records": build_batch([value])}]}
        alice.send("Produce", 9, acks=-1, timeout_ms=30_000, topic_data=[data])

    send_produce(b"before")
    alice.send("SaslHandshake", 1, mechanism="PLAIN")
    assert alice.receive().responses[0].partition_responses[0].error_code == 0
    assert alice.receive().error_code == 0
    alice.send("SaslAuthenticate", 2, auth_bytes=b"\0alice\0alice-secret")
    send_produce(b"after")
    assert alice.receive().session_lifetime_ms == HOUR_MS
    assert alice.receive().responses[0].partition_responses[0].error_code == 0
    assert [record.value for record in client.read_records(topic)] == [b"before", b"after"]


@pytest.mark.parametrize(("user", "password"), [("bob", PASSWORDS["bob"]), ("alice", "wrong")])
def test_a_renewal_needs_the_same_user_and_its_password(cluster, user, password):
    client = cluster.log_in("alice")
    assert plain(client, user, password).error_code == AUTHENTICATION_FAILED
    assert not is_served(client)


def test_a_renewal_needs_the_same_mechanism(cluster):
    with pytest.raises(ConnectionError):
        scram(cluster.log_in("alice"), "SCRAM-SHA-256", "alice", PASSWORDS["alice"])


def test_a_session_that_has_run_out_can_only_be_renewed(cluster, client):
    topic = client.create_topic()
    late, renewing = cluster.log_in("alice", "BRIEF"), cluster.log_in("alice", "BRIEF")
    time.sleep(BRIEF_MS / 1000 + 0.1)
    with pytest.raises(ConnectionError):
        late.produce(topic, build_batch([b"late"]))
    assert plain(renewing, "alice", PASSWORDS["alice"]).session_lifetime_ms == BRIEF_MS
    assert client.read_records(topic) == []


def test_librdkafka_produces_with_tokens_across_several_sessions(cluster, client, keys):
    topic, values = client.create_topic(), [b"%d" % number for number in range(30)]
    producer = confluent_kafka.Producer(
        {
            "bootstrap.servers": cluster.addresses["BRIEFOAUTH"],
            "security.protocol": "SASL_PLAINTEXT",
            "sasl.mechanism": "OAUTHBEARER",
            "oauth_cb": lambda _: (keys["ec"].token(), time.time() + 3600),
            "enable.idempotence": True,
        }
    )
    for value in values:
        producer.produce(topic.name, value)
        producer.poll(0)
        time.sleep(2 * BRIEF_MS / 1000 / len(values))
    assert producer.flush(60) == 0
    assert [record.value for record in client.read_records(topic)] == values


def test_java_produces_with_client_credentials_across_several_sessions(
    cluster, client, provider, tmp_path
):
    topic, settings = client.create_topic(), tmp_path / "client.properties"
    settings.write_text(
        "security.protocol=SASL_PLAINTEXT\n"
        "sasl.mechanism=OAUTHBEARER\n"
        f"sasl.login.callback.handler.class={PACKAGE}.oauthbearer.OAuthBearerLoginCallbackHandler\n"
        f"sasl.oauthbearer.token.endpoint.url={provider.url}/token\n"
        f'sasl.jaas.config={MODULE} clientId="{CLIENT_ID}" clientSecret="{CLIENT_SECRET}";\n'
    )
    load = f"--topic {topic.name} --num-records 300 --record-size 10 --throughput 100"
    address = cluster.addresses["BRIEFOAUTH"]
    tool("kafka-producer-perf-test", address, f"{load} --command-config {settings}")
    assert len(client.read_records(topic)) == 300

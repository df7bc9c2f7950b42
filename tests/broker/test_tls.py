"""Records over TLS, who is admitted, and what the log says of those who are not."""

import contextlib
import os
import select
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from authority import ISSUER, Authority, add_listeners, admits, dial, pem
from client import eventually
from clinic import run_doctor
from cluster import HOST
from harness import IO_MODES, KIB, MIB, fetch_fields, is_closed, is_served, produce_fields, values
from records import build_batch

VERSIONS = [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3]


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    made = Authority(tmp_path_factory.mktemp("certificates"))
    made.sign("broker")
    return made


@pytest.fixture
def secured(prepare, authority):
    def started(own=None, settings=None, **options):
        own = pem(authority / "broker.pem") | (own or {})
        broker = add_listeners(prepare(settings, **options), TLS=own)
        broker.start()
        return broker

    return started


def speaking(context, version):
    context.minimum_version = context.maximum_version = version
    return context


@pytest.mark.parametrize("mode", IO_MODES)
def test_pipelined_requests_of_every_size_come_back_intact(secured, authority, mode):
    broker = secured(settings={"ringway.log.io.mode": mode, "message.max.bytes": 8 * MIB})
    sizes = [1, 16 * KIB - 150, 16 * KIB, 48 * KIB, 3 * MIB, 0, 256 * KIB, 300, 65 * KIB, 70] * 2
    for version in VERSIONS:
        client = dial(broker, "TLS", speaking(authority.context(), version))
        topic, sent = client.create_topic(), [os.urandom(size) for size in sizes]
        for value in sent:
            client.send("Produce", 9, **produce_fields(topic, [(0, build_batch([value]))]))
        answers = [client.receive().responses[0].partition_responses[0] for _ in sent]
        assert [answer.base_offset for answer in answers] == list(range(len(sent)))
        assert values(client, topic) == sent
    assert broker.complaints() == []


def test_a_slow_reader_gets_its_records_even_after_they_leave_the_page_cache(secured, authority):
    broker = secured(settings={"socket.send.buffer.bytes": 16 * KIB, "ringway.shards": 1})
    admin = broker.connect()
    topic = admin.create_topic()
    for _ in range(8):
        admin.produce(topic, build_batch([os.urandom(500 * KIB)]))
    fields = fetch_fields(topic, [0], 8 * MIB, max_bytes=8 * MIB)
    expected = admin.call("Fetch", 12, **fields).responses[0].partitions[0].records

    slow = broker.connect_later()
    slow.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 32 * KIB)
    slow.socket.connect((HOST, int(broker.secure["TLS"].rpartition(":")[2])))
    slow.socket = authority.context().wrap_socket(slow.socket, server_hostname=HOST)
    slow.send("Fetch", 12, **fields)
    assert select.select([slow.socket], [], [], 30)[0]
    assert is_served(dial(broker, "TLS", authority.context()))
    with broker.segments(topic)[0].open("rb") as segment:
        os.fsync(segment.fileno())
        os.posix_fadvise(segment.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    assert slow.receive().responses[0].partitions[0].records == expected


def test_a_request_is_read_however_its_records_are_cut(secured, authority):
    client = dial(secured(), "TLS")
    inbound, outbound = ssl.MemoryBIO(), ssl.MemoryBIO()
    session = authority.context().wrap_bio(inbound, outbound, server_hostname=HOST)

    def drive(step):
        while True:
            try:
                return step()
            except ssl.SSLWantReadError:
                for byte in outbound.read():
                    client.socket.sendall(bytes([byte]))
                received = client.socket.recv(64 * KIB)
                assert received
                inbound.write(received)

    drive(session.do_handshake)
    for byte in client.frame("ApiVersions", 0):
        session.write(bytes([byte]))
    assert drive(lambda: session.read(10))[4:] == bytes([0, 0, 0, 1, 0, 0])


def test_a_connection_outlives_a_key_update(secured, authority):
    broker = secured()
    request = broker.connect().frame("ApiVersions", 0)
    command = ["openssl", "s_client", "-tls1_3", "-brief", "-connect", broker.secure["TLS"]]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(["timeout", "60", *command], bufsize=0, **pipes) as client:
        client.stdin.write(b"K\n")
        assert any(b"KEYUPDATE" in line for line in client.stderr)
        client.stdin.write(request)
        assert client.stdout.read(10)[4:] == bytes([0, 0, 0, 1, 0, 0])


def test_idle_connections_hold_no_buffers(secured, authority):
    broker = secured(settings={"ringway.shards": 1})
    context, topic = authority.context(), broker.connect().create_topic()
    batch = build_batch([bytes(200 * KIB)])
    broker.connect().produce(topic, batch)

    def open_and_use(count):
        for _ in range(count):
            client = dial(broker, "TLS", context)
            assert len(client.fetch(topic).records) == len(batch)
            client.call(
                "ApiVersions", 3, client_software_name="a" * 30_000, client_software_version="1"
            )
        return broker.memory_mib("RssAnon")

    before = open_and_use(50)
    assert (open_and_use(500) - before) * KIB / 500 < 24


def test_unfinished_handshakes_hold_up_nobody_and_are_ended(secured, authority):
    broker = secured(settings={"ringway.shards": 1})
    stalled = [dial(broker, "TLS") for _ in range(100)]
    for client in stalled[::2]:
        client.socket.sendall(b"\x16\x03\x01\x02\x00\x01")
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda _: admits(broker, "TLS", authority.context()), range(20)))
    assert all(is_closed(client) for client in stalled)
    lines = broker.wait_for_line("the TLS handshake took more than 10 s")
    assert len(lines) <= 10


def test_a_handshake_message_has_a_limit(secured):
    broker = secured(limits={"data": 2048 * MIB})
    client = dial(broker, "TLS")
    # A hello of 60 KiB, a byte to a record.
    hello = b"\x01\x00\xf0\x00" + bytes(12_000)
    with contextlib.suppress(ConnectionError):
        client.socket.sendall(b"".join(b"\x16\x03\x01\x00\x01" + bytes([byte]) for byte in hello))
    broker.wait_for_line("handshake message of more than 65536 bytes")


def test_the_log_says_why_a_client_was_refused(secured, authority):
    authority.sign("app", "/CN=app")
    authority.sign("expired", "/CN=app", days=0)
    authority.sign("stranger", "/CN=app", issuer=None)
    authority.sign("unmapped", "/O=nobody")
    own = {
        "ssl.client.auth": "required",
        "ssl.enabled.protocols": "TLSv1.3",
        "ssl.principal.mapping.rules": "RULE:^CN=(.*)$/$1/",
    }
    broker = secured(own | pem(authority / "ca.crt", "truststore"))
    eventually(lambda: not admits(broker, "TLS", authority.context("expired")))
    broker.wait_for_line("its certificate has expired")
    for context, words in [
        (None, "plaintext client on TLS listener"),
        (authority.context(), "no certificate, and ssl.client.auth is required"),
        (authority.context("stranger"), "unknown CA"),
        (authority.context("unmapped"), "ssl.principal.mapping.rules matches"),
        (speaking(authority.context("app"), VERSIONS[0]), "see ssl.enabled.protocols"),
        (ssl.create_default_context(), "refuses the certificate in ssl.keystore"),
    ]:
        assert not admits(broker, "TLS", context)
        assert "on TLS: " in broker.wait_for_line(words)[0]
    assert admits(broker, "TLS", authority.context("app"))

    with pytest.raises(OSError):
        authority.context().wrap_socket(broker.connect().socket, server_hostname=HOST)
    broker.wait_for_line("TLS client on plaintext listener")


def test_the_certificates_that_java_admits_are_admitted_and_no_others(secured, authority):
    sign = authority.sign
    sign("middle", "/CN=middle", extensions=ISSUER)
    sign("lookalike", "/CN=Test CA", issuer=None, extensions=ISSUER)
    sign("last", "/CN=last", extensions=f"{ISSUER},pathlen:0")
    sign("beyond", "/CN=beyond", issuer="last", extensions=ISSUER)
    sign("narrow", "/CN=narrow", extensions=f"{ISSUER}\nnameConstraints=permitted;DNS:a.test")
    sign("no-signer", "/CN=no-signer", None, extensions=f"{ISSUER}\nkeyUsage=digitalSignature")
    sign("old-root", "/CN=old-root", issuer=None, extensions="")
    cases = {
        "chained": (True, {"issuer": "middle"}),
        "old": (True, {"extensions": ""}),
        "old-chained": (True, {"extensions": "", "issuer": "middle"}),
        "marked": (True, {"extensions": ISSUER}),
        "pinned": (True, {"extensions": ISSUER, "issuer": None}),
        "pinned-leaf": (True, {"issuer": None}),
        "by-pinned-leaf": (False, {"issuer": "pinned-leaf"}),
        "old-by-pinned-leaf": (False, {"extensions": "", "issuer": "pinned-leaf"}),
        "pinned-old": (True, {"extensions": ""}),
        "by-pinned-old": (False, {"issuer": "pinned-old"}),
        "by-no-signer": (False, {"issuer": "no-signer"}),
        "by-old-root": (True, {"issuer": "old-root"}),
        "unpinned": (False, {"extensions": ISSUER, "issuer": None}),
        "old-forged": (False, {"extensions": "", "issuer": "lookalike"}),
        "old-by-leaf": (False, {"extensions": "", "issuer": "broker"}),
        "old-by-old": (False, {"extensions": "", "issuer": "old"}),
        "old-too-deep": (False, {"extensions": "", "issuer": "beyond"}),
        "old-constrained": (False, {"extensions": "", "issuer": "narrow"}),
        "marked-server": (False, {"extensions": f"{ISSUER}\nextendedKeyUsage=serverAuth"}),
    }
    for name, (_, options) in cases.items():
        sign(name, f"/CN={name}", **options)
    roots = ["ca", "pinned", "pinned-leaf", "no-signer", "old-root", "pinned-old"]
    trusted = authority.join("trusted.pem", *(f"{name}.crt" for name in roots))
    broker = secured({"ssl.client.auth": "requested"} | pem(trusted, "truststore"))
    for version in VERSIONS:
        outcomes = {
            n: admits(broker, "TLS", speaking(authority.context(n), version)) for n in cases
        }
        assert outcomes == {name: is_admitted for name, (is_admitted, _) in cases.items()}
        assert admits(broker, "TLS", speaking(authority.context(), version))


def test_cipher_suites_go_by_javas_names(secured, authority):
    suites = "TLS_RSA_WITH_AES_128_CBC_SHA,TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256"
    client = dial(secured({"ssl.cipher.suites": suites}), "TLS", authority.context())
    assert client.socket.cipher()[:2] == ("ECDHE-ECDSA-CHACHA20-POLY1305", "TLSv1.2")
    assert is_served(client)


def test_a_servers_name_is_checked_as_java_checks_it(prepare, authority):
    """The doctor dials with the code that nodes use for each other."""
    extensions = {
        "OLD": "",
        "BARE": "basicConstraints=CA:FALSE",
        "OTHER": "subjectAltName=DNS:other.test",
    }
    listeners = {
        name: pem(authority.sign(name, "/CN=localhost", extensions=own))
        for name, own in extensions.items()
    }
    listeners["STRANGER"] = pem(authority.sign("STRANGER", "/CN=localhost", None, extensions=""))
    broker = add_listeners(prepare(), **listeners)
    broker.start()

    def refusal(listener, host, algorithm="https"):
        settings = {"security.protocol": "SSL", "ssl.endpoint.identification.algorithm": algorithm}
        settings |= pem(authority / "ca.crt", "truststore")
        file = broker.folder / "client.properties"
        file.write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
        done = run_doctor(broker.secure[listener].replace(HOST, host), "--command-config", file)
        return done.stdout + done.stderr if done.returncode == 2 else ""

    assert refusal("OLD", "localhost") == refusal("BARE", "localhost") == ""
    assert "does not name the host" in refusal("OLD", HOST)
    assert "does not name the host" in refusal("OTHER", "localhost")
    assert refusal("OTHER", "localhost", algorithm="") == ""
    assert "unknown CA" in refusal("STRANGER", "localhost", algorithm="")

"""Key stores and trust stores: their formats, their errors, and their replacement."""

import shutil
import stat
import subprocess

import pytest

from authority import ISSUER, LEAF, Authority, add_listeners, admits, dial, pem, shown
from client import eventually
from clinic import command_of, findings, sees, sees_go
from cluster import HOST, ringway_binary
from harness import is_served
from security import STORE_PASSWORD

KEY_PASSWORD, WRONG_PASSWORD = "key-secret", "wrong-secret"
INVALID_REQUEST = 42


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    made = Authority(tmp_path_factory.mktemp("certificates"))
    made.sign("middle", "/CN=middle", extensions=ISSUER)
    for name in ("broker", "renewed"):
        made.sign(name, issuer="middle")
    made.sign("app", "/CN=app")
    made.pkcs12("broker")
    made.jks("broker", KEY_PASSWORD)
    encrypt = f"openssl pkcs8 -topk8 -in broker.key -passout pass:{KEY_PASSWORD}"
    for name, cipher in {"aes": "-v2 aes256", "des": "-v1 PBE-SHA1-3DES"}.items():
        made.run(f"{encrypt} {cipher} -out {name}.key")
        made.join(f"{name}.pem", "broker.crt", f"{name}.key")
    return made


def binary(path, store="keystore", password=STORE_PASSWORD):
    return {f"ssl.{store}.location": path, f"ssl.{store}.password": password}


def inline(authority, key, chain):
    """With spaces for line ends, as a properties file's continued lines leave them."""
    key, chain = (" ".join((authority / file).read_text().split()) for file in (key, chain))
    return {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.key": key,
        "ssl.keystore.certificate.chain": chain,
    }


def alter(broker, changes, **fields):
    configs = [
        {"name": f"listener.name.tls.{key}", "config_operation": 0, "value": str(value)}
        for key, value in changes.items()
    ]
    resource = {"resource_type": 4, "resource_name": "1", "configs": configs}
    reply = broker.connect().call("IncrementalAlterConfigs", 1, resources=[resource], **fields)
    return reply.responses[0]


def test_every_kind_of_key_store_gives_its_whole_chain(prepare, authority):
    authority.sign("rsa", key="rsa:2048")
    authority.sign("p384", key="ec -pkeyopt ec_paramgen_curve:P-384")
    authority.sign("edwards", key="ed25519")
    authority.run("openssl rsa -traditional -in rsa.key -out pkcs1.key")
    authority.run("openssl ec -in broker.key -out sec1.key")
    key_password = {"ssl.key.password": KEY_PASSWORD}
    listeners = {
        "PKCS1": inline(authority, "pkcs1.key", "rsa.crt"),
        "SEC1": inline(authority, "sec1.key", "broker.crt"),
        "P384": pem(authority / "p384.pem"),
        "EDWARDS": pem(authority / "edwards.pem"),
        "AES": pem(authority / "aes.pem") | key_password,
        "DES": pem(authority / "des.pem") | key_password,
        "AS_JKS": binary(authority / "broker.p12"),
        "LEGACY": binary(authority.pkcs12("renewed", "-legacy")),
        "JKS": binary(authority / "broker.jks") | key_password,
        "AS_PKCS12": binary(authority / "broker.jks")
        | key_password
        | {"ssl.keystore.type": "PKCS12"},
    }
    broker = add_listeners(prepare(), **listeners)
    broker.start()
    assert [name for name in listeners if not admits(broker, name, authority.context())] == []


def test_keytools_own_ec_key_and_a_version_1_certificate_are_served(prepare, authority):
    authority.keytool(
        f"-genkeypair -keyalg EC -dname CN=own -ext san=ip:{HOST} -keystore own.p12 "
        f"-storetype PKCS12 -storepass {STORE_PASSWORD}"
    )
    old = pem(authority.sign("old", extensions=""))
    broker = add_listeners(prepare(), OWN=binary(authority / "own.p12"), OLD=old)
    broker.start()
    assert b"own" in shown(broker, "OWN")
    assert shown(broker, "OLD") == authority.encoded("old")


def test_every_kind_of_trust_store_admits_only_its_own(prepare, authority):
    authority.sign("stranger", "/CN=app", issuer=None)
    authority.run(
        f"openssl pkcs12 -export -nokeys -in ca.crt -out bare.p12 -passout pass:{STORE_PASSWORD}"
    )
    text = (authority / "ca.crt").read_text().replace("\n", "")
    stores = {
        "JKS": {"ssl.truststore.location": authority.truststore("JKS")},
        "KEYTOOL": binary(authority.truststore("PKCS12"), "truststore"),
        "OPENSSL": binary(authority / "bare.p12", "truststore"),
        "INLINE": {"ssl.truststore.type": "PEM", "ssl.truststore.certificates": text},
        "SYSTEM": {},
    }
    shared = pem(authority / "broker.pem") | {"ssl.client.auth": "required"}
    broker = prepare(shared)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SSL_CERT_FILE", str(authority / "ca.crt"))
        add_listeners(broker, **stores).start()
    for name in stores:
        assert admits(broker, name, authority.context("app")), name
        assert not admits(broker, name, authority.context("stranger")), name
    assert len(broker.wait_for_line("admits the certificates of every public CA")) == 1


def test_a_store_that_cannot_work_is_refused_by_its_key_and_without_secrets(prepare, authority):
    jks, pkcs12, good = (
        authority / "broker.jks",
        authority / "broker.p12",
        pem(authority / "broker.pem"),
    )
    (authority / "cut.jks").write_bytes(jks.read_bytes()[:200])
    for own, words in [
        ({}, "ssl.keystore.location is not set"),
        (pem(authority / "missing.pem"), 'missing.pem" cannot be read'),
        (pem(authority.folder), "it is not a file"),
        (pem(jks), "try: listener.name.tls.ssl.keystore.type=JKS"),
        (pem(pkcs12), "try: listener.name.tls.ssl.keystore.type=PKCS12"),
        (binary(authority / "broker.pem"), "is neither JKS nor PKCS12"),
        (binary(authority / "cut.jks"), "cannot be read as JKS"),
        (binary(jks, password=WRONG_PASSWORD), "tls.ssl.keystore.password is not the password"),
        (binary(pkcs12, password=WRONG_PASSWORD), "tls.ssl.keystore.password is not the password"),
        (binary(jks), "ssl.key.password is not set"),
        (
            pem(authority / "aes.pem") | {"ssl.key.password": WRONG_PASSWORD},
            "key.password is not the",
        ),
        (pem(authority / "ca.crt"), "holds no private key"),
        (
            inline(authority, "app.key", "broker.crt"),
            "tls.ssl.keystore.key holds a key that does not",
        ),
        (good | pem(authority / "app.key", "truststore"), "holds no certificate"),
        (good | {"ssl.cipher.suites": "TLS_RSA_WITH_AES_128_CBC_SHA"}, "ssl.cipher.suites has no"),
        (good | {"ssl.principal.mapping.rules": "RULE:CN"}, "ssl.principal.mapping.rules has"),
    ]:
        broker = add_listeners(prepare(), TLS=own)
        flags = [f"--set={key}={value}" for key, value in broker.settings.items()]
        for command in ("check", "start"):
            done = subprocess.run(
                [ringway_binary(), command, *flags],
                cwd=broker.folder,
                capture_output=True,
                text=True,
                timeout=60,
                check=False,
            )
            assert (done.returncode, words in done.stderr) == (2, True), done.stderr
            assert "-secret" not in done.stdout + done.stderr
            assert "PRIVATE KEY" not in done.stdout + done.stderr


def test_a_changed_file_is_taken_and_a_bad_one_is_not(prepare, authority):
    broker = prepare()
    keys = shutil.copy(authority / "broker.pem", broker.folder)
    roots = shutil.copy(authority / "ca.crt", broker.folder)
    add_listeners(
        broker, TLS=pem(keys) | pem(roots, "truststore") | {"ssl.client.auth": "requested"}
    ).start()
    earlier = dial(broker, "TLS", authority.context("app"))
    shutil.copy(authority / "renewed.pem", keys)
    eventually(lambda: shown(broker, "TLS") == authority.encoded("renewed"))

    for bad, words in [("broker.crt", "holds no private key"), ("app.pem", "ssl.allow.dn.changes")]:
        shutil.copy(authority / bad, keys)
        assert "keeps its old certificates" in broker.wait_for_line(words)[0]
        assert shown(broker, "TLS") == authority.encoded("renewed")

    shutil.copy(authority / "broker.pem", keys)
    shutil.copy(authority / "middle.crt", roots)
    eventually(lambda: not admits(broker, "TLS", authority.context("app")))
    assert is_served(earlier)


def test_a_store_that_is_set_while_running_is_checked_first_and_kept_private(prepare, authority):
    broker = prepare()
    keys = shutil.copy(authority / "renewed.pem", broker.folder)
    add_listeners(broker, TLS=pem(keys)).start()
    nameless = authority.sign("nameless", extensions="basicConstraints=CA:FALSE")
    pkcs12 = binary(authority / "broker.p12") | {"ssl.keystore.type": "PKCS12"}
    for changes, words in [
        (pem(authority / "missing.pem"), "cannot be read"),
        (pem(authority / "app.pem"), "ssl.allow.dn.changes"),
        (pem(nameless), "ssl.allow.san.changes"),
        (pkcs12 | {"ssl.keystore.password": WRONG_PASSWORD}, "is not the password"),
    ]:
        answer = alter(broker, changes)
        assert (answer.error_code, words in answer.error_message) == (INVALID_REQUEST, True), answer
        assert WRONG_PASSWORD not in answer.error_message

    assert alter(broker, pem(keys)).error_code == 0
    shutil.copy(authority / "app.pem", keys)
    assert alter(broker, pem(keys)).error_code == INVALID_REQUEST
    assert shown(broker, "TLS") == authority.encoded("renewed")
    assert alter(broker, pkcs12).error_code == 0
    eventually(lambda: shown(broker, "TLS") == authority.encoded("broker"))
    assert "-secret" not in broker.output()

    (journal,) = broker.data.rglob("metadata.log")
    assert stat.S_IMODE(journal.stat().st_mode) == 0o600
    broker.kill()
    journal.chmod(0o644)
    broker.restart()
    assert shown(broker, "TLS") == authority.encoded("broker")
    assert stat.S_IMODE(journal.stat().st_mode) == 0o600


def test_the_inter_broker_listener_takes_no_certificate_that_its_peers_would_refuse(
    prepare, authority
):
    settings = {"inter.broker.listener.name": "TLS", "ssl.allow.dn.changes": "true"}
    own = pem(authority / "broker.pem") | pem(authority / "ca.crt", "truststore")
    broker = add_listeners(prepare(settings), TLS=own | {"ssl.client.auth": "required"})
    broker.start()
    foreign = authority.sign("foreign", issuer=None)
    for_servers = authority.sign("for-servers", extensions=f"{LEAF}\nextendedKeyUsage=serverAuth")
    for changes in [pem(foreign), pem(for_servers), pem(foreign) | pem(foreign, "truststore")]:
        assert "would cut this node off" in alter(broker, changes).error_message
    assert alter(broker, pem(authority / "app.pem")).error_code == 0


def test_the_doctor_sees_an_expiring_certificate_until_it_is_replaced(prepare, authority):
    broker = prepare()
    keys = shutil.copy(authority.sign("ending", days=2), broker.folder)
    add_listeners(broker, TLS=pem(keys), SOUND=pem(authority / "broker.pem")).start()
    finding = sees(broker.address, "certificate-expiring", "CN=broker", "listener TLS")
    assert finding["severity"] == "critical"
    assert "SOUND" not in str(findings(broker.address))
    shutil.copy(authority / "renewed.pem", broker.folder / "RENEWED_STORE")
    subprocess.run(command_of(finding), shell=True, cwd=broker.folder, check=True)
    sees_go(broker.address, "certificate-expiring")

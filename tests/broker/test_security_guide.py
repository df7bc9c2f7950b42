"""The set-up in docs/security.md, run as it is written, and the commands and HTTP against it."""

import base64
import http.client
import json
import os
import re
import signal
import socket
import ssl
import subprocess
from pathlib import Path

import pytest

from client import eventually
from cluster import free_port, kafka_home, ringway_binary
from tools import QUICK_JVM

GUIDE = Path(__file__).resolve().parents[2] / "docs/security.md"


class Setup:
    """Only the ports are changed. `printed` is what the last block printed."""

    def __init__(self, folder):
        section = GUIDE.read_text().split("## A set-up to copy")[1].split("\n## ")[0]
        self.folder, self.ports = folder, {kind: [0] for kind in ("92", "93", "94")}
        for kind, ports in self.ports.items():
            ports += [free_port() for _ in range(3)]
            section = re.sub(rf":9(\d|\$\{{n\}}){kind}\b", rf":${{ports_{kind}[\1]}}", section)
        arrays = [f"ports_{k}=({' '.join(map(str, v))})\n" for k, v in self.ports.items()]
        blocks = re.findall(r"```sh\n(.*?)```", section, re.DOTALL)
        self.blocks = ["".join(["set -e\n", *arrays, block]) for block in blocks]
        (folder / "ringway").symlink_to(ringway_binary())
        path = f"{folder}:{kafka_home() / 'bin'}:{os.environ['PATH']}"
        environment = {**os.environ, **QUICK_JVM, "PATH": path, "no_proxy": "*"}
        self.options = {"cwd": folder, "env": environment | {"KAFKA_RINGWAY_SHARDS": "1"}}
        self.bootstrap = f"localhost:{self.ports['92'][1]}"

    def run(self, *command):
        return subprocess.run(command, capture_output=True, text=True, timeout=200, **self.options)

    def read(self, name):
        return (self.folder / name).read_text().strip()

    def logs(self):
        return "".join(log.read_text() for log in self.folder.glob("node-*.log"))

    def ringway(self, command, settings, address=None):
        (self.folder / "own.properties").write_text(settings)
        target = ["--bootstrap-server", address or self.bootstrap]
        return self.run("ringway", *command.split(), *target, "--command-config", "own.properties")

    def get(self, path, authorization=None):
        context = ssl.create_default_context(cafile=self.folder / "ca.crt")
        # Newer Pythons also want a key usage on the authority.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        connection = http.client.HTTPSConnection("localhost", self.ports["94"][1], context=context)
        headers = {"Authorization": authorization} if authorization else {}
        connection.request("GET", path, headers=headers)
        with connection.getresponse() as response:
            response.text = response.read().decode()
            return response


@pytest.fixture(scope="module")
def setup(tmp_path_factory):
    setup = Setup(tmp_path_factory.mktemp("guide"))
    *preparation, use = setup.blocks
    # The nodes outlive this shell, in its process group.
    shell = subprocess.Popen(["bash", "-c", "".join(preparation)], process_group=0, **setup.options)
    try:
        assert shell.wait(60) == 0
        eventually(lambda: setup.logs().count("ready in") == 3, 60)
        done = setup.run("bash", "-c", use)
        assert done.returncode == 0, done.stdout + done.stderr
        setup.printed = done.stdout
        yield setup
    finally:
        print(setup.logs())
        os.killpg(shell.pid, signal.SIGKILL)


def test_the_guide_ends_with_a_stored_record_a_healthy_cluster_and_metrics(setup):
    for expected in ["orders:0:1", "no findings on 3 nodes", "# TYPE kafka_server_"]:
        assert expected in setup.printed


def test_no_secret_is_shown(setup):
    shown = setup.logs() + setup.run("ringway", "check", "node-1.properties").stdout
    assert "ringway.http.token = [hidden]" in shown
    for name in ["node", "admin", "alice", "http"]:
        assert setup.read(f"{name}.secret") not in shown + setup.printed


def test_the_doctor_names_the_step_that_failed_and_what_to_pass(setup):
    admin, secret = setup.read("admin.properties"), setup.read("admin.secret")

    def failure(settings, address=None):
        done = setup.ringway("doctor --json", settings, address)
        (error,) = json.loads(done.stdout)["errors"]
        assert done.returncode == 2 and "--command-config" in error["advice"]
        assert secret not in done.stdout + done.stderr
        return f"{error['step']}: {error['cause']}"

    by_address = setup.bootstrap.replace("localhost", "127.0.0.1")
    assert re.match("tls: .*(speaks|answers in) TLS", failure(""))
    assert re.match("tls: .*unknown CA", failure("security.protocol=SSL"))
    assert re.match("tls: .*does not name the host", failure(admin, by_address))
    assert re.match("login: .*PLAIN or SCRAM-SHA-512", failure(admin + "\nsecurity.protocol=SSL"))
    assert re.match("login: .*password", failure(admin.replace(secret, secret + "0")))
    assert re.match("authorization: .*on the cluster", failure(setup.read("alice.properties")))


def test_the_doctors_commands_carry_the_settings(setup):
    size = "size partitions --target 1MB/s --duration 100ms"
    refused = setup.ringway(size, setup.read("alice.properties"))
    assert refused.returncode == 1 and "the authorization step failed" in refused.stderr
    report = setup.ringway("doctor", setup.read("admin.properties")).stdout
    tool = f"kafka-acls.sh --bootstrap-server {setup.bootstrap} --command-config own.properties"
    assert f"{tool} --add --allow-principal User:alice" in report


def test_size_measures_a_secured_cluster(setup):
    done = setup.ringway(
        "size partitions --target 1MB/s --duration 100ms", setup.read("admin.properties")
    )
    assert done.returncode == 0 and "replication factor 3" in done.stdout, done.stderr


def test_only_the_probes_answer_without_the_token(setup):
    token = setup.read("http.secret")
    basic = "Basic " + base64.b64encode(f"anyone:{token}".encode()).decode()
    assert [setup.get(path).text for path in ["/health", "/ready"]] == ["healthy\n", "ready\n"]
    for path in ["/", "/status.js", "/status.json", "/metrics"]:
        offers = [None, f"Bearer {token[:-1]}", f"Bearer {token}", basic]
        assert [setup.get(path, offer).status for offer in offers] == [401, 401, 200, 200]
    assert setup.get("/").getheader("WWW-Authenticate").startswith("Basic ")


def test_the_http_listener_answers_nothing_in_the_clear(setup):
    with socket.create_connection(("localhost", setup.ports["94"][1]), 60) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\n\r\n")
        assert b"healthy" not in connection.makefile("rb").read()

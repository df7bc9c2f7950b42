"""What scripts/package builds runs outside the checkout, as an ordinary user, and tells systemd."""

import gzip
import os
import socket
import subprocess
from pathlib import Path

import pytest

from harness import as_ordinary_user, values
from records import build_batch

SCRIPT = Path(__file__).parents[2] / "scripts/package"


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    return output_of(SCRIPT, tmp_path_factory.mktemp("packages")).split()


def assert_serves(broker, prefix):
    as_ordinary_user(broker).binary = prefix / "bin/ringway"
    client = broker.restart()
    topic = client.create_topic()
    assert client.produce(topic, build_batch([b"installed"])).error_code == 0
    broker.stop()
    assert values(broker.restart(), topic) == [b"installed"]


def test_the_tarball_serves_and_has_its_manual_and_completions(packages, prepare):
    broker = prepare()
    output_of("tar", "-xf", packages[0], "-C", broker.folder)
    (prefix,) = broker.folder.glob("ringway-*-linux")
    assert_serves(broker, prefix)
    pages = prefix / "share/man/man1"
    assert b"verify" in gzip.decompress((pages / "ringway.1.gz").read_bytes())
    assert b"CONFIG" in gzip.decompress((pages / "ringway-start.1.gz").read_bytes())
    ask = 'source "$0"; COMP_WORDS=(ringway doc) COMP_CWORD=1; _ringway ringway doc ringway'
    script = prefix / "share/bash-completion/completions/ringway"
    assert output_of("bash", "-c", ask + '; echo "${COMPREPLY[@]}"', script) == "doctor\n"


def test_the_deb_serves_and_its_settings_are_sound(packages, prepare):
    if len(packages) < 2:
        pytest.skip("only dpkg-deb can build a .deb")
    broker = prepare()
    root = broker.folder / "root"
    output_of("dpkg-deb", "--extract", packages[1], root)
    assert_serves(broker, root / "usr")
    settings = output_of(broker.binary, "check", root / "etc/ringway/server.properties")
    assert "log.dirs = /var/lib/ringway/data" in settings


def test_a_supervisor_hears_when_the_node_serves_and_when_it_stops(prepare, monkeypatch):
    broker = prepare()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as supervisor:
        supervisor.bind(address := os.fspath(broker.folder / "notify"))
        supervisor.settimeout(60)
        monkeypatch.setenv("NOTIFY_SOCKET", address)
        broker.launch()
        assert supervisor.recv(100) == b"READY=1\n"
        assert "ready in" in broker.output()
        broker.stop()
        assert supervisor.recv(100) == b"STOPPING=1\n"

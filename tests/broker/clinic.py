"""What the doctor's tests share: patients, loads, and following the advice as it is printed."""

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest

from client import Client
from cluster import Cluster, kafka_home, ringway_binary
from delay_line import FAR
from harness import Broker, produce_fields
from namespaces import leave_for_new_namespace
from three_nodes import Trio

PATIENCE_S = 90
LOAD_MAX_S = 200
SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)
    return function


def produce(clinic, client, topic, batch, partitions=(0,), acks=-1, **pace):
    fields = produce_fields(topic, [(index, batch) for index in partitions])
    return clinic.replay(client, "Produce", 9, **pace, **{**fields, "acks": acks})


def far_broker(clinic, settings):
    clinic.move_far_away(80)
    broker = clinic.prepare(settings)
    broker.settings["listeners"] = f"PLAINTEXT://:{broker.port}"
    broker.settings["advertised.listeners"] = f"PLAINTEXT://{broker.address}"
    broker.start()
    return broker


def far_trio(clinic, round_trip_ms, settings):
    """Three nodes that replicate over a long path, and soon drop a follower that lags."""
    clinic.move_far_away(round_trip_ms)
    far = {
        "listeners": lambda n: f"PLAINTEXT://:{n.port},CONTROLLER://127.0.0.1:{n.controller_port}",
        "advertised.listeners": lambda node: f"PLAINTEXT://{FAR}:{node.port}",
        "ringway.shards": 1,
        "replica.lag.time.max.ms": 1000,
    }
    return Trio(clinic.enter_context(Cluster("ringway", 3, far | settings)))


def run_doctor(address, *arguments):
    command = [ringway_binary(), "doctor", "--bootstrap-server", address, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)


def findings(address):
    result = run_doctor(address, "--json")
    assert result.returncode in (0, 1), result.stderr
    found = json.loads(result.stdout)["findings"]
    assert result.returncode == bool(found)
    assert all(set(one) == {"id", "severity", "node", "evidence", "advice"} for one in found)
    return found


def matching(found, id, words):
    texts = [(one, one["evidence"] + one["advice"]) for one in found if one["id"] == id]
    return [one for one, text in texts if all(word in text for word in words)]


def watch(address, is_done):
    deadline = time.monotonic() + PATIENCE_S
    while not is_done(found := findings(address)):
        assert time.monotonic() < deadline, json.dumps(found, indent=1)
        time.sleep(0.3)
    return found


def sees(address, id, *words):
    """Waits for a finding whose text has all the words."""
    found = watch(address, lambda found: matching(found, id, words))
    print(json.dumps(finding := matching(found, id, words)[0], indent=1))
    return finding


def sees_go(address, id, *words):
    watch(address, lambda found: not matching(found, id, words))


def command_of(finding):
    return finding["advice"].splitlines()[-1]


def run_advice(finding):
    """Runs the command as an operator would, with Apache's tools on the path."""
    environment = {**os.environ, "PATH": f"{kafka_home() / 'bin'}:{os.environ['PATH']}"}
    subprocess.run(["bash", "-ec", command_of(finding)], env=environment, check=True, timeout=120)


def settings_of(finding):
    """The settings in a `ringway start` command, or those for a client."""
    words = shlex.split(command_of(finding))
    return dict(word.split("=", 1) for word in words if re.match(r"[a-z.]+=", word))


def restart_as_advised(broker, finding):
    broker.kill()
    return broker.restart(settings_of(finding))


class Clinic(contextlib.ExitStack):
    """Everything that one scenario starts, to be ended in reverse."""

    def prepare(self, settings=None, limits=None):
        folder = Path(tempfile.mkdtemp(prefix="ringway-test-")).resolve()
        self.callback(shutil.rmtree, folder)
        broker = Broker(folder, {"ringway.shards": 2, **(settings or {})}, limits)
        self.callback(broker.hang_up)
        self.callback(broker.kill)
        return broker

    def start(self, settings=None, limits=None):
        broker = self.prepare(settings, limits)
        broker.start()
        return broker

    def connect(self, address, client_id="test"):
        client = Client(address, client_id)
        client.socket.settimeout(PATIENCE_S)
        self.callback(client.close)
        return client

    def repeat(self, step, pause_s=0):
        """Runs `step` again and again in the background. Gives the function that stops it."""
        stopping, deadline = threading.Event(), time.monotonic() + LOAD_MAX_S

        def run():
            with contextlib.suppress(ConnectionError):
                while not stopping.wait(pause_s) and time.monotonic() < deadline:
                    step()

        def stop():
            stopping.set()
            thread.join()

        (thread := threading.Thread(target=run)).start()
        self.callback(stop)
        return stop

    def replay(self, client, api, version, times=1, pause_s=0, **fields):
        """Repeats a ready-made request, `times` at once, so that the client takes little CPU.

        Without a pause, a second set is always on its way, so the broker never waits for the test.
        """
        frames = client.frame(api, version, **fields) * times
        if times > 1 and not pause_s:
            client.socket.sendall(frames)

        def step():
            client.socket.sendall(frames)
            size = len(client.receive_frame()) + 4
            client._read(size * (times - 1))

        return self.repeat(step, pause_s)

    def move_far_away(self, round_trip_ms):
        """Moves this thread, and all that it starts, to a network namespace with a long path."""
        if not leave_for_new_namespace():
            pytest.skip("only root can make a network namespace")
        command = [sys.executable, Path(__file__).with_name("delay_line.py"), str(round_trip_ms)]
        line = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.enter_context(line).stdout.readline() == b"ready\n"

    def limit_writes(self, broker, bytes_per_second):
        """Puts the broker in a control group that may write only so fast. Gives what lifts that."""
        device, groups = broker.folder.stat().st_dev, Path("/sys/fs/cgroup")
        disk, is_old = f"{os.major(device)}:{os.minor(device)}", (groups / "blkio").is_dir()
        group = (groups / "blkio" if is_old else groups) / broker.folder.name

        def limit(rate):
            if is_old:
                (group / "blkio.throttle.write_bps_device").write_text(f"{disk} {rate or 0}")
            else:
                (group / "io.max").write_text(f"{disk} wbps={rate or 'max'}")

        try:
            group.mkdir()
            self.callback(group.rmdir)
            limit(bytes_per_second)
        except OSError as error:
            pytest.skip(f"no control group can limit this disk: {error}")
        self.callback(broker.kill)
        self.callback(limit, None)
        (group / "cgroup.procs").write_text(str(broker.pid))
        return lambda: limit(None)

    def start_on_small_disk(self, size_mib, settings):
        """A broker whose working folder is a tmpfs, in a mount namespace of its own."""
        if subprocess.run(["unshare", "--mount", "true"], check=False).returncode != 0:
            pytest.skip("only root can make a mount namespace")
        broker = self.prepare({"log.dirs": "disk/data", **settings})
        (broker.folder / "disk").mkdir()
        inside = f'mount -t tmpfs -o size={size_mib}m small disk && exec "$0" "$@"'
        command = shlex.join(["unshare", "--mount", "sh", "-c", inside, broker.binary])
        wrapper = broker.folder / "on-small-disk"
        # A file that this process wrote could still be open in a child that another thread forked.
        script = f'#!/bin/sh\nexec {command} "$@"\n'.encode()
        subprocess.run(["install", "/dev/stdin", wrapper], input=script, check=True)
        broker.binary = str(wrapper)
        broker.start()
        return broker

"""Records a node at work, and starts others on what a power cut may leave at each of its steps."""

import contextlib
import math
import shutil
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from cluster import HOST
from harness import Broker
from recording_mount import RecordingMount, mounted
from volatile_disk import Disk, Make, Sync, SyncAll, write_tree
from witness import Witness

SETTINGS = {
    "ringway.shards": 1,
    "ringway.http.listener": "",
    "ringway.log.scrub.bytes.per.second": 0,
    "auto.create.topics.enable": "false",
    "transaction.partition.verification.enable": "false",
    "log.retention.ms": -1,
}
VOTERS, PEER = "controller.quorum.voters", 2
# Nothing may change a log while it is audited.
AT_REST = {"log.cleaner.enable": "false", "log.initial.task.delay.ms": 3_600_000}
# The checkpoint may know the end of a log that was never synced, whose folder is then missed.
NEVER_SYNCED = "is gone, and there is no other replica"


class Cut(NamedTuple):
    """A moment in a trace. `disk` is good only until the next one is asked for."""

    place: int
    disk: Disk
    promises: dict
    next_step: str


class Bench:
    """Where nodes run. `folder` is in memory, so a sync there costs nothing."""

    def __init__(self, folder, block_device):
        self.folder, self.block_device = folder, block_device
        self.audits = 0

    @contextlib.contextmanager
    def node(self, settings):
        """Its log folders are in the folder `disk`, beside its output."""
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        node = Broker(folder, SETTINGS | {"log.dirs": "disk/a"} | settings)
        if "controller" in settings.get("process.roles", ""):
            node.settings["listeners"] += f",CONTROLLER://{HOST}:{node.controller_port}"
            node.settings |= {"node.id": 1, VOTERS: f"1@{HOST}:{node.controller_port}"}
        node.disk = folder / "disk"
        node.disk.mkdir()
        try:
            yield node
        finally:
            node.kill()
            node.hang_up()
            shutil.rmtree(folder)

    @contextlib.contextmanager
    def recording(self, settings, disk=None, promises=None):
        with self.node(settings) as node:
            recording = Recording(node, settings, disk or Disk(), promises or {})
            with recording.mount.at(node.disk, self.block_device), explained(node):
                try:
                    yield recording
                finally:
                    node.kill()

    def cut(self, recording, places, random):
        """Audits one of the folders that a power cut may leave at each of the places."""
        seen = set()
        for cut in recording.cuts(places):
            tree = cut.disk.after_cut(random)
            # The trace keeps every dict of promises alive, so their ids differ.
            if (case := (hash(repr(tree)), id(cut.promises))) not in seen:
                seen.add(case)
                with evidence(cut, tree):
                    self.audit(recording.settings, tree, cut.promises)

    def cut_twice(self, recording, places, second_cuts, random):
        """A power cut or a kill at each of the places, and then cuts in and after the recovery."""
        for cut in recording.cuts(places):
            is_power_cut = random.random() < 0.7
            disk = Disk(cut.disk.after_cut(random)) if is_power_cut else cut.disk
            with evidence(cut, disk.cached()):
                resumed = self.resume(recording.settings, disk, cut.promises, is_power_cut)
                during = resumed.sample(second_cuts, random, until=resumed.ready_at)
                self.cut(resumed, during + resumed.sample(second_cuts, random), random)

    def audit(self, settings, tree, promises):
        """Starts a node on `tree`, and holds it to `promises`."""
        self.audits += 1
        with self.node(settings | AT_REST) as node, explained(node):
            write_tree(tree, node.disk)
            verify(node)
            witness = Witness([], promises)
            witness.client = node.restart()
            audit_alone(node, witness, is_durable=True)
            stop(node)
            verify(node)

    def resume(self, settings, disk, promises, is_durable):
        """Records a node that recovers `disk`, passes the audit and goes on writing."""
        with self.recording(settings | AT_REST, disk, promises) as recording:
            recording.start()
            audit_alone(recording.node, recording.witness, is_durable)
            for name in promises:
                if recording.witness[name]:
                    recording.witness.write(name, 3, key=b"later")
            recording.stop()
        return recording


@contextlib.contextmanager
def open_bench():
    with (
        tempfile.TemporaryDirectory(prefix="ringway-test-") as name,
        # A small one, since each node takes a share of it as ballast.
        mounted("tmpfs", "tmpfs", folder := Path(name).resolve(), "size=32m"),
    ):
        (folder / "device").write_bytes(bytes(4096))
        attach = ["losetup", "--find", "--show", folder / "device"]
        device = subprocess.check_output(attach, text=True).strip()
        with open(device):
            # It stays for as long as it is open, and so cannot outlive this process.
            subprocess.run(["losetup", "--detach", device], check=True)
            yield Bench(folder, device)


class Recording:
    """`trace` has the steps on the disk, and between them the promises as they change."""

    def __init__(self, node, settings, disk, promises):
        self.node, self.settings = node, settings
        self.initial, self.trace = disk.copy(), [promises]
        self.mount = RecordingMount(disk.copy(), self.trace)
        self.witness = Witness(self.trace, promises)
        self.first_cut = self.ready_at = 0

    def start(self):
        self.witness.client = self.node.restart()
        self.ready_at = len(self.trace)
        assert "no direct I/O" not in self.node.output()

    def stop(self):
        stop(self.node)
        self.witness.note_all_synced()

    def cut_from_here(self):
        """What came before only set the scene."""
        self.first_cut = len(self.trace)

    def names_in(self, *path):
        with self.mount.lock:
            tree = self.mount.disk.cached()
        for name in path:
            tree = tree.get(name, {})
        return list(tree)

    def places(self):
        """Every place at which the power can go: before each step, and at the end."""
        steps = enumerate(self.trace[self.first_cut :], self.first_cut)
        return [at for at, step in steps if not isinstance(step, dict | Make)] + [len(self.trace)]

    def places_before_syncs(self):
        """Whatever a cut can leave, a cut just before the next sync can leave too."""
        *places, end = self.places()
        return [at for at in places if isinstance(self.trace[at], Sync | SyncAll)] + [end]

    def sample(self, count, random, until=math.inf):
        """Places before syncs, some more than once. Those with much to lose are likelier."""
        places = [place for place in self.places_before_syncs() if place < until]
        weights = [1 + cut.disk.unsynced_count() ** 2 for cut in self.cuts(places)]
        return random.choices(places, weights, k=count)

    def cuts(self, places, ignores=lambda step: False):
        """`ignores` is given a step in words, and says whether to act as if it was never taken."""
        disk, counts = self.initial.copy(), Counter(places)
        for place, step in enumerate(self.trace):
            if isinstance(step, dict):
                promises = step
                continue
            words = disk.describe(step)
            yield from [Cut(place, disk, promises, words)] * counts[place]
            if not ignores(words):
                disk.apply(step)
        yield from [Cut(len(self.trace), disk, promises, "the end")] * counts[len(self.trace)]


def audit_alone(node, witness, is_durable):
    if VOTERS in node.settings:
        witness.client.call("UnregisterBroker", 0, broker_id=PEER)
    witness.audit(is_durable)


def stop(node):
    node.stop()
    assert node.process.returncode == 0, "it did not stop cleanly"
    complaints = [line for line in node.complaints() if NEVER_SYNCED not in line]
    alarms = [line for line in complaints if " ERROR " in line or "had been synced" in line]
    assert not alarms, alarms[0]


def verify(node):
    """A power cut is not damage, either before the next start or after it."""
    if folders := [identity.parent for identity in node.disk.glob("*/ringway.identity")]:
        done = subprocess.run([node.binary, "verify", *folders], capture_output=True, text=True)
        said = [it for it in (done.stdout + done.stderr).splitlines() if not it.startswith("note:")]
        assert done.returncode == 0, f"ringway verify: {said}"


@contextlib.contextmanager
def explained(node):
    try:
        yield
    except Exception as error:
        error.add_note(node.output()[-3000:] if node.log.exists() else "It had not started.")
        raise


@contextlib.contextmanager
def evidence(cut, tree):
    """No two recordings are alike, so a failure keeps the folders that caused it."""
    try:
        yield
    except Exception as error:
        kept = Path(tempfile.mkdtemp(prefix="ringway-power-cut-"))
        write_tree(tree, kept)
        error.add_note(f"The promises were {cut.promises}")
        error.add_note(f"The cut came before {cut.next_step}, and left what is now in {kept}.")
        raise

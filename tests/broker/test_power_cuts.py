"""What was synced survives a power cut, what remains is a prefix, and the node always starts.

Each test cuts at a sample of its scenario's steps. POWER_CUTS=3 cuts three times at every step.
"""

import os
import re
from random import Random

import pytest

from harness import IO_MODES, KIB
from power_scenarios import SCENARIOS
from volatile_disk import Disk

CUTS_PER_STEP = int(os.environ.get("POWER_CUTS", "0"))
CUTS, RECOVERIES, CUTS_PER_RECOVERY = 45, 5, 2


def record(bench, name, io_mode):
    work, settings, _ = SCENARIOS[name]
    with bench.recording(settings | {"ringway.log.io.mode": io_mode}) as recording:
        work(recording, bench)
    return recording


@pytest.mark.timeout(0 if CUTS_PER_STEP else 300)
@pytest.mark.parametrize("io_mode", IO_MODES)
@pytest.mark.parametrize("name", SCENARIOS)
def test_a_node_keeps_its_promises_wherever_the_power_goes(bench, name, io_mode):
    recording, audits_before = record(bench, name, io_mode), bench.audits
    random, cost = Random(f"{name} {io_mode}"), SCENARIOS[name].cost
    places = recording.sample(CUTS // cost, random) + recording.places() * CUTS_PER_STEP
    bench.cut(recording, places, random)
    recoveries = recording.sample(RECOVERIES * (1 + 3 * CUTS_PER_STEP) // cost, random)
    bench.cut_twice(recording, recoveries, CUTS_PER_RECOVERY + CUTS_PER_STEP, random)
    audits = bench.audits - audits_before
    print(f"{len(recording.places())} steps, {len(recoveries)} recoveries, {audits} audits")


@pytest.mark.parametrize("io_mode", IO_MODES)
def test_batches_cut_beyond_a_hole_do_not_return_behind_the_one_that_fills_it(bench, io_mode):
    """A sample would seldom hit on the two cuts that this takes."""
    with bench.recording({"ringway.log.io.mode": io_mode}) as recording:
        recording.start()
        recording.witness.create("holed", {})
        recording.witness.write("holed", 6)
    tree, segment = recording.mount.disk.cached(), f"{0:020}.log"
    whole = tree["a"]["holed-0"][segment]
    # The hole reaches the end of what recovery reads at first.
    tree["a"]["holed-0"][segment] = whole[: 12 * KIB] + bytes(4 * KIB) + whole[16 * KIB :]

    resumed = bench.resume(recording.settings, Disk(tree), recording.witness.promises, True)
    cuts = resumed.cuts(resumed.places())
    beyond = f"a write of {4 * KIB} bytes at {16 * KIB} to {segment}"
    (filled,) = [cut.place for cut in cuts if cut.next_step == beyond]
    bench.cut(resumed, [filled] * 150, Random(0))


def test_segments_that_a_killed_truncation_removed_do_not_return_after_a_later_cut(bench):
    """A sample would seldom hit on the kill and the cut that this takes."""
    recording = record(bench, "truncation", "page-cache")

    def is_unsynced_removal(cut):
        return cut.next_step == "Sync of across-0" and len(logs_of(cut.disk.cached())) == 1

    def logs_of(tree):
        return [name for name in tree["a"]["across-0"] if name.endswith(".log")]

    kill = next(filter(is_unsynced_removal, recording.cuts(recording.places())))
    resumed = bench.resume(recording.settings, kill.disk, kill.promises, False)
    later = [place for place in resumed.places_before_syncs() if place >= resumed.ready_at]
    bench.cut(resumed, later * 4, Random(0))


@pytest.mark.parametrize(
    ("name", "missing_sync", "finding"),
    [
        ("metadata", r"Sync of metadata\.log", "it is gone|it is back|settings|another life"),
        ("metadata", r"Sync of metadata\.log\.new", "lacks its header"),
        ("metadata", r"Sync of \d+\.log", "but was synced up to"),
        ("metadata", r"Sync of kept-0", "but was synced up to"),
        ("appends", r"SyncAll.*", "damaged from offset"),
        ("deletions", r"Sync of \.ringway\.checkpoint\.new", r"ringway\.checkpoint"),
        ("compaction", r"Sync of \d+\.draft", "damaged from offset|are missing"),
    ],
)
def test_the_audit_notices_a_sync_that_is_left_out(bench, name, missing_sync, finding):
    recording, findings = record(bench, name, "page-cache"), []
    places = recording.places_before_syncs()
    for cut in recording.cuts(places, ignores=re.compile(missing_sync).fullmatch):
        try:
            bench.audit(recording.settings, cut.disk.synced(), cut.promises)
        except AssertionError as error:
            findings.append(str(error))
            if re.search(finding, findings[-1]):
                return
    pytest.fail(f"it found only {findings}")

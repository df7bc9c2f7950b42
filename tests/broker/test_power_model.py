"""The two halves of the power-cut tests that need no broker: the disk, and the judge."""

import uuid
from dataclasses import replace
from random import Random

import pytest

from promises import Entry, Found, Promise, breach
from transactions import ABORT, COMMIT
from volatile_disk import ROOT, SECTOR_BYTES, Disk, Make, Name, Resize, Sync, SyncAll, Write

# The inodes of a disk's first file, and of the next one that is made.
FILE, NEW = ROOT + 1, ROOT + 2


def sectors(letters):
    return b"".join(
        bytes(SECTOR_BYTES) if it == "." else it.encode() * SECTOR_BYTES for it in letters
    )


def letters(content):
    spelt = content[::SECTOR_BYTES].decode().replace("\0", ".")
    assert content == sectors(spelt), "a sector is written whole or not at all"
    return spelt


def outcomes(tree, *steps):
    """All that 2,000 cuts leave, each spelt as names and a letter for each sector."""
    disk = Disk({name: sectors(content) for name, content in tree.items()})
    for step in steps:
        disk.apply(step)

    def spell(tree):
        return " ".join(
            f"{name}({spell(it)})" if isinstance(it, dict) else f"{name}={letters(it)}"
            for name, it in tree.items()
        )

    found = {spell(disk.after_cut(Random(seed))) for seed in range(2000)}
    assert {spell(disk.synced()), spell(disk.cached())} <= found
    return found


def test_unsynced_writes_are_dropped_torn_and_reordered_and_synced_ones_stay():
    writes = [Write(FILE, SECTOR_BYTES, sectors("b")), Write(FILE, 2 * SECTOR_BYTES, sectors("cd"))]
    torn = {f"f=a{b}{c}{d}" for b in "b." for c in "c." for d in "d."}
    assert outcomes({"f": "a"}, *writes) == {"f=a", "f=ab", "f=a."} | torn
    assert outcomes({"f": "a"}, writes[0], Sync(FILE), writes[1]) == {"f=ab"} | {
        it for it in torn if it.startswith("f=ab")
    }
    assert outcomes({"f": "a"}, *writes, SyncAll()) == {"f=abcd"}


def test_an_unsynced_cut_may_leave_old_sectors_behind_new_ones():
    steps = [Resize(FILE, SECTOR_BYTES), Write(FILE, SECTOR_BYTES, sectors("x"))]
    assert {"f=abc", "f=axc", "f=ax", "f=a"} <= outcomes({"f": "abc"}, *steps)
    assert outcomes({"f": "abc"}, steps[0], Sync(FILE), steps[1]) == {"f=a", "f=a.", "f=ax"}


def test_a_write_that_shares_a_sector_spares_the_synced_bytes_in_it():
    disk = Disk({"f": b"old"})
    disk.apply(Write(FILE, 3, b"new"))
    found = {disk.after_cut(Random(seed))["f"] for seed in range(500)}
    assert found == {b"old", b"oldnew", b"old\0\0\0"}


def test_a_name_and_its_content_are_synced_apart():
    steps = [Make(NEW, False), Name(ROOT, {"g": NEW}), Write(NEW, 0, sectors("x"))]
    assert outcomes({"f": ""}, *steps, Sync(NEW)) == {"f=", "f= g=x"}
    assert outcomes({"f": ""}, *steps, Sync(ROOT)) == {"f= g=", "f= g=.", "f= g=x"}
    nested = [Make(NEW, True), Name(ROOT, {"d": NEW}), Make(NEW + 1, False)]
    assert outcomes({"f": ""}, *nested, Name(NEW, {"g": NEW + 1}), Sync(NEW)) == {"f=", "d(g=) f="}


def test_a_rename_is_atomic_and_follows_the_creation_of_its_file():
    steps = [Make(NEW, False), Name(ROOT, {"g": NEW}), Write(NEW, 0, sectors("x")), Sync(NEW)]
    rename = Name(ROOT, {"g": None, "f": NEW})
    assert outcomes({"f": "a"}, *steps, rename) == {"f=a", "f=a g=x", "f=x"}


def test_changes_of_different_names_are_reordered_except_in_a_new_folder():
    removals = [Name(ROOT, {"f": None}), Name(ROOT, {"g": None})]
    assert outcomes({"f": "", "g": ""}, *removals) == {"f= g=", "f=", "g=", ""}
    made = [Make(FILE, False), Name(ROOT, {"f": FILE}), Make(NEW, False), Name(ROOT, {"g": NEW})]
    assert outcomes({}, *made) == {"", "f=", "f= g="}


WRITTEN = (
    Entry(b"k", b"old", 9),
    Entry(b"k", b"new", 9),
    Entry(b"t", b"hidden", 9),
    Entry(b"t", None, 9),
    Entry(b"k", b"aborted", 1, is_transactional=True),
    Entry(None, None, 1, outcome=ABORT),
    Entry(b"k", b"open", 2, is_transactional=True),
    Entry(None, None, 2, outcome=COMMIT),
)
PLAIN = Promise({}, uuid.uuid4(), WRITTEN, synced_offset=2)
COMPACTED = replace(PLAIN, settings={"cleanup.policy": "compact"})


def found(promise, without=(), end=7, **changes):
    entries = {at: entry for at, entry in enumerate(WRITTEN[:end]) if at not in without}
    committed = [at for at in entries if at < 4]
    sound = Found(promise.settings, promise.id, 0, end, min(end, 6), entries, committed)
    return replace(sound, **changes)


@pytest.mark.parametrize(
    ("promise", "state", "complaint"),
    [
        (PLAIN, found(PLAIN), None),
        (PLAIN, found(PLAIN, end=2), None),
        (COMPACTED, found(COMPACTED, without=[0, 2, 3, 4, 5]), None),
        (None, None, None),
        (None, found(PLAIN), "it is back"),
        (PLAIN, None, "it is gone"),
        (PLAIN, found(PLAIN, id=uuid.uuid4()), "another life"),
        (PLAIN, found(COMPACTED), "its settings"),
        (PLAIN, found(PLAIN, end=1), "was synced up to 2"),
        (PLAIN, found(PLAIN, end=9), "only 8 records"),
        (PLAIN, found(PLAIN, start=1), "starts at 1"),
        (replace(PLAIN, start_min=1, start_max=1), found(PLAIN), "starts at 0"),
        (PLAIN, found(PLAIN, entries={1: WRITTEN[0]}), "[1] are not those"),
        (PLAIN, found(PLAIN, without=[3]), "[3] are missing"),
        (COMPACTED, found(COMPACTED, without=[1]), "[1] are missing"),
        (COMPACTED, found(COMPACTED, without=[3]), "[3] are missing"),
        (PLAIN, found(PLAIN, stable=7), "last stable offset"),
        (PLAIN, found(PLAIN, committed=[0, 1, 2, 3, 4]), "wrong about [4]"),
    ],
)
def test_the_judge_names_each_kind_of_breach(promise, state, complaint):
    verdict = breach(promise, state)
    assert verdict is None if complaint is None else complaint in verdict

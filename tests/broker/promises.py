"""What a node must hold after a power cut, and the comparison with what it does hold.

The promises are a dict from a topic's name to its *outcomes*, one of which must hold. There are
several while a request is under way, and None stands for the topic's absence.
"""

import uuid
from dataclasses import dataclass, field
from typing import NamedTuple

from transactions import ABORT


class Entry(NamedTuple):
    """A batch of one record, or a marker with its `outcome`."""

    key: bytes | None
    value: bytes | None
    producer: int
    epoch: int = 0
    sequence: int = 0
    timestamp: int = 0
    is_transactional: bool = False
    outcome: int | None = None


@dataclass(frozen=True)
class Promise:
    """A topic of one partition. An entry's offset is its place in `written`."""

    settings: dict[str, str]
    id: uuid.UUID | None = None
    written: tuple[Entry, ...] = field(default=(), repr=False)
    synced_offset: int = 0
    start_min: int = 0
    start_max: int = 0


@dataclass(frozen=True)
class Found:
    """What a node says of a topic."""

    settings: dict[str, str]
    id: uuid.UUID
    start: int
    end: int
    stable: int
    entries: dict[int, Entry] = field(repr=False)
    committed: list[int] = field(repr=False)


def settle(written):
    """The offsets of the records that no abort undoes, and where the first open transaction is."""
    undone, open_offsets = set(), {}
    for offset, entry in enumerate(written):
        if entry.outcome is not None:
            ended = open_offsets.pop(entry.producer, [])
            undone |= {offset, *(ended if entry.outcome == ABORT else [])}
        elif entry.is_transactional:
            open_offsets.setdefault(entry.producer, []).append(offset)
    stable = min((offsets[0] for offsets in open_offsets.values()), default=len(written))
    return [offset for offset in range(len(written)) if offset not in undone], stable


def needed_offsets(promise, found):
    """Those that neither the log's start nor compaction excuses."""
    offsets = range(found.start, found.end)
    if promise.settings.get("cleanup.policy") != "compact":
        return offsets
    written = promise.written[: found.end]
    standing, stable = settle(written)
    last = {written[offset].key: offset for offset in standing if offset < stable}
    shown_keys = {written[offset].key for offset in found.committed}
    # A tombstone may go only once all that it hides has gone.
    kept = {at for key, at in last.items() if written[at].value is not None or key in shown_keys}
    return [offset for offset in offsets if offset in kept or offset >= stable]


def breach(promise, found):
    """How `found` breaks `promise`, if it does. Either is None for a topic that does not exist."""
    if promise is None or found is None:
        return None if promise is found else "it is gone" if promise else "it is back"
    if promise.id not in (None, found.id):
        return "it is another life of the topic"
    if found.settings != promise.settings:
        return f"its settings are {found.settings}"
    if found.end < promise.synced_offset:
        return f"it ends at {found.end}, but was synced up to {promise.synced_offset}"
    if found.end > len(promise.written):
        return f"it ends at {found.end}, but only {len(promise.written)} records were written"
    # A log of which nothing was ever synced may vanish with its folder.
    if found.end > 0 and not promise.start_min <= found.start <= promise.start_max:
        return f"it starts at {found.start}, not from {promise.start_min} to {promise.start_max}"
    if wrong := [at for at, entry in found.entries.items() if promise.written[at] != entry]:
        return f"the records at {wrong} are not those that were written"
    if missing := [at for at in needed_offsets(promise, found) if at not in found.entries]:
        return f"the records at {missing} are missing"
    standing, stable = settle(promise.written[: found.end])
    if found.stable != max(stable, found.start):
        return f"its last stable offset is {found.stable}, not {stable}"
    committed = [offset for offset in standing if offset < stable and offset in found.entries]
    if found.committed != committed:
        return f"read_committed is wrong about {sorted({*found.committed} ^ {*committed})}"
    return None


def kept_promise(name, outcomes, found):
    breaches = [breach(promise, found) for promise in outcomes]
    assert None in breaches, f"topic {name}: {', or else '.join(breaches)}"
    return outcomes[breaches.index(None)]

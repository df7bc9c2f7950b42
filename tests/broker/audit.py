"""Judges what clients wrote and read. Each function returns its findings, and none means a pass."""

from collections import Counter
from itertools import pairwise, zip_longest

COMMITTED, ABORTED, UNKNOWN = "committed", "aborted", "unknown"


def finding(kind, culprits):
    return [f"{len(culprits)} {kind}, first {culprits[:5]}"] if culprits else []


def audit_order(stored, required, sent):
    """One producer's numbers in one partition. It sent `range(sent)`, in that order."""
    copies = Counter(stored)
    return [
        *finding("lost", [number for number in required if number not in copies]),
        *finding("doubled", [number for number, count in copies.items() if count > 1]),
        *finding("reordered", [pair for pair in pairwise(copies) if pair[0] > pair[1]]),
        *finding("never sent", [number for number in copies if number not in range(sent)]),
    ]


def audit_idempotence(stored, required, sent):
    """As `audit_order`, for pairs of a producer epoch and a number.

    A broker recognises a retry only within an epoch. When a batch is refused and the next is
    therefore out of sequence, librdkafka raises its epoch and sends all again that it has no answer
    to, stored or not. So a number may recur under a higher epoch, and only there.
    """
    latest, numbers = {}, []
    for epoch, number in stored:
        if epoch <= latest.get(number, epoch):
            numbers.append(number)
        latest[number] = epoch
    backwards = [pair for pair in pairwise(stored) if pair[0] > pair[1]]
    return audit_order(numbers, required, sent) + finding("steps back", backwards)


def audit_places(stored, claimed):
    """Pairs of an offset and a number that a client was told, against the pairs in the log."""
    held = set(stored)
    return finding("not at the offset given", [pair for pair in claimed if pair not in held])


def audit_same(kind, lists):
    """Lists that must be equal, such as the batches of each replica."""
    for position, items in enumerate(zip_longest(*lists)):
        if any(item != items[0] for item in items):
            return [f"{kind} differ from position {position}: {items}"]
    return []


def audit_offsets(readings):
    """Triples of the last acknowledged commit, the answer to a fetch, and the last commit sent."""
    return [
        *finding("offsets went back", [r for r in readings if r[1] < r[0]]),
        *finding("offsets never sent", [r for r in readings if r[1] > r[2]]),
    ]


def audit_transactions(partitions, outcomes, position):
    """A loop that copies each input to every partition, and has committed `position` as its offset.

    `partitions` has what a read_committed reader got: pairs of a transaction and an input's number.
    """
    findings = audit_same("partial commit: partitions", partitions)
    for pairs in partitions:
        read = {transaction for transaction, _ in pairs}
        aborted = [t for t in sorted(read) if outcomes[t] == ABORTED]
        lost = [t for t, outcome in outcomes.items() if outcome == COMMITTED and t not in read]
        findings += finding("aborted reads", aborted) + finding("lost commits", lost)
        findings += audit_order([number for _, number in pairs], range(position), position)
    return findings

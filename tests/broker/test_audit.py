"""The audit of the fault tests finds each fault that it is there for."""

import pytest

from audit import (
    ABORTED,
    COMMITTED,
    UNKNOWN,
    audit_idempotence,
    audit_offsets,
    audit_order,
    audit_places,
    audit_same,
    audit_transactions,
)

FIRST, SECOND = [(0, 0), (0, 1)], [(1, 2)]


@pytest.mark.parametrize(
    ("stored", "findings"),
    [
        ([0, 1, 2, 3], []),
        ([0, 1, 2], []),
        ([0, 2, 3], ["1 lost, first [1]"]),
        ([0, 1, 2, 1], ["1 doubled, first [1]"]),
        ([0, 2, 1], ["1 reordered, first [(2, 1)]"]),
        ([0, 1, 2, 4], ["1 never sent, first [4]"]),
    ],
)
def test_lost_doubled_and_reordered_records_are_found(stored, findings):
    assert audit_order(stored, required=[0, 1, 2], sent=4) == findings


@pytest.mark.parametrize(
    ("stored", "findings"),
    [
        ([(0, 0), (0, 1), (1, 1), (1, 2)], []),
        ([(0, 0), (0, 1), (0, 1), (0, 2)], ["1 doubled, first [1]"]),
        ([(0, 0), (0, 1), (1, 1), (1, 1), (1, 2)], ["1 doubled, first [1]"]),
        ([(0, 0), (1, 2)], ["1 lost, first [1]"]),
        ([(0, 0), (0, 2), (1, 1), (1, 2)], ["1 reordered, first [(2, 1)]"]),
        ([(0, 0), (1, 1), (0, 2)], ["1 steps back, first [((1, 1), (0, 2))]"]),
        ([(0, 0), (0, 1), (0, 2), (1, 2), (1, 0)], ["1 steps back, first [((1, 2), (1, 0))]"]),
    ],
)
def test_a_record_may_recur_only_under_a_higher_producer_epoch(stored, findings):
    assert audit_idempotence(stored, required=[0, 1, 2], sent=4) == findings


def test_a_record_at_another_offset_is_found():
    assert not audit_places([(0, 7), (1, 8)], claimed=[(1, 8)])
    assert audit_places([(0, 7), (1, 8)], claimed=[(0, 8)])


def test_a_different_or_shorter_replica_is_found():
    assert not audit_same("replicas", ["ab", "ab", "ab"])
    assert audit_same("replicas", ["ab", "ab", "ac"])
    assert audit_same("replicas", ["ab", "a", "ab"])


def test_an_offset_that_went_back_is_found():
    assert not audit_offsets([(4, 4, 5), (4, 5, 5)])
    assert audit_offsets([(4, 3, 5)])


@pytest.mark.parametrize("outcome", [COMMITTED, UNKNOWN])
def test_a_whole_transaction_passes(outcome):
    assert not audit_transactions([FIRST + SECOND] * 2, {0: COMMITTED, 1: outcome}, 3)


@pytest.mark.parametrize(
    ("partitions", "outcome", "position", "fault"),
    [
        ([FIRST + SECOND] * 2, ABORTED, 3, "aborted reads"),
        ([FIRST] * 2, COMMITTED, 2, "lost commits"),
        ([FIRST + SECOND, FIRST], UNKNOWN, 3, "partial commit"),
        ([FIRST] * 2, UNKNOWN, 3, "lost"),
        ([FIRST + SECOND] * 2, UNKNOWN, 2, "never sent"),
    ],
)
def test_a_broken_transaction_is_found(partitions, outcome, position, fault):
    assert fault in audit_transactions(partitions, {0: COMMITTED, 1: outcome}, position)[0]

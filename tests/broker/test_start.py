"""A start either says what it runs with, or names the cause and the fix."""

import ctypes
import errno
import os
import shutil
import signal
import socket
import struct

import pytest

from harness import (
    IO_MODES,
    KIB,
    MIB,
    as_ordinary_user,
    contents,
    is_served,
    memlock_at_most,
    produce_to_all,
    values,
)
from records import build_batch

LOAD, JUMP_IF_EQUAL, JUMP_IF_SET = 0x20, 0x15, 0x45


def forbid_io_uring():
    """Does to the calling process what Docker's default seccomp profile does."""
    io_uring_setup = 425
    fail_calls([(LOAD, 0, 0, 0), (JUMP_IF_EQUAL, 0, 1, io_uring_setup)], errno.EPERM)


def lack_direct_io():
    """Answers the calling process as a filesystem without direct I/O does."""
    openat, flags_at = {"x86_64": 257, "aarch64": 56}[os.uname().machine], 32
    is_openat = [(LOAD, 0, 0, 0), (JUMP_IF_EQUAL, 0, 3, openat)]
    is_direct = [(LOAD, 0, 0, flags_at), (JUMP_IF_SET, 0, 1, os.O_DIRECT)]
    fail_calls(is_openat + is_direct, errno.EINVAL)


def fail_calls(condition, error):
    """Fails the system calls for which a seccomp program runs to its end without jumping."""
    no_new_privileges, set_seccomp, filter_mode = 38, 22, 2
    give, fail_with, allow = 0x06, 0x0005_0000, 0x7FFF_0000
    steps = [*condition, (give, 0, 0, fail_with | error), (give, 0, 0, allow)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    prctl, word = ctypes.CDLL(None).prctl, ctypes.c_ulong
    assert prctl(no_new_privileges, word(1), word(0), word(0), word(0)) == 0
    assert prctl(set_seccomp, word(filter_mode), program) == 0


def test_a_start_with_no_settings_says_what_it_runs_with_and_serves(start):
    broker = start()
    broker.wait_for_line("ready")
    output = broker.output()
    for fact in [f"advertised as {broker.address}", str(broker.data), "page-cache", "shard"]:
        assert fact in output
    assert len(output.splitlines()) <= 12
    assert broker.complaints() == []

    client = broker.connect()
    topic = client.create_topic()
    assert client.produce(topic, build_batch([b"first"])).error_code == 0
    assert values(client, topic) == [b"first"]
    assert [path.name for path in broker.segments(topic)] == [f"{0:020}.log"]


def test_an_unknown_key_is_warned_of_with_the_nearest_real_one(start):
    (warning,) = start({"log.retention.hour": 1}).complaints()
    assert "log.retention.hours" in warning


def test_an_interrupt_is_a_clean_stop(start):
    broker = start()
    broker.process.send_signal(signal.SIGINT)
    assert broker.process.wait(60) == 0


def test_a_port_in_use_is_named_and_no_folder_is_made(prepare):
    broker = prepare()
    with socket.create_server(("127.0.0.1", broker.port), reuse_port=True):
        refusal = broker.refusal()
    assert broker.address in refusal and "in use" in refusal and "try:" in refusal
    assert not broker.data.exists()


def test_a_second_broker_shares_neither_the_port_nor_the_folder(start, prepare):
    first = start()
    assert "in use" in prepare({"listeners": first.settings["listeners"]}).refusal()
    refusal = prepare({"log.dirs": first.data}).refusal()
    assert str(first.data) in refusal and "locked" in refusal and "try:" in refusal
    assert is_served(first.connect())


def test_apaches_data_folder_is_left_untouched(prepare):
    broker = prepare({"log.dirs": "fresh,ringway-data"})
    (broker.data / "events-0").mkdir(parents=True)
    (broker.data / "meta.properties").write_text("version=1\nnode.id=1\n")
    (broker.data / "events-0" / f"{0:020}.log").write_bytes(build_batch([b"theirs"]))
    before = contents(broker.data)

    refusal = broker.refusal()
    assert "Apache" in refusal and "log.dirs" in refusal
    assert contents(broker.data) == before
    assert not (broker.folder / "fresh").exists()


def test_a_folder_that_the_user_may_not_write_is_named(prepare):
    broker = as_ordinary_user(prepare())
    broker.data.mkdir(mode=0o555)
    refusal = broker.refusal()
    assert str(broker.data) in refusal and "Permission denied" in refusal and "try:" in refusal


def test_forbidden_io_uring_is_explained(prepare):
    broker = prepare(preexec_fn=forbid_io_uring)
    refusal = broker.refusal()
    assert "io_uring" in refusal and "seccomp" in refusal
    assert not broker.data.exists()


def test_a_filesystem_without_direct_io_is_named_and_used_through_the_page_cache(start):
    broker = start({"ringway.log.io.mode": "direct"}, preexec_fn=lack_direct_io)
    (warning,) = broker.complaints()
    assert f"{broker.data} has no direct I/O" in warning
    client = broker.connect()
    topic, batch = client.create_topic(), build_batch([b"buffered"])
    produce_to_all(client, topic, 1, batch)
    assert [path.stat().st_size for path in broker.segments(topic)] == [len(batch)]
    broker.kill()
    assert values(broker.restart(), topic) == [b"buffered"]


@pytest.mark.parametrize("name", ["a", "b"])
def test_a_disk_that_is_not_mounted_stops_the_start_until_it_is_back(start, name):
    broker = start({"log.dirs": "a,b"})
    client = broker.connect()
    topic = client.create_topic(2)
    produce_to_all(client, topic, 2, build_batch([b"kept"]))
    broker.kill()
    mount_point = broker.folder / name
    disk = mount_point.rename(broker.folder / "unmounted")
    mount_point.mkdir()
    refusal = broker.refusal()
    assert str(mount_point) in refusal and "mount its disk" in refusal

    disk.rename(mount_point)
    client = broker.restart()
    assert [values(client, topic, p) for p in range(2)] == [[b"kept"]] * 2


def test_a_lost_disk_can_be_given_up_as_the_refusal_says(start):
    broker = start({"log.dirs": "a,b"})
    broker.stop()
    shutil.rmtree(broker.folder / "b")
    assert "delete ringway.folders" in broker.refusal()
    (broker.folder / "a" / "ringway.folders").unlink()
    assert is_served(broker.restart())


def test_too_little_locked_memory_is_explained(prepare):
    refusal = as_ordinary_user(prepare(limits={"memlock": 64 * KIB})).refusal()
    assert "locked memory" in refusal and "ulimit -l" in refusal


@pytest.mark.parametrize("descriptors", [8, 16, 24, 32])
def test_too_few_descriptors_are_explained(prepare, descriptors):
    assert "ulimit -n" in prepare({"ringway.shards": 8}, {"nofile": descriptors}).refusal()


@pytest.mark.parametrize("io_mode", IO_MODES)
@pytest.mark.parametrize("shards", [1, 8])
def test_an_ordinary_user_can_run_it(prepare, io_mode, shards):
    settings = {"ringway.shards": shards, "ringway.log.io.mode": io_mode}
    broker = as_ordinary_user(prepare(settings, {"memlock": memlock_at_most(8 * MIB)}))
    client = broker.restart()
    topic = client.create_topic(8)
    for value in [b"small", bytes(300 * KIB)]:
        produce_to_all(client, topic, 8, build_batch([value]))
    assert all(values(client, topic, p) == [b"small", bytes(300 * KIB)] for p in range(8))
    broker.stop()
    assert broker.process.returncode == 0

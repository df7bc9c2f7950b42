"""What else goes on while a call to the disk does not return."""

from concurrent.futures import ThreadPoolExecutor

from client import EARLIEST, eventually, topic_names
from harness import STORAGE_ERROR
from power_cuts import PEER, VOTERS
from power_scenarios import BUSY, FLUSHED, HOUR_MS, SMALL, WITH_A_PEER, await_committed, hand_over
from recording_mount import SETATTR, STATFS, UNLINK
from volatile_disk import Name, Sync, Write

METADATA_ELSEWHERE = {"metadata.log.dir": "metadata"}


def test_a_topic_that_is_deleted_while_it_is_truncated_leaves_its_folder_online(bench):
    with bench.recording(WITH_A_PEER | METADATA_ELSEWHERE) as recording:
        recording.start()
        node, witness = recording.node, recording.witness
        joining = {"node.id": PEER, "process.roles": "broker", VOTERS: node.settings[VOTERS]}
        with bench.node(WITH_A_PEER | joining) as peer:
            peer.start()
            witness.create("doomed", {}, [1, PEER])
            witness.write("doomed", 2)
            await_committed(witness, "doomed")
            peer.pause()
            witness.write("doomed", 8)
            with recording.mount.holding(SETATTR):
                hand_over(witness, "doomed", [PEER, 1])
                peer.resume()
                eventually(lambda: recording.mount.held, 90)
                witness.delete("doomed")
                eventually(lambda: "doomed" not in topic_names(witness.client))
            eventually(lambda: not list(node.disk.glob("a/doomed*")))
            witness.create("later", {})
            witness.write("later")
            node.stop()
            assert node.process.returncode == 0


def test_describing_a_hung_folder_ends_and_so_frees_its_turn_among_the_listings(bench):
    with bench.recording(METADATA_ELSEWHERE) as recording:
        recording.start()
        with recording.mount.holding(STATFS, suffix=""):
            (folder,) = recording.witness.client.call("DescribeLogDirs", 4, topics=None).results
        assert folder.error_code == STORAGE_ERROR


def start_of(witness, name):
    return witness.client.list_offset(witness.topic(name), EARLIEST).offset


def test_retention_that_waits_for_a_sync_holds_up_no_other_log_and_can_be_called_off(bench):
    with bench.recording(BUSY | METADATA_ELSEWHERE) as recording:
        recording.start()
        witness = recording.witness
        for name in ("first", "second"):
            witness.create(name, FLUSHED)
            witness.write(name, 3, timestamp=1000)
            witness.write(name)
        witness.create("stuck", SMALL | {"retention.ms": HOUR_MS})
        witness.write("stuck")
        with recording.mount.holding():
            witness.write("stuck", 3)
            witness.configure("stuck", "retention.bytes", 1)
            # A whole round lies between the start of the first's and the end of the second's.
            for name in ("first", "second"):
                witness.configure(name, "retention.ms", HOUR_MS)
                eventually(lambda it=name: start_of(witness, it) == 3)
            witness.configure("stuck", "retention.bytes", -1)
            witness.configure("stuck", "flush.messages", 1)
        # Its sync takes its turn after the retention.
        witness.write("stuck")
        assert start_of(witness, "stuck") == 0


def test_a_long_removal_of_segments_lets_a_synced_write_through(bench):
    with bench.recording(BUSY | METADATA_ELSEWHERE) as recording, ThreadPoolExecutor() as writer:
        recording.start()
        witness, trace = recording.witness, recording.trace
        witness.create("long", FLUSHED)
        witness.write("long", 3 * 40, timestamp=1000)
        witness.write("long")
        with recording.mount.holding(UNLINK, "long-0"):
            witness.configure("long", "retention.ms", HOUR_MS)
            eventually(lambda: recording.mount.held)
            assert start_of(witness, "long") == 3 * 40
            active, began = f"{3 * 40:020}.log", len(trace)
            labels = recording.mount.disk.labels

            def places(kind, label):
                steps = enumerate(trace[began:])
                return [at for at, it in steps if type(it) is kind and labels[it.inode] == label]

            written = writer.submit(witness.write, "long")
            eventually(lambda: places(Write, active))
        written.result()
        eventually(lambda: sum(".log" in it for it in recording.names_in("a", "long-0")) == 1)
        assert places(Sync, active)[0] < places(Name, "long-0")[-1]


def test_the_removal_of_many_topics_holds_up_no_retention_and_no_synced_write(bench):
    with bench.recording(BUSY | METADATA_ELSEWHERE) as recording:
        recording.start()
        # More than a folder has threads of any kind.
        witness, doomed = recording.witness, [f"doomed{number}" for number in range(20)]
        for name in [*doomed, "kept"]:
            witness.create(name, FLUSHED)
            witness.write(name)
        with recording.mount.holding(UNLINK, "-delete"):
            for name in doomed:
                witness.delete(name)
            eventually(lambda: recording.mount.held)
            witness.write("kept", 3)
            witness.configure("kept", "retention.bytes", 1)
            eventually(lambda: start_of(witness, "kept") == 3)
            witness.write("kept")

"""What else goes on while a call to the disk does not return."""

from client import eventually, topic_names
from harness import STORAGE_ERROR
from power_cuts import PEER, VOTERS
from power_scenarios import WITH_A_PEER, await_committed, hand_over
from recording_mount import SETATTR, STATFS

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

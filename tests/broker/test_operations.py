"""The steps of docs/operations.md that no other test takes."""

import subprocess

from cluster import Cluster, free_port, ringway_binary
from harness import values
from records import build_batch
from test_log_moves import move, wait_until_in
from three_nodes import Trio


def test_a_disk_is_added_and_removed_and_the_first_is_exchanged(prepare):
    broker = prepare()
    first, added, larger = (broker.folder / name for name in ("first", "added", "larger"))
    client = broker.restart({"log.dirs": first})
    topic = client.create_topic()
    assert client.produce(topic, build_batch([b"kept"])).error_code == 0
    broker.stop()

    client = broker.restart({"log.dirs": f"{first},{added}"})
    for folder in added, first:
        assert move(client, topic.name, folder) == {0}
        wait_until_in(client, topic, folder)
    broker.stop()
    (first / "ringway.folders").unlink()
    assert values(broker.restart({"log.dirs": first}), topic) == [b"kept"]

    broker.stop()
    subprocess.run(["cp", "-a", first, larger], check=True)
    assert values(broker.restart({"log.dirs": larger}), topic) == [b"kept"]


def test_a_voter_moves_to_another_address():
    with Cluster("ringway", 3, {"ringway.shards": 1}) as cluster:
        trio = Trio(cluster)
        chief, moved, other = trio.ranked()
        before, after = f":{moved.controller_port}", f":{free_port()}"
        for node in moved, other, chief:
            node.stop()
            node.config.write_text(node.config.read_text().replace(before, after))
            node.start()
        other.kill()
        trio.create([moved, chief])


def test_the_copies_of_a_stopped_cluster_restore_it_under_other_paths():
    with Cluster("ringway", 3, {"ringway.shards": 1}) as cluster:
        trio = Trio(cluster)
        topic = trio.create(trio.nodes)
        trio.write(trio.nodes[0], topic, b"kept")
        for node in trio.nodes:
            node.stop()
        for node in trio.nodes:
            subprocess.run(["cp", "-a", node.data, node.folder / "copy"], check=True)
            subprocess.run([ringway_binary(), "verify", node.folder / "copy"], check=True)

        trio.revive()
        trio.at(trio.ranked()[0]).call(
            "DeleteTopics", 5, topic_names=[topic.name], timeout_ms=60_000
        )
        for node in trio.nodes:
            node.kill()
            with node.config.open("a") as config:
                config.write(f"log.dirs={node.folder / 'copy'}\n")
        trio.revive()
        assert trio.read(trio.settle(topic, isr=trio.nodes), topic) == [b"kept"]

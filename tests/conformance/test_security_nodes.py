"""Three nodes with SASL_SSL on every listener, and an authorizer."""

from secured_nodes import SecuredNodes, SecuredTrio, node_certificates


def test_they_replicate_and_hand_over(kind, tmp_path):
    with SecuredNodes(kind, node_certificates(tmp_path)) as cluster:
        trio = SecuredTrio(cluster)
        first, *others = trio.ranked()
        topic = trio.create([first, *others], configs={"min.insync.replicas": 2})
        trio.write(first, topic, b"before")
        first.stop()
        leader = trio.settle(topic, leaders=others, isr=others)
        trio.write(leader, topic, b"after")
        assert trio.read(leader, topic) == [b"before", b"after"]
        for client in trio.clients.values():
            client.close()

"""The status page of a running broker, in headless Chromium."""

import contextlib
import json
import re
import threading
import urllib.request

import pytest

from browser import Browser
from client import eventually
from cluster import Cluster, free_port
from groups import await_group, commit, offset_entry
from records import build_batch
from three_nodes import Trio

MARKUP = "<img src=x onerror=alert(1)></td><script>alert(2)</script>"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with contextlib.closing(Browser(tmp_path_factory.mktemp("chromium"))) as running:
        yield running


@pytest.fixture
def broker(start):
    address = f"127.0.0.1:{free_port()}"
    settings = {"ringway.shards": 2, "offsets.topic.num.partitions": 1}
    broker = start({"ringway.http.listener": address, **settings})
    broker.page = f"http://{address}/"
    return broker


@contextlib.contextmanager
def repeatedly(action):
    done = threading.Event()

    def run():
        while not done.wait(0.05):
            action()

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def test_the_page_follows_a_broker_live_and_loads_nothing_else(browser, broker):
    browser.open(broker.page)
    browser.wait_for("#findings", "No findings")
    assert browser.texts("h2")[0].startswith("Findings")
    assert [row[:7] for row in browser.texts("#pipeline tbody tr")] == ["Shard 0", "Shard 1"]
    assert browser.texts("#topics") == ["No topics yet."]

    client = broker.connect()
    topic = client.create_topic(3)
    with repeatedly(lambda: client.produce(topic, build_batch([b"x" * 10_000]))):
        browser.wait_for("#topics tbody tr", f"{topic.name} 3 1 ")
        browser.wait_for("#pipeline", f"{topic.name}-0")
        browser.wait_for("#requests tbody tr", "Produce")
        browser.wait_for("#throughput .legend .blue", "kB/s")
        eventually(lambda: re.search(r"\d", browser.texts("#latency .legend .blue")[0]))
        for plot in "#throughput", "#latency":
            length = f"document.querySelector('{plot} .blue .trace').getTotalLength()"
            eventually(lambda length=length: browser.evaluate(length) > 0)
    assert not re.search("NaN|undefined|null|Infinity", browser.texts("body")[0])
    assert browser.errors() == []
    fetched = {(method, url) for method, url in browser.requests() if url != "data:,"}
    assert all(method == "GET" and url.startswith(broker.page) for method, url in fetched), fetched

    broker.kill()
    browser.wait_for("#state", "No answer since")
    broker.restart()
    browser.wait_for("#state", "Live")


def test_names_from_clients_stay_text(browser, broker):
    client = broker.connect()
    topic = client.create_topic()
    assert client.produce(topic, build_batch([b"x"] * 10)).error_code == 0
    group = await_group(client, MARKUP + "\u202e\n")
    assert commit(client, group, offset_entry(topic, 3)) == 0

    client.client_id = MARKUP
    missing = {"topics": [{"name": "<b>orders"}], "allow_auto_topic_creation": False}
    with repeatedly(lambda: client.call("Metadata", 12, **missing)):
        browser.open(broker.page)
        (finding,) = browser.wait_for("#findings article", "missing-topic")
    assert "<img src=x" in finding and "<b>orders" in finding
    (row,) = browser.wait_for("#groups tbody tr", MARKUP)
    assert row == MARKUP + r"\u{202e}\u{a} Empty 0 " + f"{topic.name}-0 7"
    assert browser.texts("body img, body script") == []
    assert browser.errors() == []
    as_markup = "try { document.body.innerHTML = '<p>' } catch (error) { error.message }"
    assert "TrustedHTML" in browser.evaluate(as_markup)

    with urllib.request.urlopen(broker.page + "status.json") as reply:
        assert reply.headers.get_content_type() == "application/json"
        assert json.load(reply)["groups"]["rows"][0]["id"] == group


def test_a_replica_that_falls_out_of_sync_is_listed(browser):
    ports = {node: free_port() for node in (1, 2, 3)}
    settings = {
        "ringway.http.listener": lambda node: f"127.0.0.1:{ports[node.id]}",
        "ringway.shards": 1,
        "min.insync.replicas": 2,
    }
    with Cluster("ringway", nodes=3, settings=settings) as cluster:
        trio = Trio(cluster)
        first, _, last = nodes = trio.ranked()
        topic = trio.create(nodes)
        browser.open(f"http://127.0.0.1:{ports[first.id]}/")
        browser.wait_for("#replicas", "is led and in sync")
        last.kill()
        row = f"{topic.name}-0 under-replicated {first.id} 2 of 3 {last.id}"
        browser.wait_for("#replicas tbody tr", row)
        browser.wait_for("#identity", f"fenced: {last.id}")
        assert browser.errors() == []


def test_a_browser_that_was_given_the_token_as_a_password_shows_the_page(start, browser):
    address, token = f"127.0.0.1:{free_port()}", "0123456789abcdef"
    broker = start({"ringway.http.listener": address, "ringway.http.token": token})
    client = broker.connect()
    topic = client.create_topic()
    # This stands for the browser's dialog, whose answer it then remembers.
    browser.open(f"http://anyone:{token}@{address}/status.json")
    browser.wait_for("body", "findings")
    browser.open(f"http://{address}/")
    with repeatedly(lambda: client.produce(topic, build_batch([b"a"]))):
        browser.wait_for("body", topic.name)

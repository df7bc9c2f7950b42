"""Asks a node's HTTP listener, and reads its Prometheus text strictly."""

import http.client
import re

from client import eventually

ANY_PORT = {"ringway.http.listener": "127.0.0.1:0"}
NAME = r"[a-zA-Z_][a-zA-Z0-9_]*"
LABEL = rf'({NAME})="((?:[^"\\\x00-\x1f]|\\[\\"n])*)"'
SAMPLE = re.compile(rf"({NAME})(?:\{{({LABEL}(?:,{LABEL})*)\}})? (?P<value>-?[0-9.]+)")


def http_port(node):
    """The port that the node's log names last."""
    found = eventually(lambda: re.findall(r"http://127.0.0.1:(\d+)/metrics", node.log.read_text()))
    return int(found[-1])


def get(node, path, method="GET"):
    """The response, with its body read into `text`."""
    connection = http.client.HTTPConnection("127.0.0.1", http_port(node), timeout=60)
    try:
        connection.request(method, path)
        response = connection.getresponse()
        response.text = response.read().decode()
        return response
    finally:
        connection.close()


def unescape(label):
    return re.sub(r"\\(.)", lambda match: match[1].replace("n", "\n"), label)


class Scrape:
    """One answer of /metrics. Every sample must follow its own TYPE line, and none may repeat."""

    def __init__(self, node):
        response = get(node, "/metrics")
        assert response.status == 200, response.text
        assert response.getheader("Content-Type").startswith("text/plain; version=0.0.4")
        self.families, family = {}, None
        for line in response.text.removesuffix("\n").split("\n"):
            if line.startswith("# TYPE "):
                family = line.split()[2]
                assert self.families.setdefault(family, {}) == {}, line
            elif not line.startswith("# HELP "):
                sample = SAMPLE.fullmatch(line)
                assert sample and sample[1] == family, line
                labels = frozenset((k, unescape(v)) for k, v in re.findall(LABEL, sample[2] or ""))
                assert labels not in self.families[family], line
                self.families[family][labels] = float(sample["value"])

    def __call__(self, name, **labels):
        """The sample with exactly these labels, or None."""
        return self.families[name].get(frozenset((k, str(v)) for k, v in labels.items()))

    def all(self, name, **labels):
        """The samples that have these labels among others."""
        wanted = {(key, str(value)) for key, value in labels.items()}
        return [value for found, value in self.families[name].items() if wanted <= found]


def until(node, name, value, **labels):
    """The first scrape in which a sample has this value."""

    def probe():
        scrape = Scrape(node)
        return scrape(name, **labels) == value and scrape

    return eventually(probe, 60)

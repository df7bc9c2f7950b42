"""Three nodes and their clients, each in a network namespace, with a switch between them."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from cluster import Cluster, Node
from namespaces import coming_back, enter, leave_for_new_namespace, open_present_namespace, open_tun

CLIENTS = "10.9.1.100"
PORT, CONTROLLER_PORT = 9092, 9093


def ip_of(node):
    return f"10.9.1.{node.id}"


ADDRESSES = {
    "controller.quorum.voters": ",".join(f"{n}@10.9.1.{n}:{CONTROLLER_PORT}" for n in (1, 2, 3)),
    "listeners": f"PLAINTEXT://:{PORT},CONTROLLER://:{CONTROLLER_PORT}",
    "advertised.listeners": lambda node: f"PLAINTEXT://{ip_of(node)}:{PORT}",
}


class Host(Node):
    def __init__(self, node_id, folder):
        super().__init__("ringway", node_id, folder, None)
        self.ip, self.port, self.namespace = ip_of(self), PORT, None
        self.address = f"{self.ip}:{PORT}"

    @contextlib.contextmanager
    def visited(self):
        with coming_back():
            enter(self.namespace)
            yield

    def launch(self):
        with self.visited():
            super().launch()

    def wait_ready(self, *arguments, **options):
        with self.visited():
            super().wait_ready(*arguments, **options)


class Hosts(Cluster):
    """The thread that enters it, and all that this starts, is in the clients' namespace."""

    def __init__(self, settings):
        super().__init__("ringway", 3, ADDRESSES | settings)
        self.nodes = [Host(node.id, node.folder) for node in self.nodes]
        self.bootstrap = ",".join(node.address for node in self.nodes)
        self.undo = contextlib.ExitStack()

    def __enter__(self):
        try:
            self.wire()
        except BaseException:
            self.close()
            raise
        return super().__enter__()

    def wire(self):
        self.undo.enter_context(coming_back())
        devices = {}
        for node in self.nodes:
            devices[node.ip] = self.new_namespace(node.ip)
            node.namespace = self.keep(open_present_namespace())
        devices[CLIENTS] = self.new_namespace(CLIENTS)
        ports = [f"{address}={device}" for address, device in devices.items()]
        command = [sys.executable, Path(__file__).with_name("switch.py"), *ports]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.switch = subprocess.Popen(command, pass_fds=list(devices.values()), **pipes)
        self.undo.enter_context(self.switch)

    def new_namespace(self, address):
        if not leave_for_new_namespace():
            pytest.skip("only root can make a network namespace")
        return self.keep(open_tun("wire", address))

    def keep(self, descriptor):
        self.undo.callback(os.close, descriptor)
        return descriptor

    def impair(self, paths, delay_s=0, loss=0):
        """From now on only these pairs of a source and a destination are slow or lossy."""
        print(json.dumps([[*path, delay_s, loss] for path in paths]), file=self.switch.stdin)
        self.switch.stdin.flush()
        assert self.switch.stdout.readline() == "\n"

    def close(self):
        super().close()
        self.undo.close()

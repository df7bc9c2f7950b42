"""Three nodes with an authorizer, none of whose listeners is open to strangers."""

import contextlib
from pathlib import Path

from client import Client, eventually
from cluster import HOST, Cluster, Node, free_port
from security import AUTHORIZER, PASSWORDS, Certificates, plain
from three_nodes import Trio

NODES = ["node-1", "node-2", "node-3"]
EVERYONE = {**PASSWORDS, **{name: f"{name}-secret" for name in NODES}}
EC_KEY = "ec -pkeyopt ec_paramgen_curve:P-256"


def node_certificates(folder: Path) -> Certificates:
    """One for each node and for "bob", and "foreign", which another authority signed."""
    certificates = Certificates(folder)
    for name in [*NODES, "bob"]:
        certificates.issue(name, f"/CN={name}", key=EC_KEY)
    certificates.issue("other-ca", "/CN=Other CA", issuer=None, authority=True, key=EC_KEY)
    certificates.issue("foreign", "/CN=node-3", issuer="other-ca", key=EC_KEY)
    return certificates


def jaas(mechanism: str, user: str, password: str | None = None) -> str:
    """Logs in as `user`. With PLAIN it also lists everyone who may log in."""
    module = "plain.PlainLoginModule" if mechanism == "PLAIN" else "scram.ScramLoginModule"
    options = {"username": user, "password": password or EVERYONE[user]}
    if mechanism == "PLAIN":
        options |= {f"user_{name}": secret for name, secret in EVERYONE.items()}
    listed = " ".join(f'{key}="{value}"' for key, value in options.items())
    return f"org.apache.kafka.common.security.{module} required {listed};"


def jaas_key(listener: str, mechanism: str = "PLAIN") -> str:
    return f"listener.name.{listener}.{mechanism.lower()}.sasl.jaas.config"


class SecuredNodes(Cluster):
    """Clients use SASL_SSL and PLAIN. Nodes use `protocol` and `mechanism`, on two listeners."""

    def __init__(
        self,
        kind: str,
        certificates: Certificates,
        protocol: str = "SASL_SSL",
        mechanism: str = "PLAIN",
        settings: dict[str, object] | None = None,
    ) -> None:
        self.certificates, self.context = certificates, certificates.context()
        superusers = ["root", *NODES, *(f"CN={name}" for name in NODES)]
        merged = {
            "listeners": lambda node: (
                f"CLIENTS://{node.address},BROKERS://{HOST}:{free_port()},"
                f"CONTROLLER://{HOST}:{node.controller_port}"
            ),
            "listener.security.protocol.map": (
                f"CLIENTS:SASL_SSL,BROKERS:{protocol},CONTROLLER:{protocol}"
            ),
            "inter.broker.listener.name": "BROKERS",
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": lambda node: certificates / f"node-{node.id}.pem",
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": certificates / "ca.crt",
            "ssl.client.auth": "required" if protocol == "SSL" else "none",
            "sasl.enabled.mechanisms": mechanism,
            "sasl.mechanism.inter.broker.protocol": mechanism,
            "sasl.mechanism.controller.protocol": mechanism,
            "listener.name.clients.sasl.enabled.mechanisms": "PLAIN",
            jaas_key("clients"): jaas("PLAIN", "root"),
            "authorizer.class.name": AUTHORIZER,
            "super.users": ";".join(f"User:{name}" for name in superusers),
        }
        for listener in ["brokers", "controller"] if protocol != "SSL" else []:
            merged[jaas_key(listener, mechanism)] = lambda node: jaas(mechanism, f"node-{node.id}")
        super().__init__(kind, 3, merged | (settings or {}))
        for node in self.nodes:
            node.wait_ready = lambda brokers=1, node=node: self._wait_for(node, brokers)

    def connect(self, address: str, user: str = "root") -> Client:
        client = Client(address)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(client.close)
            client.socket = self.context.wrap_socket(client.socket, server_hostname=HOST)
            assert plain(client, user, EVERYONE[user]).error_code == 0
            on_failure.pop_all()
        return client

    def _wait_for(self, node: Node, brokers: int) -> None:
        def is_ready() -> bool:
            assert node.running, node.log.read_text()[-2000:]
            with contextlib.suppress(OSError), contextlib.closing(self.connect(node.address)) as at:
                return len(at.call("Metadata", 12, topics=[]).brokers) >= brokers
            return False

        eventually(is_ready, 120)


class SecuredTrio(Trio):
    """Its connections are those of the super user "root"."""

    def __init__(self, cluster: SecuredNodes) -> None:
        super().__init__(cluster)
        self.cluster = cluster

    def connect(self, node):
        return self.cluster.connect(node.address)

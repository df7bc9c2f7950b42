"""Certificates of every kind that real clusters have, and a broker with TLS listeners."""

import contextlib
import shlex
import ssl
import subprocess

from client import Client
from cluster import HOST, free_port
from security import Certificates, is_served

EC = "ec -pkeyopt ec_paramgen_curve:P-256"
LEAF = f"basicConstraints=CA:FALSE\nsubjectAltName=IP:{HOST}"
ISSUER = "basicConstraints=critical,CA:TRUE"


class Authority(Certificates):
    """Its keys are EC, which are quick to make, and its certificates last a year."""

    def __init__(self, folder):
        self.folder = folder
        self.sign("ca", "/CN=Test CA", issuer=None, extensions=ISSUER)

    def sign(self, name, subject="/CN=broker", issuer="ca", extensions=LEAF, days=365, key=EC):
        """NAME.pem gets the key and the whole chain. Without extensions, it is X.509 version 1."""
        self.run(
            f"openssl req -new -newkey {key} -noenc -keyout {name}.key -out {name}.csr -subj",
            subject,
        )
        signer = f"-CA {issuer}.crt -CAkey {issuer}.key" if issuer else f"-signkey {name}.key"
        (self / f"{name}.ext").write_text(extensions)
        more = f"-extfile {name}.ext" if extensions else ""
        self.run(f"openssl x509 -req -in {name}.csr {signer} -days {days} {more} -out {name}.crt")
        if issuer not in (None, "ca"):
            self.join(f"{name}.crt", f"{name}.crt", f"{issuer}.crt")
        return self.join(f"{name}.pem", f"{name}.key", f"{name}.crt")

    def join(self, target, *parts):
        (self / target).write_text("".join((self / part).read_text() for part in parts))
        return self / target

    def encoded(self, name):
        first = (self / f"{name}.crt").read_text().partition(ssl.PEM_FOOTER)[0]
        return ssl.PEM_cert_to_DER_cert(first + ssl.PEM_FOOTER)

    def keytool(self, arguments):
        command = ["keytool", "-J-XX:TieredStopAtLevel=1", "-noprompt", *shlex.split(arguments)]
        subprocess.run(command, cwd=self.folder, check=True, capture_output=True)


def pem(path, store="keystore"):
    return {f"ssl.{store}.type": "PEM", f"ssl.{store}.location": path}


def add_listeners(broker, **listeners):
    """Gives a broker that is not yet started an SSL listener for each name, with its settings."""
    broker.secure = {name: f"{HOST}:{free_port()}" for name in listeners}
    broker.settings["listeners"] += "".join(f",{n}://{at}" for n, at in broker.secure.items())
    protocols = ["PLAINTEXT:PLAINTEXT", *(f"{name}:SSL" for name in listeners)]
    broker.settings["listener.security.protocol.map"] = ",".join(protocols)
    for name, own in listeners.items():
        broker.settings |= {f"listener.name.{name.lower()}.{k}": v for k, v in own.items()}
    return broker


def dial(broker, listener, context=None):
    client = Client(broker.secure[listener])
    broker.opened.append(client)
    if context:
        client.socket = context.wrap_socket(client.socket, server_hostname=HOST)
    return client


def admits(broker, listener, context):
    with contextlib.suppress(ConnectionError, ssl.SSLError):
        return is_served(dial(broker, listener, context))
    return False


def shown(broker, listener):
    """The certificate that a new connection gets."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    client = dial(broker, listener, context)
    assert is_served(client)
    return client.socket.getpeercert(binary_form=True)

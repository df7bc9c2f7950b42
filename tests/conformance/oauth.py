"""An identity provider on loopback, its signed tokens, and OAUTHBEARER logins."""

import base64
import json
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from ssl import SSLContext
from urllib.parse import parse_qs

from client import Client
from cluster import HOST
from wire import Message

PACKAGE = "org.apache.kafka.common.security"
MODULE = f"{PACKAGE}.oauthbearer.OAuthBearerLoginModule required"
ISSUER, AUDIENCE = "https://issuer.test", "kafka"
CLIENT_ID, CLIENT_SECRET = "service", "service-secret"


def encode(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def openssl(*arguments: object, given: bytes = b"") -> bytes:
    command = ["openssl", *map(str, arguments)]
    return subprocess.run(command, input=given, check=True, capture_output=True).stdout


def signing_input(header: dict[str, object], **claims: object) -> str:
    """The first two parts of a token that is valid unless `claims` differ. None drops a claim."""
    now = int(time.time())
    usual = {"sub": "alice", "iss": ISSUER, "aud": AUDIENCE, "iat": now, "exp": now + 3600}
    kept = {name: value for name, value in (usual | claims).items() if value is not None}
    return ".".join(encode(json.dumps(part).encode()) for part in (header, kept))


class Key:
    """RSA, or EC on the curve P-256 or P-384."""

    def __init__(self, folder: Path, name: str, kind: str = "P-256") -> None:
        self.name, self.kind, self.file = name, kind, folder / f"{name}.key"
        shape = ["RSA"] if kind == "RSA" else ["EC", "-pkeyopt", f"ec_paramgen_curve:{kind}"]
        openssl("genpkey", "-out", self.file, "-algorithm", *shape)
        self.size = {"P-256": 32, "P-384": 48}.get(kind, 0)

    def jwk(self) -> dict[str, str]:
        if self.kind == "RSA":
            modulus = openssl("rsa", "-in", self.file, "-noout", "-modulus").decode().split("=")[1]
            return {
                "kty": "RSA",
                "kid": self.name,
                "n": encode(bytes.fromhex(modulus)),
                "e": "AQAB",
            }
        point = openssl("pkey", "-in", self.file, "-pubout", "-outform", "DER")[-2 * self.size :]
        x, y = encode(point[: self.size]), encode(point[self.size :])
        return {"kty": "EC", "kid": self.name, "crv": self.kind, "x": x, "y": y}

    def token(self, algorithm: str = "ES256", kid: str | None = None, **claims: object) -> str:
        signed = signing_input({"alg": algorithm, "kid": kid or self.name}, **claims)
        pss = ["-sigopt", "rsa_padding_mode:pss", "-sigopt", "rsa_pss_saltlen:digest"]
        options = [f"-sha{algorithm[2:]}", "-sign", self.file, *(pss * algorithm.startswith("PS"))]
        signature = openssl("dgst", *options, given=signed.encode())
        if self.kind != "RSA":
            # From DER's two integers to two numbers of the curve's size.
            r, s = signature[4 : 4 + signature[3]], signature[6 + signature[3] :]
            signature = b"".join(int.from_bytes(part).to_bytes(self.size) for part in (r, s))
        return f"{signed}.{encode(signature)}"


def key_set(*keys: Key) -> bytes:
    return json.dumps({"keys": [key.jwk() for key in keys]}).encode()


class Provider(ThreadingHTTPServer):
    """Serves `keys` at /keys, and grants tokens of the first key at /token."""

    def __init__(self, *keys: Key, tls: SSLContext | None = None, life_s: int = 3600) -> None:
        super().__init__((HOST, 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://{HOST}:{self.server_port}"
        self.signer, self.life_s, self.fetches = keys[0], life_s, 0
        self.keys: bytes | None = key_set(*keys)
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: Provider

    def do_GET(self) -> None:
        self.server.fetches += 1
        self._answer(200 if self.server.keys else 503, self.server.keys or b"")

    def do_POST(self) -> None:
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        basic = base64.b64encode(f"{CLIENT_ID}:{CLIENT_SECRET}".encode()).decode()
        is_known = self.headers["Authorization"] == f"Basic {basic}"
        if not is_known or form["grant_type"] != ["client_credentials"]:
            return self._answer(401, b'{"error": "invalid_client"}')
        token = self.server.signer.token(sub=CLIENT_ID, exp=int(time.time()) + self.server.life_s)
        return self._answer(200, json.dumps({"access_token": token}).encode())

    def _answer(self, status: int, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass


def oauth_settings(keys_url: str, jaas_options: str = "") -> dict[str, object]:
    """One listener's settings."""
    handler = f"{PACKAGE}.oauthbearer.OAuthBearerValidatorCallbackHandler"
    return {
        "sasl.enabled.mechanisms": "OAUTHBEARER",
        "oauthbearer.sasl.jaas.config": f"{MODULE} {jaas_options};",
        "oauthbearer.sasl.server.callback.handler.class": handler,
        "sasl.oauthbearer.jwks.endpoint.url": keys_url,
        "sasl.oauthbearer.expected.issuer": ISSUER,
        "sasl.oauthbearer.expected.audience": f"other,{AUDIENCE}",
    }


def bearer(client: Client, token: str, acting_as: str = "") -> Message:
    """The last reply of a login. A refusal comes as a challenge, which is acknowledged."""
    assert client.call("SaslHandshake", 1, mechanism="OAUTHBEARER").error_code == 0
    header = f"n,{acting_as and 'a=' + acting_as},"
    message = f"{header}\1auth=Bearer {token}\1trace=abc\1\1".encode()
    reply = client.call("SaslAuthenticate", 2, auth_bytes=message)
    if reply.error_code or not reply.auth_bytes:
        return reply
    assert json.loads(reply.auth_bytes) == {"status": "invalid_token"}
    return client.call("SaslAuthenticate", 2, auth_bytes=b"\1")

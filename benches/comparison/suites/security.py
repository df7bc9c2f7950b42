"""What TLS and ACLs cost.

TLS is version 1.3 with AES-256-GCM and an EC certificate. The clients offer nothing else, so both
brokers do the same work. Topics are made, filled for the fetch and read back over plaintext,
outside the measured time. The fetch is the flood of that name, through rustls.

ACLs are measured in paired rounds (see pairing.py), against a node with no authorizer. The rules
are half literal and half prefixed, for 1,000 principals, and one in ten denies. Their names all
begin as the flood's topic does, and 200 rules of other principals match that topic. The client is
User:ANONYMOUS and no super user: it holds 1% of the rules, and one of them, prefixed, admits it.
`allow.everyone.if.no.acl.found` lets the node reach itself and take the rules, since the cluster
has none. It plays no part for the topic, which has some.
"""

import random
import time
from collections.abc import Iterator

from comparison.broker import Broker
from comparison.machine import MeasurementError
from comparison.model import BROKER_CPU, THROUGHPUT, Sample, Scale, Suite, Target
from comparison.pairing import TOPIC, Pairing, Variant
from comparison.suites.floods import figures, limits
from comparison.suites.perf_test import Produce

RULES, PRINCIPALS, RULES_ON_THE_TOPIC = 10_000, 1000, 200
RULES_PER_REQUEST = 2000
CLIENT = "User:ANONYMOUS"
FORBIDDEN_TOPIC = "forbidden"
AUTHORIZER = {
    "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
    "allow.everyone.if.no.acl.found": "true",
}
TOPIC_RESOURCE, LITERAL, PREFIXED, DENY, ALLOW = 2, 3, 4, 2, 3
ALL, READ, WRITE, DESCRIBE = 2, 3, 4, 8
TOPIC_AUTHORIZATION_FAILED = 29
APPLY_TIMEOUT_S = 30


def fetch_over_tls(broker: Broker, scale: Scale) -> Sample:
    listener = ["--tls", broker.tls_address, "--authority", broker.certificate]
    return figures(broker.load("fetch-over-tls", *listener, *limits(broker, scale)))


def rules() -> Iterator[dict[str, object]]:
    def rule(
        principal: str, name: str, pattern: int, operation: int, permission: int = ALLOW
    ) -> dict[str, object]:
        return {
            "resource_type": TOPIC_RESOURCE,
            "resource_name": name,
            "resource_pattern_type": pattern,
            "principal": principal,
            "host": "*",
            "operation": operation,
            "permission_type": permission,
        }

    draw = random.Random(0)
    yield rule(CLIENT, TOPIC[:-2], PREFIXED, ALL)
    for index in range(RULES - 2):
        principal, pattern = f"User:user-{index % PRINCIPALS}", (LITERAL, PREFIXED)[index % 2]
        if index < RULES_ON_THE_TOPIC:
            name = TOPIC if pattern == LITERAL else TOPIC[: draw.randint(2, len(TOPIC))]
        else:
            name = f"{TOPIC[: draw.randint(2, len(TOPIC))]}{index}{'-x' * draw.randint(0, 12)}"
            principal = CLIENT if index % 99 == 0 else principal
        permission = DENY if draw.random() < 0.1 else ALLOW
        yield rule(principal, name, pattern, draw.choice([READ, WRITE, DESCRIBE]), permission)
    yield rule("User:user-0", FORBIDDEN_TOPIC, LITERAL, ALL)


def add_rules(broker: Broker) -> None:
    """Returns once the last rule shuts the client out, which shows that all are enforced."""
    wanted = list(rules())
    for first in range(0, RULES, RULES_PER_REQUEST):
        reply = broker.call("CreateAcls", 3, creations=wanted[first : first + RULES_PER_REQUEST])
        if refused := [result for result in reply.results if result.error_code]:
            raise MeasurementError(f"CreateAcls failed: {refused[0]}")
    asked = {"topics": [{"name": FORBIDDEN_TOPIC}], "allow_auto_topic_creation": False}
    deadline = time.monotonic() + APPLY_TIMEOUT_S
    while broker.call("Metadata", 12, **asked).topics[0].error_code != TOPIC_AUTHORIZATION_FAILED:
        if time.monotonic() > deadline:
            raise MeasurementError("the broker does not enforce its ACLs")
        time.sleep(0.01)


TLS = Suite(
    name="tls",
    title="TLS 1.3 with AES-256-GCM",
    workloads={"1KiB-tls": Produce(1024, 800_000, over_tls=True), "fetch-tls": fetch_over_tls},
    targets=[Target(THROUGHPUT, "at least", 1), Target(BROKER_CPU, "at most", 0.6)],
    warm_up_cost=BROKER_CPU,
    turn_s=9,
    needs_tls=True,
    needs_host=True,
)
ACLS = Pairing(
    name="acls",
    title=f"{RULES:,} ACLs against no authorizer",
    floods=["unbatched", "many-partitions", "fetch"],
    other=Variant(AUTHORIZER, prepare=add_rules),
    most_percent=3,
)

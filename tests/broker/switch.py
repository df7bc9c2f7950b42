"""Passes IP packets between TUN devices, late or not at all if told so. It needs no netem.

    switch.py ADDRESS=DESCRIPTOR...

Each line of standard input replaces the rules, and is answered once they hold. It is a JSON list of
[source, destination, delay in seconds, share to drop]. The switch ends when that input closes.
"""

import heapq
import itertools
import json
import os
import random
import select
import socket
import sys
import time

PACKET_MAX_BYTES = 65535


def read_rules(line):
    return {socket.inet_aton(a) + socket.inet_aton(b): rule for a, b, *rule in json.loads(line)}


def main():
    pairs = [argument.split("=") for argument in sys.argv[1:]]
    devices = {socket.inet_aton(address): int(descriptor) for address, descriptor in pairs}
    rules, waiting, numbers, dice = {}, [], itertools.count(), random.Random(1)
    while True:
        wait_s = max(0, waiting[0][0] - time.monotonic()) if waiting else None
        for source in select.select([sys.stdin, *devices.values()], [], [], wait_s)[0]:
            if source is sys.stdin:
                if not (line := sys.stdin.readline()):
                    return
                rules = read_rules(line)
                print(flush=True)
                continue
            packet = os.read(source, PACKET_MAX_BYTES)
            delay_s, loss = rules.get(packet[12:20], (0, 0))
            if packet[0] >> 4 == 4 and packet[16:20] in devices and dice.random() >= loss:
                heapq.heappush(waiting, (time.monotonic() + delay_s, next(numbers), packet))
        while waiting and waiting[0][0] <= time.monotonic():
            packet = heapq.heappop(waiting)[-1]
            os.write(devices[packet[16:20]], packet)


if __name__ == "__main__":
    main()

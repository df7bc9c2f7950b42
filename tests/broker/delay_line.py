"""A long path inside one network namespace, for kernels without netem.

Packets for FAR go into a TUN device, wait, and come back with their two addresses swapped, which
leaves their checksums valid. So whoever dials FAR reaches this host, by a real TCP path with a real
round trip. It ends when its standard input closes.

    delay_line.py ROUND_TRIP_MS
"""

import collections
import os
import select
import sys
import time

from namespaces import MTU, open_tun

NEAR, FAR = "10.9.0.1", "10.9.0.2"


def main():
    delay_s = float(sys.argv[1]) / 2000
    device = open_tun("far", NEAR)
    print("ready", flush=True)

    waiting = collections.deque()
    while True:
        wait_s = max(0, waiting[0][0] - time.monotonic()) if waiting else None
        ready, _, _ = select.select([device, sys.stdin], [], [], wait_s)
        if sys.stdin in ready:
            return
        if ready and (packet := os.read(device, MTU))[0] >> 4 == 4:
            swapped = packet[:12] + packet[16:20] + packet[12:16] + packet[20:]
            waiting.append((time.monotonic() + delay_s, swapped))
        while waiting and waiting[0][0] <= time.monotonic():
            os.write(device, waiting.popleft()[1])


if __name__ == "__main__":
    main()

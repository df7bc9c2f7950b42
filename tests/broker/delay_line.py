"""A long path inside one network namespace, for kernels without netem.

Packets for FAR go into a TUN device, wait, and come back with their two addresses swapped, which
leaves their checksums valid. So whoever dials FAR reaches this host, by a real TCP path with a real
round trip. It ends when its standard input closes.

    delay_line.py ROUND_TRIP_MS
"""

import collections
import fcntl
import os
import select
import struct
import subprocess
import sys
import time

NEAR, FAR = "10.9.0.1", "10.9.0.2"
TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x0001, 0x1000
MTU = 9000


def main():
    delay_s = float(sys.argv[1]) / 2000
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", b"far", IFF_TUN | IFF_NO_PI))
    for command in (f"address add {NEAR}/24 dev far", f"link set far up mtu {MTU} txqlen 10000"):
        subprocess.run(["ip", *command.split()], check=True)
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

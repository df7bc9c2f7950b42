"""Network namespaces, and the TUN devices through which a test carries their packets."""

import contextlib
import ctypes
import fcntl
import os
import struct
import subprocess

CLONE_NEWNET = 0x40000000
TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x0001, 0x1000
MTU = 9000


def leave_for_new_namespace():
    """Moves this thread, and all that it starts. Says whether it was allowed to."""
    if ctypes.CDLL(None).unshare(CLONE_NEWNET) != 0:
        return False
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    return True


def open_tun(name, address):
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TUN | IFF_NO_PI))
    for command in (f"address add {address}/24 dev", f"link set up mtu {MTU} txqlen 10000 dev"):
        subprocess.run(["ip", *command.split(), name], check=True)
    return device


def open_present_namespace():
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


def enter(namespace):
    assert ctypes.CDLL(None).setns(namespace, CLONE_NEWNET) == 0


@contextlib.contextmanager
def coming_back():
    """Returns this thread to its present namespace after the block."""
    home = open_present_namespace()
    try:
        yield
    finally:
        if not os.path.samestat(os.fstat(home), os.stat("/proc/thread-self/ns/net")):
            enter(home)
        os.close(home)

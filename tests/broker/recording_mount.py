"""Mounts a `volatile_disk.Disk` with FUSE, and records each step that a process takes on it.

Nothing above the kernel could see them all, since Ringway makes raw system calls and uses io_uring.
This speaks the protocol of <linux/fuse.h> itself, because the bindings of libfuse lack `syncfs`.
The kernel has no write-back cache for the mount, so a write is recorded before it returns.
"""

import contextlib
import ctypes
import errno
import os
import stat
import struct
import threading
import time

from volatile_disk import Folder, Make, Name, Resize, Sync, SyncAll, Write

REQUEST = struct.Struct("<IIQQ16x")
WRITE_MAX_BYTES = 128 << 10
# Every change goes through the kernel, so what it has cached stays true.
VALID_S = 3600
BIG_WRITES, SETS_SIZE, KEEP_SIZE, DETACH = 1 << 5, 1 << 3, 1, 2
SETATTR, UNLINK, STATFS, FSYNC = 4, 10, 17, 20
# FORGET, INTERRUPT and BATCH_FORGET.
UNANSWERED = {2, 36, 42}
HANDLERS = {
    **{1: "lookup", 3: "getattr", SETATTR: "setattr", 9: "mkdir", UNLINK: "unlink", 11: "rmdir"},
    **{12: "rename", 15: "read", 16: "write", STATFS: "statfs", 18: "nothing", FSYNC: "fsync"},
    **{26: "init", 27: "opendir", 28: "readdir", 29: "nothing", 30: "fsync", 35: "create"},
    **{38: "nothing", 43: "fallocate", 50: "syncfs"},
}
libc = ctypes.CDLL(None, use_errno=True)


@contextlib.contextmanager
def mounted(kind, source, folder, options):
    if libc.mount(source.encode(), bytes(folder), kind.encode(), 0, options.encode()) != 0:
        raise OSError(ctypes.get_errno(), f"cannot mount {kind} on {folder}")
    try:
        yield
    finally:
        libc.umount2(bytes(folder), DETACH)


def names_in(body):
    return [name.decode() for name in body.split(b"\0")[:-1]]


class RecordingMount:
    """Changes `disk`, and appends the steps to `trace`."""

    def __init__(self, disk, trace):
        self.disk, self.trace = disk, trace
        self.modified_ns, self.listings, self.began_ns = {}, [], time.time_ns()
        self.held, self.slow, self.lock = None, None, threading.Lock()

    @contextlib.contextmanager
    def at(self, folder, block_device):
        """Only a mount that has a block device hears of `syncfs`. The device stays unused."""
        self.device = os.open("/dev/fuse", os.O_RDWR)
        options = f"fd={self.device},rootmode=40000,user_id=0,group_id=0"
        server = threading.Thread(target=self._serve, daemon=True)
        with mounted("fuseblk", block_device, folder, options):
            server.start()
            yield self
        server.join()

    @contextlib.contextmanager
    def holding(self, opcode=FSYNC, suffix=".log"):
        """No such call on a file with such a name ends before this does, as on a busy disk."""
        self.slow, self.held = (opcode, suffix), []
        try:
            yield
        finally:
            with self.lock:
                held, self.held = self.held, None
                for request in held:
                    self._answer(*request)

    def _serve(self):
        try:
            while True:
                request = os.read(self.device, WRITE_MAX_BYTES + 4096)
                _, opcode, unique, inode = REQUEST.unpack_from(request)
                with self.lock:
                    is_slow = self.held is not None and opcode == self.slow[0]
                    if is_slow and self.disk.labels[inode].endswith(self.slow[1]):
                        self.held.append((opcode, unique, inode, request[REQUEST.size :]))
                    elif opcode not in UNANSWERED:
                        self._answer(opcode, unique, inode, request[REQUEST.size :])
        except OSError as error:
            if error.errno not in (errno.ENODEV, errno.ECONNABORTED):
                raise
        finally:
            # After a fault in this thread, that fails the calls which would otherwise hang.
            os.close(self.device)

    def _answer(self, opcode, unique, inode, body):
        try:
            code, reply = 0, getattr(self, "_" + HANDLERS.get(opcode, "unknown"))(inode, body)
        except OSError as error:
            code, reply = -error.errno, None
        reply = reply or b""
        # The caller may have been killed.
        with contextlib.suppress(FileNotFoundError):
            os.write(self.device, struct.pack("<IiQ", 16 + len(reply), code, unique) + reply)

    def _take(self, step):
        self.disk.apply(step)
        self.trace.append(step)
        if isinstance(step, Write | Resize):
            self.modified_ns[step.inode] = time.time_ns()

    def _content(self, inode):
        return self.disk.inodes[inode].content

    def _mode(self, inode):
        is_folder = isinstance(self.disk.inodes[inode], Folder)
        return stat.S_IFDIR | 0o700 if is_folder else stat.S_IFREG | 0o600

    def _attributes(self, inode):
        size = len(self._content(inode))
        seconds, nanoseconds = divmod(self.modified_ns.get(inode, self.began_ns), 10**9)
        times = [seconds] * 3 + [nanoseconds] * 3
        return struct.pack("<6Q5I20x", inode, size, size // 512, *times, self._mode(inode), 1)

    def _entry(self, inode):
        return struct.pack("<4Q8x", inode, 0, VALID_S, VALID_S) + self._attributes(inode)

    def _make(self, parent, name, is_folder):
        inode = self.disk.unused_inode()
        self._take(Make(inode, is_folder))
        self._take(Name(parent, {name: inode}))
        return self._entry(inode)

    def _unknown(self, inode, body):
        """The kernel then does without, or tells the caller that it is not supported."""
        raise OSError(errno.ENOSYS, "")

    def _nothing(self, inode, body):
        pass

    def _init(self, inode, body):
        return struct.pack("<4I4xI40x", 7, 34, WRITE_MAX_BYTES, BIG_WRITES, WRITE_MAX_BYTES)

    def _statfs(self, inode, body):
        return struct.pack("<5Q3I28x", *[1 << 24] * 5, 4096, 255, 4096)

    def _lookup(self, parent, body):
        if inode := self._content(parent).get(*names_in(body)):
            return self._entry(inode)
        raise OSError(errno.ENOENT, "")

    def _getattr(self, inode, body):
        return struct.pack("<Q8x", VALID_S) + self._attributes(inode)

    def _setattr(self, inode, body):
        valid, size_bytes = struct.unpack_from("<I12xQ", body)
        if valid & SETS_SIZE and size_bytes != len(self._content(inode)):
            self._take(Resize(inode, size_bytes))
        return self._getattr(inode, body)

    def _mkdir(self, parent, body):
        return self._make(parent, *names_in(body[8:]), is_folder=True)

    def _create(self, parent, body):
        return self._make(parent, *names_in(body[16:]), is_folder=False) + bytes(16)

    def _unlink(self, parent, body):
        self._take(Name(parent, dict.fromkeys(names_in(body))))

    def _rmdir(self, parent, body):
        if self._content(self._content(parent).get(*names_in(body))):
            raise OSError(errno.ENOTEMPTY, "")
        self._unlink(parent, body)

    def _rename(self, parent, body):
        (old, new), folder = names_in(body[8:]), self._content(parent)
        if struct.unpack_from("<Q", body) != (parent,):
            raise OSError(errno.EXDEV, "")
        if new in folder and stat.S_ISDIR(self._mode(folder[new])) and self._content(folder[new]):
            raise OSError(errno.ENOTEMPTY, "")
        self._take(Name(parent, {old: None, new: folder[old]}))

    def _read(self, inode, body):
        position, size_bytes = struct.unpack_from("<8xQI", body)
        return self._content(inode)[position : position + size_bytes]

    def _write(self, inode, body):
        position, size_bytes = struct.unpack_from("<8xQI", body)
        self._take(Write(inode, position, body[40:]))
        return struct.pack("<I4x", size_bytes)

    def _fallocate(self, inode, body):
        position, size_bytes, mode = struct.unpack_from("<8xQQI", body)
        if mode & ~KEEP_SIZE:
            raise OSError(errno.EOPNOTSUPP, "")
        if not mode and position + size_bytes > len(self._content(inode)):
            self._take(Resize(inode, position + size_bytes))

    def _fsync(self, inode, body):
        self._take(Sync(inode))

    def _syncfs(self, inode, body):
        self._take(SyncAll())

    def _opendir(self, inode, body):
        self.listings.append(list(self._content(inode).items()))
        return struct.pack("<Q8x", len(self.listings) - 1)

    def _readdir(self, inode, body):
        handle, skipped, size_bytes = struct.unpack_from("<QQI", body)
        reply = b""
        for place, (name, child) in enumerate(self.listings[handle][skipped:], skipped + 1):
            raw = name.encode()
            entry = struct.pack("<QQII", child, place, len(raw), self._mode(child) >> 12) + raw
            entry += bytes(-len(entry) % 8)
            if len(reply) + len(entry) > size_bytes:
                break
            reply += entry
        return reply

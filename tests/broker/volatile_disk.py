"""A file system that promises hardly more than POSIX, and what a power cut may leave of it.

- A file's sync keeps its bytes and its length, but not its name.
- A folder's sync keeps the names in it, but not its own name.
- Each sector that was not synced holds any of the contents that it has had since, and the length is
  any that the file has had. So writes are dropped, torn and reordered, and files end in zeros.
- Each change of a name that was not synced is kept or lost. A rename is one change, and changes of
  the same name keep their order. So do those in a folder that was empty at its last sync: that is
  the one promise beyond POSIX, and any file system with a journal makes it.
"""

import copy
from typing import NamedTuple

SECTOR_BYTES = 512
ROOT = 1


class Make(NamedTuple):
    """A new file or folder, which has no name yet."""

    inode: int
    is_folder: bool


class Write(NamedTuple):
    inode: int
    position: int
    data: bytes


class Resize(NamedTuple):
    inode: int
    size_bytes: int


class Name(NamedTuple):
    """One atomic change of a folder. Each name gets an inode, or goes if that is None."""

    inode: int
    names: dict[str, int | None]


class Sync(NamedTuple):
    inode: int


class SyncAll(NamedTuple):
    pass


class Inode:
    """`content` is what a running machine sees: `durable`, and then the `unsynced` steps."""

    def __init__(self, content):
        self.content = content
        self.sync()

    def sync(self):
        self.durable, self.unsynced = self.content.copy(), []

    def change(self, step):
        self.apply(self.content, step)
        self.unsynced.append(step)

    def after_cut(self, random):
        if not self.unsynced:
            return self.durable
        # Were every inode scrambled, one would hardly ever be whole beside another that is lost.
        count = len(self.unsynced)
        kept = random.choice([0, count, random.randint(0, count), None, None])
        if kept is None:
            return self.scrambled(random, random.choice([0.1, 0.5]))
        content = self.durable.copy()
        for step in self.unsynced[:kept]:
            self.apply(content, step)
        return content


class File(Inode):
    @staticmethod
    def apply(content, step):
        """Gives the positions whose bytes may have changed."""
        if isinstance(step, Write):
            content.extend(bytes(max(0, step.position - len(content))))
            content[step.position : step.position + len(step.data)] = step.data
            return range(step.position, step.position + len(step.data))
        removed = range(step.size_bytes, len(content))
        content[step.size_bytes :] = bytes(max(0, step.size_bytes - len(content)))
        return removed

    def scrambled(self, random, loss):
        cached, stored, sizes = self.durable.copy(), self.durable.copy(), [len(self.durable)]
        for step in self.unsynced:
            changed = self.apply(cached, step)
            sizes.append(len(cached))
            if not changed or random.random() < loss:
                continue
            is_torn = random.random() < loss
            first = changed.start - changed.start % SECTOR_BYTES
            for position in range(first, changed.stop, SECTOR_BYTES):
                if not is_torn or random.random() < 0.5:
                    sector = cached[position : position + SECTOR_BYTES].ljust(SECTOR_BYTES, b"\0")
                    self.apply(stored, Write(step.inode, position, sector))
        size_bytes = random.choice([sizes[-1], max(sizes), random.choice(sizes)])
        return stored[:size_bytes].ljust(size_bytes, b"\0")


class Folder(Inode):
    @staticmethod
    def apply(content, step):
        content.update(step.names)
        for name, inode in step.names.items():
            if inode is None:
                del content[name]

    def scrambled(self, random, loss):
        stored, stuck = self.durable.copy(), set()
        for step in self.unsynced:
            if stuck & step.names.keys() or random.random() < loss:
                if not self.durable:
                    break
                stuck |= step.names.keys()
            else:
                self.apply(stored, step)
        return stored


class Disk:
    """A tree is a dict from names to bytes and to trees. The one given here is durable."""

    def __init__(self, tree=None):
        self.inodes, self.labels = {}, {ROOT: "the root"}
        self._plant(tree or {})

    def _plant(self, tree):
        number = self.unused_inode()
        if isinstance(tree, dict):
            folder = self.inodes[number] = Folder({})
            self.apply(Name(number, {name: self._plant(it) for name, it in tree.items()}))
            folder.sync()
        else:
            self.inodes[number] = File(bytearray(tree))
        return number

    def unused_inode(self):
        return ROOT + len(self.inodes)

    def apply(self, step):
        match step:
            case Make(inode, is_folder):
                self.inodes[inode] = Folder({}) if is_folder else File(bytearray())
            case Sync(inode):
                self.inodes[inode].sync()
            case SyncAll():
                for inode in self.inodes.values():
                    inode.sync()
            case Name(inode, names):
                self.inodes[inode].change(step)
                self.labels |= {named: name for name, named in names.items() if named}
            case _:
                self.inodes[step.inode].change(step)

    def copy(self):
        return copy.deepcopy(self)

    def unsynced_count(self):
        """How many folders and segments have something to lose. Indexes nearly always have."""
        return sum(
            isinstance(inode, Folder) or self.labels.get(number, "").endswith(".log")
            for number, inode in self.inodes.items()
            if inode.unsynced
        )

    def after_cut(self, random):
        """One of the trees that a power cut may leave now."""
        return self._tree(ROOT, lambda inode: inode.after_cut(random))

    def synced(self):
        """The tree that is left if all that was not synced is lost."""
        return self._tree(ROOT, lambda inode: inode.durable)

    def cached(self):
        """The tree that a running machine sees."""
        return self._tree(ROOT, lambda inode: inode.content)

    def _tree(self, number, content_of):
        content = content_of(self.inodes[number])
        if isinstance(content, dict):
            return {name: self._tree(content[name], content_of) for name in sorted(content)}
        return bytes(content)

    def describe(self, step):
        label = self.labels.get(getattr(step, "inode", ROOT), "an inode")
        match step:
            case Write(_, position, data):
                return f"a write of {len(data)} bytes at {position} to {label}"
            case Resize(_, size_bytes):
                return f"a resize of {label} to {size_bytes}"
            case Name(_, names):
                changes = [f"{'+' if inode else '-'}{name}" for name, inode in names.items()]
                return f"{' '.join(changes)} in {label}"
        return f"{type(step).__name__} of {label}"


def write_tree(tree, folder):
    for name, content in tree.items():
        if isinstance(content, dict):
            (folder / name).mkdir()
            write_tree(content, folder / name)
        else:
            (folder / name).write_bytes(content)

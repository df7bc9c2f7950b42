"""What any release has stored opens whole, and what a later one has stored is left alone."""

import subprocess
import tarfile
from pathlib import Path

import pytest

import stored_state
from harness import IO_MODES, contents

FIXTURES = sorted((Path(__file__).parents[1] / "fixtures").glob("*.tar.xz"))


def unpacked(broker, fixture):
    with tarfile.open(fixture) as archive:
        archive.extractall(broker.folder, filter="data")
    return [broker.folder / name for name in stored_state.FOLDERS]


def test_what_this_build_writes_has_every_kind_of_file_and_opens(prepare):
    broker = prepare(stored_state.SETTINGS)
    stored_state.write(broker)
    kinds = {path.suffix[1:] for path in broker.folder.glob("[ab]/**/*")}
    of_logs = {"log", "index", "timeindex", "summary", "state", "aborts", "cleaned"}
    assert kinds >= of_logs | {"identity", "folders", "checkpoint", "clean-stop"}
    stored_state.check(broker)


@pytest.mark.parametrize("io_mode", IO_MODES)
@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_what_a_release_wrote_is_sound_and_opens_whole(prepare, fixture, io_mode):
    broker = prepare(stored_state.SETTINGS | {"ringway.log.io.mode": io_mode})
    subprocess.run([broker.binary, "verify", *unpacked(broker, fixture)], check=True)
    stored_state.check(broker)


def test_a_folder_of_a_newer_format_is_refused_untouched(prepare):
    broker = prepare(stored_state.SETTINGS)
    folders = unpacked(broker, FIXTURES[0])
    identity = folders[1] / "ringway.identity"
    identity.write_text(identity.read_text().replace("version=1", "version=999"))
    before = [contents(folder) for folder in folders]
    assert "it has format version 999" in broker.refusal()
    assert [contents(folder) for folder in folders] == before

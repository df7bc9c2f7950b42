"""The checkout's build settings let glommio's C sources compile with the headers of glibc 2.43."""

import json
import os
import subprocess
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
# All that the newer header adds, as far as those sources can tell.
NEWER_FCNTL_H = """
#include_next <fcntl.h>
#ifdef _GNU_SOURCE
#include <linux/openat2.h>
#endif
"""


def glommio_folder():
    command = [
        "cargo",
        "metadata",
        "--locked",
        "--format-version=1",
        "--filter-platform=host-tuple",
    ]
    packages = json.loads(subprocess.check_output(command, cwd=ROOT))["packages"]
    return next(Path(one["manifest_path"]).parent for one in packages if one["name"] == "glommio")


def compile_errors(glommio, folder, settings):
    (folder / "src/include/liburing").mkdir(parents=True)
    (folder / "fcntl.h").write_text(NEWER_FCNTL_H)
    environment = {**os.environ, "LIBS": "", "C_INCLUDE_PATH": str(folder), **settings}
    options = {"cwd": folder, "env": environment, "capture_output": True, "text": True}
    subprocess.run(["sh", glommio / "liburing/configure"], check=True, **options)
    includes = ["-Isrc/include", f"-I{glommio}/liburing/src/include"]
    command = ["cc", "-fsyntax-only", *includes, glommio / "rusturing.c"]
    return subprocess.run(command, check=False, **options).stderr


def test_liburing_compiles_where_fcntl_h_declares_open_how(tmp_path):
    glommio, settings = glommio_folder(), tomllib.loads((ROOT / ".cargo/config.toml").read_text())
    assert "struct open_how" in compile_errors(glommio, tmp_path / "without", {})
    assert "error" not in compile_errors(glommio, tmp_path / "with", settings["env"])

"""The examples inside the `mpi` crate, at the version that the workspace has locked."""

import json
import os
import re
import shutil
from functools import cache, partial
from pathlib import Path

from job import CACHE, HERE, Test, step

CARGO = os.environ.get("CARGO", "cargo")
# The examples that send messages of their own. The others are collectives, which the applications cover on a card.
SENDS = re.compile(r"send|receive")


@cache
def source() -> Path:
    folder = CACHE / "rsmpi"
    if not folder.exists():
        packages = json.loads(step(CARGO, "metadata", "--locked", "--format-version=1", cwd=HERE))["packages"]
        manifest = next(Path(package["manifest_path"]) for package in packages if package["name"] == "mpi")
        copy = shutil.copytree(manifest.parent, CACHE / "rsmpi.new", dirs_exist_ok=True)
        # The cache may lie inside our workspace, which cargo would then take for the crate's own.
        (copy / "Cargo.toml").write_text(manifest.read_text() + "\n[workspace]\n")
        copy.rename(folder)
    return folder


@cache
def built() -> Path:
    options = [
        "--jobs=1",
        "--target-dir=target",
        "--config=profile.dev.debug=false",
        "--config=build.incremental=false",
    ]
    step(CARGO, "build", "--examples", "--features=derive,complex,libffi/system", *options, cwd=source())
    return source() / "target/debug/examples"


def prepare(name: str, _: Path) -> list[Path]:
    return [built() / name]


def tests() -> list[Test]:
    # They check themselves with assertions, so the exit status says it all.
    return [
        Test(
            f"rsmpi/{file.stem}", 4, partial(prepare, file.stem), lambda *_: True, bool(SENDS.search(file.read_text()))
        )
        for file in sorted((source() / "examples").glob("*.rs"))
    ]

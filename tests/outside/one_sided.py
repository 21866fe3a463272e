"""The tests of two libraries that are built on windows: OpenCoarrays and ARMCI-MPI, as Debian has them."""

import shutil
from functools import cache, partial
from pathlib import Path

from job import CACHE, HERE, MPICC, Test, step

# Each runs on four ranks but these.
COARRAY_RANKS = {
    2: "alloc_comp_* async_comp_alloc_2 comp_allocated_* convert* get_array get_convert_* get_self get_static_array "
    "get_with_offset_1d issue-422-send issue-511-* issue-552-* issue-700-* register* send_array send_convert_* "
    "strided_get whole_get_array allocate_as_barrier* coarray_burgers_pde hello_multiverse",
    3: "sendget_convert_* strided_sendget static_event_post_* convert-before-put issue-422-send-get",
    8: "issue-488-* issue-493-* teams_subset sync_team team_number",
}
ARMCI = """onesided onesided_shared onesided_shared_dla mutex mutex_rmw mutex_trylock malloc_irreg malloc_group groups
group_split accs accs_dla puts puts_gets puts_gets_dla putv igop rmw_fadd parmci"""


def unpacked(name: str, kind: str, *packages: str) -> Path:
    """Unpacked and never installed, since they would bring MPICH with them."""
    folder = CACHE / name
    if not folder.exists():
        new = CACHE / f"{name}.new"
        shutil.rmtree(new, ignore_errors=True)
        new.mkdir()
        step(HERE / "debian", CACHE / "apt", kind, *packages, cwd=new)
        for package in new.glob("*.deb"):
            step("dpkg-deb", "--extract", package, new)
        for archive in new.glob("*.orig.tar.?z"):
            step("tar", "xf", archive, "--no-same-owner", "--strip-components=1", cwd=new)
        new.rename(folder)
    return folder


@cache
def libraries() -> Path:
    return unpacked("pgas", "binary", "libcoarrays-openmpi-dev", "libcaf-openmpi-3", "libarmci-mpi-dev")


def coarray_tests() -> list[Test]:
    library = next(file for file in libraries().rglob("libcaf_openmpi.so.3") if file.is_file())

    def test(program: Path) -> Test:
        ranks = max((n for n, names in COARRAY_RANKS.items() if any(map(program.match, names.split()))), default=4)
        command: list[str | Path] = ["env", f"LD_LIBRARY_PATH={library.parent}", program]
        name = f"coarrays/{program.name}"
        short = program.name != "alloc_comp_multidim_shape"  # It takes minutes even over TCP.
        return Test(name, ranks, lambda _: command, lambda text, _: "passed" in text.lower(), short)

    return [test(program) for program in sorted(libraries().rglob("OpenCoarrays-*-tests/*"))]


def prepare_armci(name: str, _: Path) -> list[Path]:
    source = unpacked("armci", "source", "armci-mpi")
    program = source / name
    if not program.exists():
        headers, library = (next(libraries().rglob(file)) for file in ("armci.h", "libarmci-openmpi.a"))
        files = sorted((source / "tests").glob(f"test_{name}*.c")) if name == "parmci" else []
        files = files or [source / "tests" / f"test_{name}.c"]
        step(MPICC, "-w", f"-I{headers.parent}", f"-I{source}/src", *files, library, "-lm", "-o", program)
    return [program]


def armci_tests() -> list[Test]:
    # Each aborts if it finds a wrong value.
    return [Test(f"armci/{name}", 4, partial(prepare_armci, name), lambda *_: True, True) for name in ARMCI.split()]


SUITES = {"coarrays": coarray_tests, "armci": armci_tests}

"""MPICH's tests, from Debian's source package. Each is compiled with Open MPI when it is first run."""

import re
import shutil
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

from job import CACHE, HERE, MPICC, BuildError, Test, step

FOLDERS = {
    "errors": "errors/pt2pt",
    "pt2pt": "pt2pt",
    "threads": "threads/pt2pt",
    "datatype": "datatype",
    "coll": "coll",
    "rma": "rma",
    "rma-errors": "errors/rma",
    "rma-threads": "threads/rma",
}

# What MPICH's configure would find on Linux.
FEATURES = """STDARG_H STDINT_H STRING_H SYS_RESOURCE_H SYS_TIME_H UNISTD_H GETRUSAGE PTHREAD_BARRIER_INIT LONG_DOUBLE
LONG_LONG LONG_LONG_INT _BOOL FLOAT__COMPLEX DOUBLE__COMPLEX LONG_DOUBLE__COMPLEX MPI_INIT_THREAD MPI_WIN_CREATE"""
CONFIGURATION = "".join(f"#define HAVE_{feature} 1\n" for feature in FEATURES.split()) + (
    "#define THREAD_PACKAGE_NAME THREAD_PACKAGE_POSIX\n"
    # Leaves out MPICH's extensions, such as logical operations on floats.
    "#define USE_STRICT_MPI 1\n"
    # sendrecv3 calls this MPI 4 function only when asked to.
    "int MPI_Isendrecv() __attribute__((weak));\n"
)
FLAGS = ["-w", "-pthread", "-DOMPI_OMIT_MPI1_COMPAT_DECLS=0", "-Iinclude", "-Idtpools/include"]

# MPICH sweeps these over six counts and two types, with up to 1,024 random layouts each. We take one count for
# each protocol, and few layouts.
POOLS = {
    "pt2pt": [("pingping", 2), ("pingping_barrier", 2), ("sendrecv1", 2), ("sendself", 1)],
    "coll": [("bcast", 4)],
    "rma": [
        *((name, 2) for name in ("getfence1", "putfence1", "lock_dt", "lock_dt_flush", "lock_dt_flushlocal")),
        *((name, 4) for name in ("accfence1", "accpscw1", "putpscw1", "epochtest", "lock_contention_dt", "lockall_dt")),
        *((f"lockall_dt_flush{kind}", 4) for kind in ("", "all", "local", "localall")),
    ],
}
# These accumulate, which takes a single type.
ONE_TYPE = re.compile("^acc|^lock")
POOL_SHAPES = [("MPI_INT:4+MPI_DOUBLE:8", 17), ("MPI_INT", 65530)]
POOL_LAYOUTS = 4
# Threads that send 16 MiB messages do so this often, where MPICH asks for up to 64 times.
HUGE_ITERATIONS = 2
# Loops that take minutes when ranks outnumber cores, and the values that their macros get instead.
SMALLER = {
    "pt2pt/sendflood": ("LOOP_COUNT", 2000),
    "pt2pt/pingping": ("MAX_TOTAL_MSG_SIZE", 2 << 20),
    "threads/alltoall": ("NUM_ITER", 200),
    "threads/threads": ("LOOPS", 50),
    "threads/multisend2": ("MAX_LOOP", 10),
    "threads/multisend3": ("MAX_LOOP", 2),
    "threads/multisend4": ("MAX_LOOP", 2),
    "coll/nonblocking3": ("MAIN_ITERATIONS", 1000),
    "rma/large_acc_flush_local": ("LOOP", 5),
    "coll/allgatherv4": ("LARGE_BUF", 16 << 10),
}
# Tests that take MPICH's handles for granted: there they are ints, and these two null handles are equal.
MENDED = {
    "threads/mt_probe_impl": (r"(?<=message != )MPI_REQUEST_NULL", "MPI_MESSAGE_NULL"),
    "coll/nonblocking2": (r"int(?= \*(send|recv)types)", "MPI_Datatype"),
    "coll/nonblocking3": (r"int(?= \*(send|recv)types)", "MPI_Datatype"),
}

SHORT_SUITES = ("errors", "pt2pt", "datatype", "rma", "rma-errors")
# These move gigabytes, or hundreds of thousands of messages.
LONG = re.compile(
    r"large|huge_(anysrc|dupcomm)|many|flood|sendall|pingping|65530|bench|contention|contig,|atomic_|flush_"
)


def stale(product: Path) -> bool:
    """This file is the recipe for everything that is compiled here."""
    return not product.exists() or product.stat().st_mtime < Path(__file__).stat().st_mtime


@cache
def source() -> Path:
    folder = CACHE / "mpich"
    if not folder.exists():
        new = CACHE / "mpich.new"
        shutil.rmtree(new, ignore_errors=True)
        new.mkdir()
        step(HERE / "debian", CACHE / "apt", "source", "mpich", cwd=new)
        (archive,) = new.glob("mpich_*.orig.tar.?z")
        step("tar", "xf", archive, "--no-same-owner", "--strip-components=3", "--wildcards", "*/test/mpi/*", cwd=new)
        new.rename(folder)
    return folder


@cache
def library() -> Path:
    archive = source() / "libtests.a"
    if stale(archive):
        for header in ("include/mpitestconf.h", "dtpools/dtpoolsconf.h"):
            (source() / header).write_text(CONFIGURATION)
        files = [source() / f"util/{name}.c" for name in ("mtest", "mtest_common", "dtypes")]
        files += (source() / "dtpools/src").glob("*.c")
        step(MPICC, "-O1", *FLAGS, "-c", *files, cwd=source())
        step("ar", "rcs", archive, *(f"{file.stem}.o" for file in files), cwd=source())
    return archive


@cache
def harness(kind: str) -> Path:
    product = source() / f"mtest_{kind}.o"
    if stale(product):
        step(MPICC, *FLAGS, "-c", f"util/mtest_{kind}.c", cwd=source())
    return product


def automake_words(folder: Path, variable: str) -> list[str]:
    found = re.search(rf"^{variable}\s*=(.*)", (folder / "Makefile.am").read_text(), re.MULTILINE)
    return [word for word in found[1].split() if not word.startswith("$")] if found else []


def edited(suite: str, file: Path) -> Path:
    name = f"{suite}/{file.stem}"
    edits = [MENDED[name]] if name in MENDED else []
    if name in SMALLER:
        macro, value = SMALLER[name]
        edits.append((rf"^#define {macro}\s.*", f"#define {macro} {value}"))
    if not edits:
        return file
    text = file.read_text()
    for old, new in edits:
        text, found = re.subn(old, new, text, flags=re.MULTILINE)
        if not found:
            raise BuildError(f"nothing in {file} matches {old}")
    copy = file.with_suffix(".edited.c")
    copy.write_text(text)
    return copy


def prepare(suite: str, name: str, arguments: list[str], _: Path) -> list[str | Path]:
    folder = source() / FOLDERS[suite]
    program = folder / name
    if stale(program):
        files = [edited(suite, folder / file) for file in automake_words(folder, f"{name}_SOURCES") or [f"{name}.c"]]
        archive = library()  # First, since it writes the headers.
        files += [harness("thread" if "threads" in suite else "single"), archive]
        # Compiling takes longer than running, except in those that fill gigabytes.
        flags = [*FLAGS, "-O1" if "large" in name else "-O0", *automake_words(folder, f"{name}_CPPFLAGS")]
        step(MPICC, *flags, *files, "-lm", "-o", program, cwd=source())
    return [program, *arguments]


def listed(suite: str) -> Iterator[tuple[str, int, list[str]]]:
    """Each run's program, ranks and arguments."""
    folder = source() / FOLDERS[suite]
    testlist = next(file for file in (folder / "testlist.in", folder / "testlist") if file.exists())
    for line in testlist.read_text().replace("@largetest@", "").splitlines():
        if line.strip() and not line.startswith("#"):
            name, ranks, *options = line.split()
            arguments = [option.removeprefix("arg=") for option in options if option.startswith("arg=")]
            if "-count=4194304" in arguments:
                arguments = [f"-iter={HUGE_ITERATIONS}", "-count=4194304"]
            if not any(argument.startswith("-typelist") for argument in arguments):
                yield name, int(ranks), arguments
    for name, size in POOLS.get(suite, []):
        for element, count in POOL_SHAPES:
            counts = [f"-count={count}"] if suite != "pt2pt" else [f"-sendcnt={count}", f"-recvcnt={count}"]
            element = "MPI_INT" if ONE_TYPE.search(name) else element
            yield name, size, [f"-type={element}", *counts, "-seed=1", f"-testsize={POOL_LAYOUTS}"]


def tests(suite: str) -> list[Test]:
    # Lines that differ only in MPICH's own variables are one test here.
    found = {}
    for program, ranks, arguments in listed(suite):
        name = ",".join([f"{suite}/{program}", str(ranks), *(argument.lstrip("-") for argument in arguments)])
        short = suite in SHORT_SUITES and 2 <= ranks <= 4 and not LONG.search(name)
        command = partial(prepare, suite, program, arguments)
        found[name] = Test(name, ranks, command, lambda output, _: "no errors" in output.lower(), short)
    return list(found.values())

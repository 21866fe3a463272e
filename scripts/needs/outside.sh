# shellcheck shell=bash
# What the outside suites and the Slurm test need. See scripts/setup.

# MPICH's binaries are never installed: they would take over mpicc and mpirun.
outside() {
    tests
    need make has make
    need xz-utils has xz
    need libffi-dev has_header ffi.h
    need gfortran has gfortran
    need lammps has lmp
    need lammps-examples test -e /usr/share/lammps/examples/melt/in.melt
    need hpcc has hpcc
    need netpipe-openmpi has NPopenmpi
}

# Slurm and munge are unpacked by the test, since installing them would start their daemons.
slurm() {
    demo
    need libmunge2 has_library libmunge
    need libpmix-dev dpkg-query --status libpmix-dev
}

# shellcheck shell=bash
# What the everyday targets need. See scripts/setup.

compiler() {
    need gcc has cc
    need libc6-dev has_header stdio.h
}

build() {
    compiler
    # Another Open MPI is the user's to provide.
    if [ "${MPICC:-mpicc}" = mpicc ]; then
        need openmpi-bin has mpirun
        need libopenmpi-dev sh -c 'echo "#include <mpi.h>" | mpicc -E -x c -'
    fi
}

demo() {
    build
    need python3 has python3
    need iproute2 has ip
    need util-linux has unshare
    # Open MPI 4.1's mpirun will not start without an ssh command, even on one node.
    need openssh-client has ssh
}

# The software card.
card() {
    compiler
    need libclang-dev has_library 'libclang-[0-9]'
    need libibverbs-dev has_header infiniband/mlx5dv.h
    need ibverbs-providers has_library libmlx5
    need ibverbs-utils has ibv_rc_pingpong
}

tests() {
    demo
    card
    need iproute2 has ss
    need util-linux has nsenter
    need mount has mount
    need hostname has hostname
    need g++ has c++
    need pkg-config has pkg-config
    need perftest has ib_send_bw
    need ucx-utils has ucx_info
    need valgrind has valgrind
}

lint() {
    tests
    need git has git
    need shellcheck has shellcheck
    need python3-venv has_python ensurepip
}

race() {
    demo
    need python3-matplotlib has_python matplotlib
}

bench() {
    race
    ompi5
    need make has make
    need python3-venv has_python ensurepip
    need lammps has lmp
    need lammps-examples test -e /usr/share/lammps/examples/melt/in.melt
    need hpcc has hpcc
}

lab() {
    tests
    guest
}

# The QEMU guest with Soft-RoCE.
guest() {
    need iproute2 has rdma
    need ibverbs-providers has_library libmlx5
    need ibverbs-utils has ibv_devinfo
    need qemu-system-x86 has qemu-system-x86_64
    need busybox-static sh -c 'test -x /bin/busybox && ! ldd /bin/busybox'
    need cpio has cpio
    need kmod has depmod
    need xz-utils has xz
}

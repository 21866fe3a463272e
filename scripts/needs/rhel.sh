# shellcheck shell=bash
# The packages' names on RHEL and its kin: Rocky, Alma, CentOS Stream and Fedora. See scripts/setup.

# rhel_name PACKAGE  Fails for one that they lack.
rhel_name() {
    case $1 in
    gcc | make | python3 | perftest | valgrind | cpio | kmod | git | util-linux | hostname) echo "$1" ;;
    environment-modules | python3-matplotlib) echo "$1" ;;
    libc6-dev) echo glibc-devel ;;
    openmpi-bin) echo openmpi ;;
    libopenmpi-dev) echo openmpi-devel ;;
    iproute2) echo iproute ;;
    mount) echo util-linux ;;
    openssh-client) echo openssh-clients ;;
    g++) echo gcc-c++ ;;
    gfortran) echo gcc-gfortran ;;
    pkg-config) echo pkgconf-pkg-config ;;
    libclang-dev) echo clang-devel ;;
    libibverbs-dev) echo rdma-core-devel ;;
    ibverbs-providers) echo libibverbs ;;
    ibverbs-utils) echo libibverbs-utils ;;
    ucx-utils) echo ucx ;;
    shellcheck) echo ShellCheck ;;
    python3-venv) echo python3-pip ;;
    xz-utils) echo xz ;;
    libffi-dev) echo libffi-devel ;;
    libmunge2) echo munge-libs ;;
    libpmix-dev) echo pmix-devel ;;
    *) return 1 ;;
    esac
}

# advise_without_apt PACKAGE...
advise_without_apt() {
    local package name names=() others=()
    for package; do
        if name=$(rhel_name "$package"); then names+=("$name"); else others+=("$package"); fi
    done
    echo "Packages are missing, and there is no apt-get to install them. Install them, and run this again."
    echo "  By their Debian names: $*"
    [ ${#names[@]} = 0 ] || echo "  On RHEL, Rocky or Alma, with CRB and EPEL enabled: dnf install ${names[*]}"
    [[ " ${names[*]} " != *" openmpi"* ]] || echo "  There, Open MPI also needs: module load mpi/openmpi-$HOSTTYPE"
    [ ${#others[@]} = 0 ] || echo "  These have no known counterpart there: ${others[*]}"
}

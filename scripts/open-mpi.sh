# shellcheck shell=bash
# Facts about the Open MPI of $MPICC, for the scripts that build and install the component.

fail() {
    echo "rustmx: $*" >&2
    exit 1
}

mpicc=$(command -v "${MPICC:-mpicc}") || fail "there is no ${MPICC:-mpicc}. Give Open MPI's compiler wrapper as MPICC."
release=$("$mpicc" --showme:version 2>&1 | sed -n 's/.*Open MPI \([0-9.]*\).*/\1/p') || true
case $release in
4.1.* | 5.0.*) ;;
"") fail "$mpicc is not Open MPI's compiler wrapper. Give that as MPICC." ;;
*) fail "$mpicc belongs to Open MPI $release, but only 4.1 and 5.0 are supported." ;;
esac
# shellcheck disable=SC2034
open_mpi_bin=$(cd "$(dirname "$mpicc")" && pwd)

# shellcheck shell=bash
# Facts about the Open MPI of $MPICC, for the scripts that build and install the component.

fail() {
    echo "rustmx: $*" >&2
    exit 1
}

# Not every shell expands a tilde in make's arguments.
MPICC=${MPICC:-mpicc} OMPI_SRC=${OMPI_SRC-}
MPICC=${MPICC/#\~/$HOME} OMPI_SRC=${OMPI_SRC/#\~/$HOME}

mpicc=$(command -v "$MPICC") || fail "there is no $MPICC. Give Open MPI's compiler wrapper as MPICC."
release=$("$mpicc" --showme:version 2>&1 | sed -n 's/.*Open MPI \([0-9.]*\).*/\1/p') || true
case $release in
4.1.* | 5.0.*) ;;
"") fail "$mpicc is not Open MPI's compiler wrapper. Give that as MPICC." ;;
*) fail "$mpicc belongs to Open MPI $release, but only 4.1 and 5.0 are supported." ;;
esac
# shellcheck disable=SC2034
open_mpi_bin=$(cd "$(dirname "$mpicc")" && pwd)

# shellcheck shell=bash disable=SC2154
# make install, make install-conda, their undoing, make deb, and set-up.

# Each prefix needs the command linked anew, which takes a minute if it is optimised.
unoptimised=(CARGO_PROFILE_RELEASE_{OPT_LEVEL=0,LTO=off,CODEGEN_UNITS=16})

# micromamba's settings and its cache are there. Each test has another.
own_home=$(getent passwd "$(id -u)" | cut -d: -f6)

# The component is built already, and each test says where things go.
run_make() {
    attempt env -u MAKEFLAGS -u PREFIX -u DESTDIR "${unoptimised[@]}" \
        make -o component -o archive "RUSTMX_COMPONENT_DIR=$components" "$@"
}

no_files_in() {
    [ -z "$(find "$@" ! -type d)" ] || fail "no files or links in $*"
}

test_a_plain_install_serves_a_plain_mpirun_line() {
    run_make install
    succeeded
    job -np 2 --wdir / "${named[@]}" "${with_stats[@]}" "$(program ring)"
    ran_on_rustmx
    job -np 2 --wdir / "${named_pml[@]}" "${with_stats[@]}" "$(program ring)"
    ran_on_rustmx
    attempt ~/.local/bin/rustmx info
    says "$HOME/.openmpi/components/mca_mtl_rustmx.so"
    never_says "but the component fits"
    install -D /dev/stdin ~/other/mpirun <<<$'#!/bin/sh\necho "mpirun (Open MPI) 4.0.7"'
    rm ~/.openmpi/components/mca_mtl_rustmx.so
    attempt env "PATH=$HOME/other:$PATH" ~/.local/bin/rustmx info
    says "the mpirun on PATH is Open MPI 4.0.7, but the component fits"
    says "mca_mtl_rustmx.so is missing"
    run_make install
    run_make uninstall
    no_files_in ~/.openmpi ~/.local
}

test_a_staged_install_has_a_modulefile_that_selects_rustmx() {
    prefix="$HOME/site's [own] apps" stage="$HOME/the stage"
    run_make install "PREFIX=$prefix" "DESTDIR=$stage"
    succeeded
    [[ ! -e $prefix && ! -e ~/.openmpi ]] || fail "nothing outside DESTDIR"
    cp -r "$stage$prefix" "$prefix"
    run_make uninstall "PREFIX=$prefix" "DESTDIR=$stage"
    no_files_in "$stage"

    set +u
    # shellcheck source=/dev/null
    . /usr/share/modules/init/bash
    module use "$prefix/share/modulefiles"
    module load rustmx
    job -np 2 "${with_stats[@]}" "$(program ring)"
    ran_on_rustmx
    job -np 2 "${named_pml[@]}" "${with_stats[@]}" "$(program ring)"
    ran_on_rustmx
    attempt rustmx info
    says "$prefix/lib/openmpi/mca_mtl_rustmx.so"
    module unload rustmx
    job -np 2 "${unnamed[@]}" "${with_stats[@]}" "$(program ring)"
    undisturbed

    mkdir ~/site
    for variable in OMPI_MCA_{opal_,}mca_base_component_path; do
        export "$variable=$HOME/site:SYSTEM_DEFAULT"
        module load rustmx
        [[ ${!variable} == "$prefix/lib/openmpi:$HOME/site:SYSTEM_DEFAULT"* ]] || fail "the site's path in ${!variable}"
        job -np 2 "${with_stats[@]}" "$(program ring)"
        ran_on_rustmx
        module unload rustmx
        [ "${!variable}" = "$HOME/site:SYSTEM_DEFAULT" ] || fail "the site's path again, not ${!variable}"
        unset "$variable"
    done

    # A path in the site's parameter file, which the module's variable hides.
    echo "mca_base_component_path = $HOME/site:SYSTEM_DEFAULT" >~/site.conf
    OMPI_MCA_mca_base_param_files=~/site.conf run_make install "PREFIX=$prefix"
    module load rustmx
    attempt printenv OMPI_MCA_opal_mca_base_component_path
    says "$prefix/lib/openmpi:$HOME/site:SYSTEM_DEFAULT"
}

test_the_manuals_lines_make_rustmx_the_default_and_a_job_can_opt_out() {
    mkdir ~/.openmpi
    grep -E '^(opal_mca_base_component_path = /opt|mtl_rustmx_priority =)' docs/install.md |
        sed "s|/opt/[^:]*|$components|" >~/.openmpi/mca-params.conf
    job -np 2 "${with_stats[@]}" "$(program ring)"
    ran_on_rustmx
    job -np 2 "${unnamed[@]}" "${with_stats[@]}" --mca mtl_rustmx_priority 0 "$(program ring)"
    undisturbed
}

test_a_conda_environment_runs_a_job_with_no_path_set() {
    run_make install-conda CONDA_PREFIX=
    failed
    says "activate a conda environment first"

    local environment
    environment=$(realpath "${CARGO_TARGET_DIR:-target}")/conda
    if [ ! -x "$environment/bin/mpirun" ]; then
        HOME=$own_home micromamba create -qy -p "$environment" -c conda-forge openmpi=5.0.7
    fi
    export CONDA_PREFIX=$environment PATH=$environment/bin:$PATH OMPI_CC=cc
    run_make install-conda
    succeeded
    mpicc "$here/programs/ring.c" -o ~/ring
    for way in "${named[*]}" "${named_pml[*]}"; do
        # shellcheck disable=SC2086
        job -np 2 $way "${with_stats[@]}" ~/ring
        ran_on_rustmx
    done
    attempt isolated rustmx info
    says "$environment/lib/openmpi/mca_mtl_rustmx.so"
    never_says "but the component fits"
    run_make uninstall-conda
    [ -z "$(find "$environment"/{bin,lib/openmpi} -name '*rustmx*')" ] || fail "nothing of rustmx left"
}

test_without_apt_the_packages_are_named_for_rhel_too() {
    mkdir ~/bin
    ln -s "$(command -v bash)" "$(command -v dirname)" ~/bin
    attempt env "PATH=$HOME/bin" CARGO=bash MPICC=mpicc scripts/setup build
    failed
    says "By their Debian names: gcc libc6-dev openmpi-bin libopenmpi-dev"
    says "dnf install gcc glibc-devel openmpi openmpi-devel"
    says "module load mpi/openmpi-"
}

test_a_prefix_with_a_colon_is_refused() {
    run_make install "PREFIX=$HOME/a:b"
    failed
    says "a colon separates its folders"
}

test_the_package_runs_a_job() {
    attempt env "${unoptimised[@]}" scripts/build-deb "$components/mca_mtl_rustmx.so" ~
    succeeded
    attempt dpkg-deb --field ~/rustmx_*.deb Depends
    says "libopenmpi"
    dpkg-deb --extract ~/rustmx_*.deb ~/root
    folder=$(ompi_info --parsable --path pkglibdir | cut -d: -f3-)
    # As if installed, but for this job alone.
    for way in "${named[*]}" "${named_pml[*]}"; do
        # shellcheck disable=SC2016,SC2086
        attempt isolated sh -c 'mount -t overlay -o "lowerdir=$HOME/root$0:$0" package "$0" && exec "$@"' "$folder" \
            mpirun --oversubscribe -np 2 $way "${with_stats[@]}" "$(program ring)"
        ran_on_rustmx
    done
    attempt ~/root/usr/bin/rustmx info
    says "$folder/mca_mtl_rustmx.so"
}

# build_for VERSION [SOURCE]  Tries to build for an Open MPI that has no internal headers.
build_for() {
    # shellcheck disable=SC2016
    printf '#!/bin/sh\n[ "$1" = --showme:version ] && echo "mpicc: %s (Language: C)" || echo ~\n' "$1" >~/mpicc
    chmod +x ~/mpicc
    attempt env MPICC=~/mpicc "OMPI_SRC=${2-}" scripts/build-component ~/archive.a ~/component.so
    failed
}

test_missing_headers_ask_for_the_source() {
    build_for "Open MPI 4.1.6"
    says "has no internal headers. Unpack the source of 4.1.6, and give it as OMPI_SRC"
}

test_the_wrong_source_is_refused() {
    build_for "Open MPI 4.1.6" ~
    says "holds no Open MPI source"
    install -D /dev/null ~/"the source/ompi/mca/mtl/mtl.h"
    printf '%s\n' major=4 minor=1 release=5 >~/"the source/VERSION"
    build_for "Open MPI 4.1.6" ~/"the source"
    says "is Open MPI 4.1.5, but $HOME/mpicc is 4.1.6"
}

test_headers_that_differ_from_the_library_are_refused() {
    attempt env "LD_PRELOAD=$(program pretend -shared -fPIC)" PRETEND_LONGER_CONVERTOR=1 \
        scripts/build-component "${CARGO_TARGET_DIR:-target}/release/librustmx_pml_shim.a" ~/component.so
    failed
    says "the headers do not match"
    says opal_convertor_t
}

test_a_tilde_that_the_shell_left_is_expanded() {
    build_for "Open MPI 4.1.6"
    # shellcheck disable=SC2088
    attempt env "MPICC=~/mpicc" "OMPI_SRC=~/source" scripts/build-component ~/archive.a ~/component.so
    says "OMPI_SRC=$HOME/source holds no Open MPI source"
}

test_an_unsupported_mpi_is_refused() {
    build_for "Open MPI 4.0.7"
    says "only 4.1 and 5.0 are supported"
    build_for "MPICH 4.1"
    says "is not Open MPI's compiler wrapper"
}

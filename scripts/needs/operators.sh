# shellcheck shell=bash
# What packaging, its tests and Open MPI 5 need. See scripts/setup.

deb() {
    build
    need dpkg-dev has dpkg-shlibdeps
}

operators() {
    tests
    deb
    need environment-modules test -f /usr/share/modules/init/bash
}

ompi5() {
    tests
    trixie
}

# Fetching and unpacking Debian 13's packages.
trixie() {
    compiler
    need debian-archive-keyring test -f /usr/share/keyrings/debian-archive-trixie-automatic.gpg
    need xz-utils has xz
}

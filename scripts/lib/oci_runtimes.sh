# The other OCI runtimes that the tests run on: crun, and gVisor's runsc. Source it after setup.sh.

# Debian 12's runsc is from 2022. Debian 13's is a static program, which runs on any release.
RUNSC_SUITE=trixie
oci_cache=${XDG_CACHE_HOME:-$HOME/.cache}/contained-executor

# Unpacks the package with apt lists of its own, so the machine's sources and packages stay as they are.
fetch_runsc() (
    local folder keyring=/usr/share/keyrings/debian-archive-keyring.gpg
    [[ -f $keyring ]] || install_packages debian-archive-keyring
    mkdir -p "$oci_cache"
    folder=$(mktemp -d "$oci_cache/fetch.XXXXXX")
    trap 'rm -rf "$folder"' EXIT
    cd "$folder"
    mkdir -p lists/partial cache/archives/partial
    echo "deb [signed-by=$keyring] ${DEBIAN_MIRROR:-http://deb.debian.org/debian} $RUNSC_SUITE main" >sources.list
    local apt=(apt-get -o "Dir::Etc::sourcelist=$folder/sources.list" -o Dir::Etc::sourceparts=-
        -o "Dir::State::lists=$folder/lists" -o "Dir::Cache=$folder/cache" -o Acquire::Languages=none)
    quietly "${apt[@]}" update
    quietly "${apt[@]}" download "runsc/$RUNSC_SUITE"
    quietly dpkg-deb --extract runsc_*.deb unpacked
    mv unpacked/usr/bin/runsc "$oci_cache/runsc"
)

# Has a private engine offer them. `runsc-impostor` is runc under a name like gVisor's.
# Without --network=none, this runsc takes every network namespace of a recent kernel for the host's.
need_oci_runtimes() {
    need_programs crun:crun
    [[ -x $oci_cache/runsc ]] || {
        say "fetching gVisor from Debian $RUNSC_SUITE into $oci_cache"
        fetch_runsc
    }
    export EXECUTOR_ENGINE_SETTINGS='{"runtimes": {
        "runsc": {"path": "'$oci_cache'/runsc", "runtimeArgs": ["--network=none"]},
        "runsc-profiled": {"path": "'$oci_cache'/runsc", "runtimeArgs": ["--network=none", "--profile"]},
        "runsc-impostor": {"path": "runc"},
        "crun": {"path": "'$root'/scripts/lib/crun"}}}'
}

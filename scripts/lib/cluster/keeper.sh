#!/bin/bash
# keeper.sh FOLDER: holds node.sh in namespaces and cgroups of its own until FOLDER/owner is unlocked.
# Its processes, mounts and interfaces end with those namespaces, which leaves the cgroups and FOLDER to remove.
set -eu
folder=$1

groups=()
if [[ -e /sys/fs/cgroup/cgroup.controllers ]]; then
    # Version 2 lets no group but the root have both processes and limited children.
    groups=("/sys/fs/cgroup/${folder##*/}")
else
    while IFS=: read -r _ controllers own; do
        hierarchy=/sys/fs/cgroup/${controllers:-unified}
        hierarchy=${hierarchy/name=/}
        [[ ! -d $hierarchy ]] || groups+=("$hierarchy${own%/}/${folder##*/}")
    done </proc/self/cgroup
fi

make_groups() {
    local group setting
    for group in "${groups[@]}"; do
        mkdir "$group"
        if [[ $group == /sys/fs/cgroup/cpuset/* ]]; then
            for setting in cpuset.cpus cpuset.mems; do
                cat "$group/../$setting" >"$group/$setting"
            done
        fi
    done
}

# Only the first process inside enters the groups, so that the node can name every process in them.
become_node() {
    local enter='for group in "${@:2}"; do echo 1 >"$group/cgroup.procs"; done
        exec unshare --cgroup catatonit -- bash "$0" "$1"'
    echo $BASHPID >"$folder/pid"
    exec setpriv --pdeathsig KILL unshare --ipc --mount --net --pid --uts --fork --kill-child --mount-proc \
        bash -ec "$enter" "${BASH_SOURCE[0]%/*}/node.sh" "$folder" "${groups[@]}"
}

clean_up() {
    local group attempt
    set +e
    touch "$folder/stopped"
    kill -KILL $(jobs -p)
    wait
    # A group is busy until the kernel has ended the last of its processes.
    for group in "${groups[@]}"; do
        for ((attempt = 0; attempt < 600; attempt++)); do
            [[ -d $group ]] || break
            find "$group" -depth -type d -delete || sleep 0.1
        done
    done
    # The owner may still be reading the logs.
    flock "$folder/owner" rm -rf --one-file-system "$folder"
}

trap clean_up EXIT
make_groups
become_node &
flock "$folder/owner" true &
wait -n

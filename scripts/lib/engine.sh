#!/bin/bash
# engine.sh FOLDER GROUP CACHE, as root: a Docker engine on FOLDER/docker.sock, until FOLDER/owner is unlocked.
# Its settings are in FOLDER/daemon.json.
# The kernel drops that lock however its holder ends, so the engine never outlives the run that wanted it.
set -eu
folder=$1 group=$2 cache=$3
PATH=$PATH:/usr/sbin:/sbin
trap 'touch "$folder/stopped"' EXIT

# Two engines cannot share a data root, so each run takes the first one that is free.
mkdir -p "$cache"
for ((slot = 0; ; slot++)); do
    exec 8>"$cache/$slot.lock"
    flock --nonblock 8 && break
done

# With --bridge=none, dockerd deletes docker0. If another engine has made one, keep it out of sight.
apart=
[[ ! -e /sys/class/net/docker0 ]] || apart="unshare --net"

$apart dockerd --config-file "$folder/daemon.json" --host "unix://$folder/docker.sock" --group "$group" \
    --data-root "$cache/$slot" --exec-root "$folder/exec" --pidfile "$folder/pid" \
    --containerd-namespace "executor-$slot" --containerd-plugins-namespace "executor-$slot-plugins" \
    --bridge=none --iptables=false --ip-forward=false --ip-masq=false --shutdown-timeout 2 &
engine=$!
flock "$folder/owner" true 8>&- &
owner_gone=$!

wait -n || true
kill "$engine" "$owner_gone" 2>/dev/null || true
wait
umount "$folder"/exec/netns/* 2>/dev/null || true
rm -rf --one-file-system "$folder/exec"
# An owner that was killed cannot remove its folder.
if [[ -e $folder/stopping ]] || ! flock --nonblock "$folder/owner" true; then
    exit
fi
trap - EXIT
rm -rf --one-file-system "$folder"

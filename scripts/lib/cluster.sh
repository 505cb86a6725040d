#!/usr/bin/env bash
# cluster.sh COMMAND...: runs COMMAND, as root, in the network of a one-node Kubernetes cluster made for it.
# That network has no way out. COMMAND still sees the machine's files, processes and Docker socket, and gets:
#   KUBECONFIG                 the cluster's administrator, for the kubectl on PATH
#   EXECUTOR_TEST_IMAGE        the default image's name in the cluster
#   EXECUTOR_TEST_POD_LOGS     the folder of the pods' log files
#   EXECUTOR_TEST_PACKAGES     what the server's image needs in /usr/local, for the default image's Python
#   CONTAINERD_ADDRESS, CONTAINERD_NAMESPACE   for `ctr images import`
set -euo pipefail
lib=$(dirname -- "${BASH_SOURCE[0]}")
source "$lib/setup.sh"
source "$lib/cluster/programs.sh"

SECONDS_TO_START=180

(($#)) || fail "usage: cluster.sh COMMAND..."
need_cluster_programs
if ! has executor; then
    need_venv
    PATH=$venv/bin:$PATH
fi
engine_answers || exec_with_engine bash "$root/scripts/lib/cluster.sh" "$@"

# Not TMPDIR: a socket's path has about 100 bytes.
folder=$(mktemp -d /tmp/executor-cluster.XXXXXX)
export KUBECONFIG=$folder/kubeconfig KUBECACHEDIR=$folder/cache EXECUTOR_TEST_POD_LOGS=$folder/pod-logs
export CONTAINERD_ADDRESS=$folder/containerd.sock CONTAINERD_NAMESPACE=k8s.io

# The keeper takes the cluster down once this lock is free, and the kernel frees it however this script ends.
exec {owner}>"$folder/owner"
flock "$owner"
env -i PATH="$PATH" setsid bash "$root/scripts/lib/cluster/keeper.sh" "$folder" \
    </dev/null >"$folder/keeper.log" 2>&1 {owner}>&- &
keeper=$!
trap 'trap "" HUP INT TERM; exec {owner}>&-; wait $keeper || true' EXIT
trap 'exit 129' HUP
trap 'exit 130' INT
trap 'exit 143' TERM

await() {
    local deadline=$((SECONDS + SECONDS_TO_START))
    until [[ -e $folder/$1 ]]; do
        if [[ -e $folder/stopped ]] || ((SECONDS > deadline)); then
            tail -n 15 "$folder"/*.log >&2
            fail "the test cluster did not start."
        fi
        sleep 0.1
    done
}

tag=$("$(dirname "$(command -v executor)")/python" -c 'import executor.runtimes.images as i; print(i.default_tag())')
export EXECUTOR_TEST_IMAGE=docker.io/library/$tag
executor image build </dev/null >&2 {owner}>&-
# A cluster that is started inside another's network cannot reach an index, and shares that one's packages.
if [[ -z ${EXECUTOR_TEST_PACKAGES:-} ]]; then
    export EXECUTOR_TEST_PACKAGES=$folder/packages
    version=$(docker run --rm --pull=never --network=none "$tag" python3 -c 'import sys; print("%d.%d" % sys.version_info[:2])')
    uv_pip_install --python-version "$version" --target "$EXECUTOR_TEST_PACKAGES/lib/python$version/dist-packages" \
        --requirements "$root/pyproject.toml" --extra kubernetes --extra serve hatchling
fi
await takes-images
docker save "$tag" {owner}>&- | ctr images import - >/dev/null {owner}>&-
await ready

# In the background, so that a SIGTERM can be passed on. Ctrl-C and a hang-up reach the whole process group.
env --default-signal=INT,QUIT setpriv --pdeathsig KILL nsenter --net="/proc/$(<"$folder/pid")/ns/net" -- "$@" \
    <&0 {owner}>&- &
command=$!
trap : HUP INT
trap 'kill $command' TERM
while kill -0 $command 2>/dev/null; do
    wait $command || true
done
wait $command

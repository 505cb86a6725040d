#!/bin/bash
# node.sh FOLDER: the cluster itself. It mounts over system folders, so only keeper.sh runs it, in new namespaces.
# It makes FOLDER/takes-images, then FOLDER/ready, and ends if any of the cluster's programs does.
set -euo pipefail
[[ $PPID == 1 && $(</proc/1/comm) == catatonit ]] || exit 125
folder=$1
settings=$(cd "${BASH_SOURCE[0]%/*}" && pwd)
export HOME=/run KUBECONFIG=$folder/kubeconfig

NODE_ADDRESS=10.200.0.1
SERVICE_RANGE=10.96.0.0/16
API_SERVICE_ADDRESS=10.96.0.1
CONTROLLERS=clusterrole-aggregation,deployment,garbagecollector,namespace,persistentvolume-binder,podgc
CONTROLLERS+=,pv-protection,pvc-protection,replicaset,resourcequota,root-ca-cert-publisher,serviceaccount

# The kubelet finds its own cgroups as the root of each hierarchy, and so cannot touch the machine's.
narrow_cgroups() {
    local mounts type target options
    mounts=$(findmnt --raw --noheadings --types cgroup,cgroup2 --output FSTYPE,TARGET,FS-OPTIONS)
    while read -r type target options; do
        umount --lazy "$target"
        [[ $type == cgroup ]] || options=rw
        mount -t "$type" -o "${options/,release_agent=*,/,}" "$type" "$target"
    done <<<"$mounts"
    if [[ -e /sys/fs/cgroup/cgroup.controllers ]]; then
        # In version 2, a group that holds processes can give its children no limits.
        mkdir /sys/fs/cgroup/node
        echo 1 >/sys/fs/cgroup/node/cgroup.procs
        echo $$ >/sys/fs/cgroup/node/cgroup.procs
        sed 's/[^ ]*/+&/g' /sys/fs/cgroup/cgroup.controllers >/sys/fs/cgroup/cgroup.subtree_control
    fi
}

make_files() {
    local place setting
    for place in /run /var/lib /var/log; do
        mount -t tmpfs -o mode=755 tmpfs $place
    done
    # On disk, or what a pod writes to an emptyDir would count as its memory.
    mkdir /var/lib/kubelet /var/log/pods "$folder/kubelet" "$folder/pod-logs"
    mount --bind "$folder/kubelet" /var/lib/kubelet
    mount --bind "$folder/pod-logs" /var/log/pods
    # The kubelet writes these settings of the whole machine. It gets plain files instead.
    for setting in vm/{overcommit_memory,panic_on_oom} kernel/{panic,panic_on_oops,keys/root_max{keys,bytes}}; do
        cat "/proc/sys/$setting" >"/run/${setting##*/}"
        mount --bind "/run/${setting##*/}" "/proc/sys/$setting"
    done
    mount --make-rshared /
    mkdir /run/cluster
    cd /run/cluster
    cp "$settings"/{containerd.toml,kubelet.yaml,pods.conflist} .
}

# With the service's address on the node, and the API on the service's port, pods need no kube-proxy to reach it.
make_network() {
    hostname node
    ip link set lo up
    ip address add $NODE_ADDRESS/32 dev lo
    ip address add $API_SERVICE_ADDRESS/32 dev lo
}

# One certificate is the authority, the API server and the kubelet's client. One token is every component's.
make_identities() {
    local token
    openssl req -x509 -newkey rsa:2048 -nodes -days 30 -subj /CN=kubernetes -keyout key.pem -out certificate.pem \
        -addext "subjectAltName=IP:127.0.0.1,IP:$NODE_ADDRESS,IP:$API_SERVICE_ADDRESS,DNS:kubernetes.default.svc" \
        -addext keyUsage=digitalSignature,keyEncipherment,keyCertSign 2>/dev/null
    token=$(openssl rand -hex 16)
    echo "$token,admin,admin,system:masters" >tokens.csv
    cat >"$KUBECONFIG" <<END
apiVersion: v1
kind: Config
current-context: test
contexts: [{name: test, context: {cluster: test, user: admin}}]
users: [{name: admin, user: {token: "$token"}}]
clusters:
  - name: test
    cluster: {server: "https://127.0.0.1:443", certificate-authority-data: "$(base64 -w0 certificate.pem)"}
END
}

import_pause_image() {
    mkdir pause
    tar -C /usr/bin --dereference -cf pause/layer.tar catatonit
    cat >pause/config.json <<END
{"os": "linux", "architecture": "$(dpkg --print-architecture)",
 "config": {"User": "65535:65535", "Entrypoint": ["/catatonit", "-P"]},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$(sha256sum <pause/layer.tar | cut -d' ' -f1)"]}}
END
    echo '[{"Config": "config.json", "RepoTags": ["localhost/pause:1"], "Layers": ["layer.tar"]}]' >pause/manifest.json
    tar -C pause -c config.json layer.tar manifest.json |
        ctr --address "$folder/containerd.sock" --namespace k8s.io images import -
}

started=()
start() {
    "$@" >"$folder/$1.log" 2>&1 &
    started+=($!)
}

await() {
    local pid
    until "$@" >/dev/null 2>&1; do
        for pid in "${started[@]}"; do
            kill -0 "$pid"
        done
        sleep 0.3
    done
}

narrow_cgroups
make_files
make_network
make_identities

# Every pull goes to a closed port on loopback, so an unknown image fails at once and no name is looked up.
HTTPS_PROXY=http://127.0.0.1:1 HTTP_PROXY=http://127.0.0.1:1 NO_PROXY=$NODE_ADDRESS \
    start containerd --config containerd.toml --address "$folder/containerd.sock"
start etcd --data-dir /var/lib/etcd --unsafe-no-fsync --heartbeat-interval 500 --election-timeout 2500 \
    --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379 \
    --listen-peer-urls http://127.0.0.1:2380
# No controller looks after nodes, so none would lift the taint that a new one gets.
# The cost estimate asks etcd for progress reports, which conda-forge's is too old to give.
start kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address $NODE_ADDRESS --secure-port 443 \
    --service-cluster-ip-range $SERVICE_RANGE --authorization-mode RBAC --token-auth-file tokens.csv \
    --allow-privileged --disable-admission-plugins TaintNodesByCondition --enable-priority-and-fairness=false \
    --feature-gates SizeBasedListCostEstimate=false --tls-cert-file certificate.pem --tls-private-key-file key.pem \
    --kubelet-client-certificate certificate.pem --kubelet-client-key key.pem \
    --kubelet-preferred-address-types InternalIP --service-account-issuer https://kubernetes.default.svc \
    --service-account-key-file certificate.pem --service-account-signing-key-file key.pem

await test -S "$folder/containerd.sock"
import_pause_image
touch "$folder/takes-images"

await kubectl get --raw /readyz
component=(--kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0 --kube-api-qps 500 --kube-api-burst 1000)
start kube-controller-manager "${component[@]}" --controllers $CONTROLLERS --root-ca-file certificate.pem
start kube-scheduler "${component[@]}"
start kubelet --config kubelet.yaml --kubeconfig "$KUBECONFIG" --node-ip $NODE_ADDRESS \
    --container-runtime-endpoint "unix://$folder/containerd.sock"

kubectl create --validate=false -f - <<END
{"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "alternate"}, "handler": "alternate"}
{"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "not-gvisor"}, "handler": "alternate"}
END
await kubectl get serviceaccount/default configmap/kube-root-ca.crt
await kubectl wait --for condition=Ready --timeout 5s node/node
touch "$folder/ready"
wait -n "${started[@]}"

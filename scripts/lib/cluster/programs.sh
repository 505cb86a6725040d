# The test cluster's programs. No system service is made for the cluster.

KUBERNETES_VERSION=1.34

has_kubernetes() {
    local program
    for program in etcd kube-apiserver kube-controller-manager kube-scheduler kubelet kubectl; do
        has $program || return 1
    done
}

need_cluster_programs() {
    ((EUID == 0)) || fail "the test cluster runs a kubelet, which needs root."
    export PATH=$PATH:/usr/sbin:/sbin
    need_programs /usr/lib/cni/ptp:containernetworking-plugins catatonit:catatonit containerd:containerd \
        docker:docker.io ip:iproute2 openssl:openssl runc:runc
    has_kubernetes && return 0

    local prefix=${XDG_CACHE_HOME:-$HOME/.cache}/contained-executor/kubernetes-$KUBERNETES_VERSION
    mkdir -p "${prefix%/*}"
    {
        flock 9
        if [[ ! -e $prefix/installed ]]; then
            has micromamba || fail "the test cluster needs micromamba, to install Kubernetes from conda-forge." \
                "Or put etcd, kube-apiserver, kube-controller-manager, kube-scheduler, kubelet and kubectl on PATH."
            say "installing Kubernetes $KUBERNETES_VERSION in $prefix"
            rm -rf "$prefix"
            quietly micromamba create --yes --prefix "$prefix" --override-channels --channel conda-forge \
                etcd kubernetes-{client,node,server}=$KUBERNETES_VERSION
            touch "$prefix/installed"
        fi
    } 9>"$prefix.lock"
    PATH=$prefix/bin:$PATH
}

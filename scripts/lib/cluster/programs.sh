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

    local prefix
    prefix=$(conda_folder kubernetes-$KUBERNETES_VERSION etcd kubernetes-{client,node,server}=$KUBERNETES_VERSION)
    PATH=$prefix/bin:$PATH
}

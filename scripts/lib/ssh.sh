# OpenSSH, for the tests to start on loopback. The system's own server is never started.

need_ssh() {
    local switch=/etc/ssh/sshd_not_to_be_run
    need_programs ssh:openssh-client
    if ! has sshd; then
        has apt-get || fail "install OpenSSH's server, with sshd on PATH, then try again."
        need_root "install OpenSSH's server, with $switch to keep its service off" \
            "To do it yourself: sudo apt-get install openssh-server"
        $sudo touch $switch
        install_packages openssh-server
    fi
    # Root's sshd needs this folder, which only the service would make.
    ((EUID)) || mkdir -p /run/sshd
}

#!/usr/bin/env bash
# build.sh FOLDER short|full PYTHON_PACKAGES: as root, writes the virtual machine's disk, kernel and initrd.
# Everything is installed and compiled from outside, since the machine has no network and may be emulated.
set -euo pipefail
here=$(cd "${BASH_SOURCE[0]%/*}" && pwd)
folder=$1 size=$2 python_packages=$3
tree=$folder/tree

SANDBOX=ca-certificates,git,procps,python3
MACHINE=(
    apparmor bubblewrap crun dbus dbus-user-session docker-cli docker.io e2fsprogs iproute2 iptables kmod
    libpam-systemd linux-image-amd64 nftables openssh-server podman rootlesskit runsc slirp4netns sudo
    systemd-sysv udev uidmap
)
SELINUX=(policycoreutils selinux-policy-default selinux-utils)

# The hooks below run while mmdebstrap has /dev and /proc in the tree.
install() { chroot "$tree" apt-get install --yes --quiet --no-install-recommends "$@"; }

save_container_image() {
    tar -C "$tree" --one-file-system -cf "$folder/image.tar" \
        --exclude='./var/cache/apt/*' --exclude='./var/lib/apt/lists/*' --exclude='./etc/apt' \
        --exclude=./etc/hostname --exclude=./etc/resolv.conf --exclude='./dev/*' --exclude='./tmp/*' .
}

fill() {
    # Enough to compile the project's byte code out here.
    mkdir "$folder/python"
    cp -al "$tree/usr" "$folder/python"
    if [[ $size == full ]]; then
        install $(<"$here/../../../images/packages.txt")
        save_container_image
        MACHINE+=("${SELINUX[@]}")
    fi
    cp -R "$here/files/." "$tree"
    # Of the kernel's 4,000 modules, those for hardware would only take time.
    printf 'path-exclude=/usr/lib/modules/*/kernel/%s/*\n' sound drivers/{gpu,media,net,scsi,staging,usb} \
        >"$tree/etc/dpkg/dpkg.cfg.d/vm"
    echo 'path-include=/usr/lib/modules/*/kernel/drivers/net/[tv][ue][nt]*.ko*' >>"$tree/etc/dpkg/dpkg.cfg.d/vm"
    install "${MACHINE[@]}"
    [[ $size != full ]] || chroot "$tree" semodule --noreload --install /etc/ssh/ssh-on-port.cil
    cp -R "$python_packages" "$tree/opt/packages"
    chroot "$tree" bash /usr/local/sbin/prepare-machine
}

if [[ ${4:-} == fill ]]; then
    fill
    exit
fi

umask 022
mmdebstrap --variant=apt --format=directory --include=$SANDBOX \
    --dpkgopt=force-unsafe-io --dpkgopt=force-confold \
    --dpkgopt='path-exclude=/usr/share/man/*' --dpkgopt='path-exclude=/usr/share/doc/*' \
    --dpkgopt='path-exclude=/usr/share/locale/*/*' \
    --customize-hook="$(printf '%q ' bash "$here/build.sh" "$@") fill" trixie "$tree"

echo vm >"$tree/etc/hostname"
: >"$tree/etc/resolv.conf"
if [[ $size == full ]]; then
    mv "$folder/image.tar" "$tree/opt"
    chroot "$tree" setfiles -F -m -c /etc/selinux/default/policy/"$(ls "$tree/etc/selinux/default/policy")" \
        /etc/selinux/default/contexts/files/file_contexts /
fi
cp "$tree"/boot/vmlinuz-* "$folder/kernel"
cp "$tree"/boot/initrd.img-* "$folder/initrd"
mke2fs -q -t ext4 -d "$tree" "$folder/disk" 24G
rm -rf --one-file-system "$tree"
chown -hR --reference="$folder" "$folder"

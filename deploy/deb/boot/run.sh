#!/usr/bin/env bash
# Boots Debian under QEMU, with real systemd, kernel WireGuard and kernel TLS, and runs
# guest.sh, or another script, there against a package. It needs root and mmdebstrap, and
# takes some minutes, so CI leaves it out; run it when the units or the package change.
#
#   deploy/deb/boot/run.sh dist/sandmesh_*_amd64.deb [SCRIPT]
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
readonly here deb=${1:?name the amd64 package}
readonly tools="${SANDMESH_TEST_TOOLS:-$HOME/.cache/sandmesh-test-tools}"
readonly system=$tools/debian
readonly packages=systemd,systemd-sysv,dbus,udev,kmod,iproute2,curl,busybox-static,nodejs,docker.io,apparmor,linux-image-cloud-amd64

[[ $(cat "$system/complete" 2>/dev/null) == "$packages" ]] || {
  rm -rf "$system"
  mmdebstrap --quiet --variant=apt --include="$packages" bookworm "$system"
  echo "$packages" >"$system/complete"
}

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp -a "$system" "$work/root"
cp "$deb" "$work/root/sandmesh.deb"
install "${2:-$here/guest.sh}" "$work/root/guest.sh"
mke2fs -q -t ext4 -d "$work/root" "$work/disk" 3G

# QEMU exits 0 whatever happens in the guest, so the guest prints its verdict.
timeout 30m qemu-system-x86_64 -accel tcg -cpu max -smp 2 -m 1536 -nodefaults -display none -serial stdio -nic none -no-reboot \
  -drive "file=$work/disk,format=raw,if=virtio" -kernel "$system"/boot/vmlinuz-* -initrd "$system"/boot/initrd.img-* \
  -append 'root=/dev/vda rw console=ttyS0 quiet panic=-1 systemd.run=/guest.sh systemd.run_success_action=poweroff-immediate systemd.run_failure_action=poweroff-immediate' \
  </dev/null | tee "$work/console"
grep -q '^PASS' "$work/console"

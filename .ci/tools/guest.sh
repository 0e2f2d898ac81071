#!/usr/bin/env bash
# Prepares the QEMU guest in which kernel TLS and kernel WireGuard are tested:
# a Debian kernel, and an initramfs of busybox and the modules. Nothing is installed.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

readonly out="${SANDMESH_TEST_TOOLS:-$HOME/.cache/sandmesh-test-tools}/guest"
readonly meta="${SANDMESH_GUEST_KERNEL:-linux-image-cloud-amd64}"
readonly modules=(tls gcm ctr ghash-generic aesni-intel chacha20poly1305 chacha_generic poly1305_generic wireguard veth tun)
stamp="$meta $(sha256sum <"$0")"
[[ $(cat "$out/stamp" 2>/dev/null) == "$stamp" ]] && exit 0

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
chmod 777 "$work" # apt downloads as its own user
cd "$work"

download() {
  local package
  package=$(apt-cache depends "$meta" | awk '$1 == "Depends:" && $2 ~ /^linux-image/ { print $2 }')
  apt-get download -qq "${package:-$meta}" # a package that depends on no kernel is one itself
}
download || { apt-get update -qq && download; }
dpkg -x linux-image-*.deb kernel
[[ -d kernel/lib ]] || ln -s usr/lib kernel/lib
release=$(ls kernel/lib/modules)
depmod -b kernel "$release"

mkdir -p root/{bin,dev,proc,sys,tmp,var/run,modules}
cp "$(command -v busybox)" root/bin/busybox
# The list is in loading order. A module that is built in has no file, and is left out.
modprobe --all --show-depends --dirname kernel --set-version "$release" "${modules[@]}" |
  awk '$1 == "insmod" && !seen[$2]++ { print $2 }' |
  while read -r file; do
    xz --decompress --stdout --force "$file" >"root/modules/$(basename "$file" .xz)"
    basename "$file" .xz >>root/modules/order
  done

mkdir -p "$out"
cp "kernel/boot/vmlinuz-$release" "$out/vmlinuz"
(cd root && find . | cpio --quiet --create --format newc) >"$out/initramfs"
echo "$stamp" >"$out/stamp"

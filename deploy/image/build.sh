#!/usr/bin/env bash
# Builds the container image, as sandmesh:ARCH for each architecture. The machine's own is also sandmesh:latest.
#
#   deploy/image/build.sh [amd64] [arm64]    default: both
#
#   IMAGE     the name, such as registry.example.com/sandmesh
#   ENGINE    docker or podman; default: docker
#   CA_ROOTS  a PEM file of the roots to trust; default: this machine's
#   PROGRAMS  the folders of cmd/ to put in it
set -euo pipefail
cd "$(dirname "$0")/../.."

declare -a architectures=("$@") programs
((${#architectures[@]})) || architectures=(amd64 arm64)
read -ra programs <<<"${PROGRAMS:-sandmesh sandmesh-kube}"
readonly image=${IMAGE:-sandmesh} engine=${ENGINE:-docker} roots=${CA_ROOTS:-/etc/ssl/certs/ca-certificates.crt}

fail() { echo "build.sh: $1" >&2 && exit 1; }
[[ -s $roots ]] || fail "no CA roots in $roots: name a PEM file in CA_ROOTS, such as /etc/ssl/cert.pem"
command -v "$engine" >/dev/null || fail "no $engine: install it, or set ENGINE=podman"
for arch in "${architectures[@]}"; do
  [[ $arch == amd64 || $arch == arm64 ]] || fail "$arch is neither amd64 nor arm64"
done

stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
umask 022 # any user may run the programs

for arch in "${architectures[@]}"; do
  root=$stage/$arch/$arch
  mkdir -p "$root"/{etc/ssl/certs,usr/bin,var/lib/sandmesh}
  mkdir -m 1777 "$root/tmp" # for SQLite's large sorts
  install -m 0644 "$roots" "$root/etc/ssl/certs/ca-certificates.crt"
  CGO_ENABLED=0 GOOS=linux GOARCH=$arch go build -ldflags='-s -w' -o "$root/usr/bin/" "${programs[@]/#/./cmd/}"

  declare -a tags=(--tag "$image:$arch")
  [[ $arch != "$(go env GOHOSTARCH)" ]] || tags+=(--tag "$image:latest")
  "$engine" build --platform "linux/$arch" --build-arg "TARGETARCH=$arch" "${tags[@]}" --file deploy/image/Dockerfile "$stage/$arch"
done

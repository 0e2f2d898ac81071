#!/usr/bin/env bash
# Runs inside the guest of run.sh, and measures what idle tunnels cost with kernel TLS.
# Emulation leaves memory and descriptors as they are; the share of a core means nothing here.
set -euo pipefail
exec >/dev/console 2>&1

ip link set lo up
dpkg -x /sandmesh.deb /tmp/package
modprobe tls
ulimit -n 65536
/tmp/package/usr/bin/sandmesh-sim bench tunnels --quick 4000 | tee /tmp/figures
# The benchmark exits 0 after a gap or a missed goal.
grep -q '> KiB each, forwarder, kTLS: .*: met)' /tmp/figures
grep -q '> descriptors each, forwarder, kTLS: .*: met)' /tmp/figures
echo PASS

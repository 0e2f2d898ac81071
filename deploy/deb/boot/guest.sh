#!/usr/bin/env bash
# Runs inside the guest of run.sh. The machine itself follows docs/install.md; a
# second node in a namespace makes its traffic cross WireGuard in both directions.
set -euo pipefail
exec >/dev/console 2>&1
trap 'echo "FAIL at line $LINENO"; dmesg | tail -n 40; journalctl --no-pager -n 60 -u "sandmesh*"; tail -n 20 /tmp/*.log' ERR
readonly peer=/tmp/peer
declare -a streams=()

ip netns add peer
ip link add wire type veth peer name wire netns peer
ip addr add 198.18.0.1/24 dev wire && ip link set wire up
ip -n peer addr add 198.18.0.2/24 dev wire && ip -n peer link set wire up && ip -n peer link set lo up

echo "== install"
dpkg -i /sandmesh.deb
sandmesh init --name ams --region ams --advertise 198.18.0.1 --domain mesh.test --set forwarder.networks=127.0.0.0/8
systemctl enable --now sandmesh.target
sandmesh status --wait 5m
sandmesh invite --roles edge,worker >/tmp/token
ip netns exec peer sandmesh join --token-file /tmp/token --dir $peer --name sjc --region sjc --advertise 198.18.0.2 --set forwarder.networks=127.0.0.0/8
ip netns exec peer sandmesh run --dir $peer >/tmp/peer.log 2>&1 &
sandmesh status --wait 5m --dir $peer
sandmesh status | tee /tmp/status
grep -q 'backhaul .* kernel' /tmp/status
grep -q 'forwarder .* ktls' /tmp/status

echo "== publish"
mkdir -p /tmp/www/cgi-bin
echo hello >/tmp/www/index.html
printf '#!/bin/sh\necho; while [ ! -e /tmp/end ]; do echo tick; sleep 1; done; echo complete\n' >/tmp/www/cgi-bin/stream
chmod +x /tmp/www/cgi-bin/stream
busybox httpd -p 127.0.0.1:3000 -h /tmp/www
ip netns exec peer busybox httpd -p 127.0.0.1:3000 -h /tmp/www
for worker in ams sjc; do sandmesh publish "on-$worker" --worker $worker --target 127.0.0.1 --port 3000 --public; done

# fetch WORKER PATH goes through the other node's edge.
fetch() {
  local edge=198.18.0.1
  [[ $1 == sjc ]] || edge=198.18.0.2
  curl -sSfN --cacert /var/lib/sandmesh/ca.pem --resolve "3000-on-$1.mesh.test:443:$edge" "https://3000-on-$1.mesh.test/$2"
}
for worker in ams sjc; do
  fetch $worker index.html | grep -x hello
  fetch $worker cgi-bin/stream >"/tmp/$worker.stream" &
  streams+=($!)
  until grep -q tick "/tmp/$worker.stream"; do sleep 1; done
done

echo "== upgrade under open streams"
before=$(systemctl show -p MainPID sandmesh-edge sandmesh-forwarder | grep . | sort)
dpkg -i /sandmesh.deb
while systemctl show -p MainPID sandmesh-edge sandmesh-forwarder | grep -qxF "$before"; do sleep 1; done
sleep 45 # longer than the watchdog waits for the successors
sandmesh status --wait 5m
for worker in ams sjc; do fetch $worker index.html | grep -x hello; done
touch /tmp/end
for stream in "${streams[@]}"; do wait "$stream"; done
grep -x complete /tmp/ams.stream
grep -x complete /tmp/sjc.stream
[[ $(systemctl show --value -p NRestarts 'sandmesh-*' | grep . | sort -u) == 0 ]]
for direction in Tx Rx; do grep -E "^Tls${direction}Sw[[:space:]]+[1-9]" /proc/net/tls_stat; done

echo "== doctor"
sandmesh doctor
dpkg -r sandmesh
echo PASS

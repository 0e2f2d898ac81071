#!/usr/bin/env bash
# Runs inside the guest of run.sh. The machine itself follows docs/guides/install.md; a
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

echo "== install, on a host without IPv6 and with a hook in Node.js"
for devices in all default; do echo 1 >/proc/sys/net/ipv6/conf/$devices/disable_ipv6; done
dpkg -i /sandmesh.deb
cat >/usr/local/bin/hook <<'END'
#!/usr/bin/node
let sum = 0;
for (let i = 0; i < 1e6; i++) sum += i; // long enough to be compiled
require("fs").writeFileSync("/var/lib/sandmesh/hook.out", `${sum}\n`);
END
chmod +x /usr/local/bin/hook
sandmesh init --name ams --region ams --advertise 198.18.0.1 --domain mesh.test --roles control,edge,worker \
  --set forwarder.networks=127.0.0.0/8,172.17.0.0/16 --set egress.networks=172.17.0.0/16 --set worker.hook=/usr/local/bin/hook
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

sandmesh publish sleepy --target 127.0.0.2 --port 3000 --public --idle-timeout 1s

# within SECONDS COMMAND... repeats the command until it succeeds.
within() {
  local deadline=$((SECONDS + $1))
  until "${@:2}"; do
    ((SECONDS < deadline)) || return 1
    sleep 0.2
  done
}
within 120 grep -sx 499999500000 /var/lib/sandmesh/hook.out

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

echo "== a container of Docker's, under a policy"
ip -n peer addr add 203.0.113.1/24 dev wire && ip -n peer addr add 203.0.113.2/24 dev wire # the internet
ip route add 203.0.113.0/24 dev wire
ip netns exec peer busybox httpd -p 0.0.0.0:8080 -h /tmp/www
systemctl start docker
systemctl enable --now sandmesh-docker
tar -c -C /bin busybox -C /tmp www | docker import - busybox
docker run -d --name on-docker -l sandmesh.ports=3000 -l sandmesh.access=public \
  -l sandmesh.egress='{"default": "deny", "allow": ["203.0.113.1:8080"]}' busybox /busybox httpd -f -p 0.0.0.0:3000 -h /www
reaches() { docker exec on-docker /busybox wget -qO- "http://$1:8080/" | grep -x hello; }
is_governed() { reaches 203.0.113.1 && ! reaches 203.0.113.2 && fetch docker index.html | grep -x hello; }
curl -sSf http://203.0.113.2:8080/ | grep -x hello
within 120 is_governed

echo "== upgrade under open streams"
reloaded=(sandmesh-edge sandmesh-forwarder sandmesh-egress)
before=$(systemctl show -p MainPID "${reloaded[@]}" | grep . | sort)
dpkg -i /sandmesh.deb
while systemctl show -p MainPID "${reloaded[@]}" | grep -qxF "$before"; do sleep 1; done
sleep 45 # longer than the watchdog waits for the successors
sandmesh status --wait 5m
for worker in ams sjc; do fetch $worker index.html | grep -x hello; done
is_governed
systemctl is-active sandmesh-docker

edge() { systemctl show --value -p "$1" sandmesh-edge; }
edge_is_not() { [[ $(edge MainPID) != "$1" && $(edge MainPID) != 0 ]]; }
serves() { fetch sjc index.html | grep -x hello; }

echo "== a successor crashes while its parent drains"
crashed=$(edge MainPID) began=$SECONDS
kill -KILL "$crashed"
within 10 edge_is_not "$crashed" # the watchdog would take 20 s or more
echo "replaced after $((SECONDS - began)) s"
within 120 serves

echo "== a successor hangs for longer than the watchdog waits"
healthy=$(edge MainPID)
mv /usr/bin/sandmesh /usr/bin/sandmesh.good
printf '#!/bin/sh\nexec sleep 1000\n' >/usr/bin/sandmesh && chmod +x /usr/bin/sandmesh
systemctl reload sandmesh-edge
reload_failed() { sandmesh.good status | grep 'the last reload of edge failed'; }
within 120 reload_failed
mv /usr/bin/sandmesh.good /usr/bin/sandmesh
[[ $(edge MainPID) == "$healthy" ]]
serves

touch /tmp/end
for stream in "${streams[@]}"; do wait "$stream"; done
grep -x complete /tmp/ams.stream
grep -x complete /tmp/sjc.stream
[[ $(systemctl show --value -p NRestarts 'sandmesh-*' | grep . | sort -u) == 0 ]]
for direction in Tx Rx; do grep -E "^Tls${direction}Sw[[:space:]]+[1-9]" /proc/net/tls_stat; done

echo "== a successor crashes whose parent has left, while an older process drains"
rm /tmp/end
fetch sjc cgi-bin/stream >/tmp/cut.stream &
within 120 grep -q tick /tmp/cut.stream
for _ in 1 2; do
  parent=$(edge MainPID)
  systemctl reload sandmesh-edge
  within 120 edge_is_not "$parent"
done
within 120 test ! -e "/proc/$parent"
crashed=$(edge MainPID) began=$SECONDS
kill -KILL "$crashed"
within 20 edge_is_not "$crashed" # stop.drain_timeout would take 30 s
echo "restarted after $((SECONDS - began)) s"
within 120 serves
sandmesh status --wait 5m

echo "== the egress service stops, and the container is paused"
systemctl stop sandmesh-egress
if reaches 203.0.113.1; then false; fi
systemctl start sandmesh-egress
within 120 is_governed
docker pause on-docker
is_paused() { sandmesh ls | grep 'on-docker .*paused'; }
within 120 is_paused
docker rm -f on-docker
is_gone() { sandmesh ls >/tmp/rows && ! grep on-docker /tmp/rows; }
within 120 is_gone

echo "== doctor"
sandmesh doctor
dpkg -r sandmesh
echo PASS

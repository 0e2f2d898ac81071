package e2e

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

// A dockerMesh is an edge, and a confined worker with Podman, `sandmesh docker` and the egress service.
type dockerMesh struct {
	*outbound
	edge, worker *member
	podman       *podman
	adapter      *rig.Process
	visits       *http.Client
	catalog      *client.Client // the edge's
}

func newDockerMesh(t *testing.T) *dockerMesh {
	d := &dockerMesh{outbound: withInternet(t)}
	host, err := d.AddHost("worker")
	check(t, err)
	d.podman = d.podmanOn(host)
	d.edge = d.add(rig.NodeSpec{Name: "edge", Region: "ams", Roles: "edge"})
	d.worker = d.setUpOnline(rig.NodeSpec{Name: "worker", Region: "ams", Roles: "worker", InviteFlags: []string{}, Host: host}, true)
	d.start(d.worker, "")
	d.visits, d.catalog = d.client(d.edge), client.Local(d.edge.Dir)
	t.Cleanup(d.catalog.Close)
	d.startAdapter()
	return d
}

func (d *dockerMesh) startAdapter() {
	d.t.Helper()
	var err error
	d.adapter, err = d.worker.StartCommand(d.worker.Command(context.Background(), "docker", "--host", "unix://"+podmanSocket))
	check(d.t, err)
	d.logs("watching containers")
}

func (d *dockerMesh) logs(text string) {
	d.t.Helper()
	eventually(d.t, func() error { return holds(d.adapter.Log(), text) })
}

func (d *dockerMesh) serves(url, name string) {
	d.t.Helper()
	eventually(d.t, func() error { return answers(d.visits, url, http.StatusOK, name) })
}

// hasRows waits until the rows are exactly these, as states by id.
func (d *dockerMesh) hasRows(want map[string]string) {
	d.t.Helper()
	eventually(d.t, func() error {
		got := map[string]string{}
		_, err := d.catalog.Each(d.t.Context(), client.Filter{}, func(row client.Sandbox) error {
			got[row.ID] = row.State
			return nil
		})
		if err == nil && !maps.Equal(got, want) {
			err = fmt.Errorf("the rows are %v, want %v", got, want)
		}
		return err
	})
}

func (d *dockerMesh) row(id string) client.Sandbox {
	d.t.Helper()
	row, err := d.catalog.Get(d.t.Context(), id)
	check(d.t, err)
	return row
}

func TestLabelledContainersGetURLs(t *testing.T) {
	d := newDockerMesh(t)
	p := d.podman

	t.Log("the one label gives a private URL")
	url := p.app("happy_turing", appImage, "--label", "sandmesh.ports=8080", "--label", fmt.Sprintf("sandmesh.token_sha256=%x", sha256.Sum256([]byte("secret"))))
	withToken := strings.Replace(url, "https://", "https://x:secret@", 1)
	t.Logf("served %v after `podman run` returned", eventually(t, func() error { return answers(d.visits, withToken, http.StatusOK, "happy_turing") }))
	check(t, answers(d.visits, url, http.StatusUnauthorized, "token_required"))

	t.Log("a restart keeps the row, at a new address and device")
	before := d.row("happy-turing")
	p.do("stop", "--time", "0", "happy_turing")
	d.hasRows(map[string]string{"happy-turing": client.Paused})
	p.do("start", "happy_turing")
	d.serves(withToken, "happy_turing")
	after := d.row("happy-turing")
	if after.Life != before.Life || after.Target == before.Target || after.Device == before.Device || after.Target != p.inspect("happy_turing", ".NetworkSettings.IPAddress") {
		t.Errorf("the row was %+v, and is %+v", before, after)
	}

	t.Log("an idle container is paused, and a request wakes it")
	sleepy := p.app("sleepy", appImage, public("idle_timeout=2")...)
	d.serves(sleepy, "sleepy")
	d.hasRows(map[string]string{"happy-turing": client.Running, "sleepy": client.Paused})
	p.do("wait", "--condition", "paused", "sleepy")
	check(t, answers(d.visits, sleepy, http.StatusOK, "sleepy"))
	p.do("rm", "--force", "--time", "0", "sleepy")
	d.hasRows(map[string]string{"happy-turing": client.Running})

	t.Log("what is refused is named, and harms no other")
	p.do("import", "--change", "LABEL sandmesh.ports=8080", p.rootfs, "localhost/labelled")
	p.create("inherits", "localhost/labelled")
	p.create("typo", appImage, public("idle-timeout=5")...)
	p.create("replica", appImage, public("app=shop")...)
	p.create("hostnet", appImage, append(public(), "--network", "host")...)
	p.app("offline", appImage, append(public(), "--network", "none")...)
	p.app("plain", appImage)
	d.logs(`name=inherits err="its image has the label \"sandmesh.ports\"`)
	d.logs(`name=typo err="\"sandmesh.idle-timeout\": is unknown`)
	d.logs("name=replica err=\"sandmesh.app: a worker may set this only if it joined with `sandmesh invite --roles worker --project default`")
	d.logs(`name=hostnet err="it is on the host's network`)
	d.logs(`name=offline err="this worker reaches it by no veth`)
	p.do("rm", "--force", "--time", "0", "inherits", "typo", "replica", "hostnet", "offline")
	d.hasRows(map[string]string{"happy-turing": client.Running})
	if now := d.row("happy-turing"); now.Version != after.Version {
		t.Errorf("the row was written: %+v", now)
	}

	t.Log("a second adapter is refused")
	_, err := d.worker.Sandmesh(t.Context(), "docker", "--host", "unix://"+podmanSocket)
	check(t, holds(fmt.Sprint(err), "stop it first"))

	t.Log("without the adapter, a URL does not pass to the next container at its address")
	first := p.app("first", appImage, public()...)
	d.serves(first, "first")
	d.adapter.Kill()
	p.do("rm", "--force", "--time", "0", "first")
	second := p.app("second", appImage, append(public(), "--ip", d.row("first").Target)...)
	// If Podman has reused the veth's name too, the bridge drops what the new container sends, and the dial times out.
	stale, err := d.visits.Get(first)
	check(t, err)
	stale.Body.Close()
	if stale.StatusCode != http.StatusBadGateway && stale.StatusCode != http.StatusGatewayTimeout {
		t.Errorf("the URL of a container that is gone answers %s", stale.Status)
	}

	t.Log("a killed adapter catches up")
	d.startAdapter()
	d.hasRows(map[string]string{"happy-turing": client.Running, "second": client.Running})

	t.Log("so does one that lost the engine, and it deletes nothing meanwhile")
	p.service.Kill()
	d.logs("leaving the rows as they are")
	p.do("rename", "happy_turing", "renamed")
	d.serves(second, "second")
	d.hasRows(map[string]string{"happy-turing": client.Running, "second": client.Running})
	p.serve()
	d.hasRows(map[string]string{"renamed": client.Running, "second": client.Running})

	d.governsEgress()
}

// governsEgress runs two neighbours on Podman's bridge, each of which may reach one host outside.
func (d *dockerMesh) governsEgress() {
	t, p := d.t, d.podman
	t.Log("a container reaches only what its label allows")
	d.internet.Name("mine.test", "198.51.100.1")
	d.internet.Name("theirs.test", "198.51.100.2")
	ln, err := d.internet.Listen(t.Context(), "tcp", ":80")
	check(t, err)
	var strays atomic.Int64
	outside := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != "/" {
			strays.Add(1)
		}
		fmt.Fprint(w, "outside")
	})}
	go func() { _ = outside.Serve(ln) }() // ends at Close
	defer outside.Close()

	flags := []string{"--dns", rig.Resolver, "--cap-add", "NET_ADMIN,NET_RAW"}
	p.app("mine", appImage, append(public(`egress={"default": "deny", "allow": ["mine.test"]}`), flags...)...)
	flags = append(flags, "--publish", "18080:8080")
	neighbour := p.app("theirs", appImage, append(public(`egress={"default": "deny", "allow": ["theirs.test", "198.51.100.2"]}`), flags...)...)
	// A container reaches nothing before its row is written, so this waits for what is allowed.
	reaches := func(name, url string) {
		t.Helper()
		eventually(t, func() error {
			out, err := p.try("exec", name, "/busybox", "timeout", "10", "/busybox", "wget", "-qO-", url)
			return errors.Join(err, holds(out, "outside"))
		})
	}
	misses := func(name, url string) {
		t.Helper()
		if out, err := p.try("exec", name, "/busybox", "timeout", "1", "/busybox", "wget", "-qO-", url); err == nil {
			t.Errorf("%s got %q from %s", name, out, url)
		}
	}
	reaches("mine", "http://mine.test/")
	reaches("theirs", "http://198.51.100.2/")
	direct := &http.Client{Transport: &http.Transport{DialContext: d.visitor.DialContext, DisableKeepAlives: true}}
	published := "http://" + d.worker.Addr.String() + ":18080/hostname"
	eventually(t, func() error { return answers(direct, published, http.StatusOK, "theirs") }) // Podman's own port still works
	d.serves(neighbour, "theirs")
	addr := d.row("theirs").Target
	port, mac, _ := strings.Cut(d.row("theirs").Device, "/")
	misses("mine", "http://theirs.test/stray")
	misses("mine", "http://198.51.100.2/stray")
	misses("mine", "http://"+addr+":8080/hostname")
	misses("plain", "http://198.51.100.1/stray")

	t.Log("with its neighbour's addresses it gets neither that one's policy nor its visitors")
	announce := func(addr, first string) {
		t.Helper()
		p.do("exec", "mine", "/busybox", "sh", "-ec", fmt.Sprintf(`%s; ip address flush dev eth0; ip address add %s/16 dev eth0
			ip route add default via 10.88.0.1; arping -U -c 1 -I eth0 %[2]s || true`, first, addr))
	}
	workerKnows := func(want string, command ...string) {
		t.Helper()
		out, err := d.worker.Run(t.Context(), command[0], command[1:]...)
		if err := errors.Join(err, holds(out, want)); err != nil {
			t.Error(err)
		}
	}
	p.do("pause", "theirs") // a sleeping container keeps its place too
	d.hasRows(map[string]string{"renamed": client.Running, "second": client.Running, "mine": client.Running, "theirs": client.Paused})
	announce(addr, "true")
	workerKnows(mac, "ip", "neighbour", "show", addr)
	p.do("unpause", "theirs")
	d.serves(neighbour, "theirs")
	misses("mine", "http://198.51.100.2/stray")

	t.Log("nor can it interrupt them with that one's hardware address")
	announce("10.88.9.9", "ip link set eth0 address "+mac) // no row has that address, so the frame reaches the bridge
	workerKnows("dev "+port+" ", "bridge", "fdb", "get", mac, "br", "podman0")
	check(t, answers(d.visits, neighbour, http.StatusOK, "theirs"))
	announce(addr, "true")
	misses("mine", "http://198.51.100.2/stray")
	reaches("theirs", "http://theirs.test/")
	if n := strays.Load(); n > 0 {
		t.Errorf("%d requests got out", n)
	}
}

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
	p.do("restart", "--time", "0", "happy_turing")
	p.do("stop", "--time", "0", "happy_turing")
	d.hasRows(map[string]string{"happy-turing": client.Paused})
	p.do("start", "happy_turing")
	d.serves(withToken, "happy_turing")
	after := d.row("happy-turing")
	if after.Life != before.Life || after.Target == before.Target || after.Target != p.inspect("happy_turing", ".NetworkSettings.IPAddress") {
		t.Errorf("the row was %+v, and is %+v", before, after)
	}
	link, err := d.worker.Run(t.Context(), "ip", "-o", "link", "show", after.Device)
	check(t, err)
	check(t, holds(link, p.do("exec", "happy_turing", "/busybox", "cat", "/sys/class/net/eth0/iflink")+": "+after.Device+"@"))

	t.Log("an idle container is paused, and a request wakes it")
	sleepy := p.app("sleepy", appImage, public("idle_timeout=2")...)
	for range 2 {
		eventually(t, func() error { return holds(p.inspect("sleepy", ".State.Status"), "paused") })
		d.hasRows(map[string]string{"happy-turing": client.Running, "sleepy": client.Paused})
		check(t, answers(d.visits, sleepy, http.StatusOK, "sleepy"))
	}
	p.do("rm", "--force", "--time", "0", "sleepy")
	d.hasRows(map[string]string{"happy-turing": client.Running})

	t.Log("what is refused is named, and harms no other")
	p.do("import", "--change", "LABEL sandmesh.ports=8080", p.rootfs, "localhost/labelled")
	p.app("inherits", "localhost/labelled")
	p.app("typo", appImage, public("idle-timeout=5")...)
	p.app("replica", appImage, public("app=shop")...)
	p.app("hostnet", appImage, append(public(), "--network", "host")...)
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

	t.Log("a killed adapter catches up")
	p.app("first", appImage, public()...)
	d.adapter.Kill()
	second := p.app("second", appImage, public()...)
	p.do("rm", "--force", "--time", "0", "first")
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
		if out, err := p.try("exec", name, "/busybox", "timeout", "2", "/busybox", "wget", "-qO-", url); err == nil {
			t.Errorf("%s got %q from %s", name, out, url)
		}
	}
	reaches("mine", "http://mine.test/")
	reaches("theirs", "http://198.51.100.2/")
	direct := &http.Client{Transport: &http.Transport{DialContext: d.visitor.DialContext, DisableKeepAlives: true}}
	check(t, answers(direct, "http://"+d.worker.Addr.String()+":18080/hostname", http.StatusOK, "theirs")) // Podman's own port still works
	addr, mac := p.inspect("theirs", ".NetworkSettings.IPAddress"), p.inspect("theirs", ".NetworkSettings.MacAddress")
	misses("mine", "http://theirs.test/stray")
	misses("mine", "http://198.51.100.2/stray")
	misses("mine", "http://"+addr+":8080/hostname")
	misses("plain", "http://198.51.100.1/stray")

	t.Log("with its neighbour's addresses it gets neither that one's policy nor its visitors")
	gateway := p.inspect("mine", ".NetworkSettings.Gateway")
	p.do("exec", "mine", "/busybox", "sh", "-ec", fmt.Sprintf(`ip address flush dev eth0; ip address add %s/16 dev eth0; ip route add default via %s
		arping -U -c 1 -I eth0 %[1]s || true`, addr, gateway))
	misses("mine", "http://198.51.100.2/stray")
	check(t, answers(d.visits, neighbour, http.StatusOK, "theirs"))
	p.do("exec", "mine", "/busybox", "ip", "link", "set", "eth0", "address", mac)
	misses("mine", "http://198.51.100.2/stray")
	p.do("rm", "--force", "--time", "0", "mine")
	reaches("theirs", "http://theirs.test/")
	if n := strays.Load(); n > 0 {
		t.Errorf("%d requests got out", n)
	}
}

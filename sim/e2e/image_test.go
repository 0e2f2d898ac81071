package e2e

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"runtime"
	"strconv"
	"strings"
	"testing"

	"github.com/sandmesh/sandmesh/internal/testenv"
	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

const image = "localhost/sandmesh"

func TestEdgeAndWorkerRunFromTheImage(t *testing.T) {
	m := inNamespaces(t)
	workerHost, err := m.AddHost("worker")
	check(t, err)
	p := m.podmanOn(workerHost)
	build := p.command(checkout+"/deploy/image/build.sh", runtime.GOARCH)
	build.Env = append(build.Env, "ENGINE=podman", "PROGRAMS=sandmesh")
	_, err = workerHost.RunCommand(build)
	check(t, err)
	files, err := workerHost.RunCommand(p.command("sh", "-c", `cd "$(podman image mount "$0")" && find . ! -type d | sort`, image))
	check(t, err)
	if files != "./etc/ssl/certs/ca-certificates.crt\n./usr/bin/sandmesh\n" {
		t.Errorf("the image holds:\n%s", files)
	}

	p.do("run", "--rm", "--network", "none", image, "init", "--name", "first", "--region", "ams", "--advertise", "192.0.2.1", "--domain", rig.Domain)

	t.Log("an edge joins from its environment")
	control := m.add(rig.NodeSpec{Name: "control", Region: "ams", Roles: "control"})
	node := func(name, address string, flags ...string) {
		p.start(name, append(flags, "--cap-add", "NET_ADMIN", "--device", "/dev/net/tun", "--env", "SANDMESH_FORWARDER_KTLS=off",
			"--env", "SANDMESH_NAME="+name, "--env", "SANDMESH_REGION=ams", "--env", address, image)...)
		eventually(t, func() error {
			_, err := p.try("exec", name, "sandmesh", "status", "--wait", "10s")
			return err
		})
	}

	// One Podman serves both hosts: the edge's container is put on the network of a process there.
	edgeHost, err := m.AddHost("edge")
	check(t, err)
	anchor, err := edgeHost.Start("sleep", "infinity")
	check(t, err)
	node("edge", "SANDMESH_ADVERTISE="+edgeHost.Addr.String(), "--network", fmt.Sprintf("ns:/proc/%d/ns/net", anchor.PID), "--volume", testenv.Program(t, "busybox")+":/busybox:ro",
		"--env", "SANDMESH_JOIN_TOKEN="+m.sandmesh(control, "invite", "--roles", "edge"), "--env", "SANDMESH_STOP_DRAIN_TIMEOUT=1h")
	visits := m.client(&member{Node: &rig.Node{Host: edgeHost, Dir: control.Dir, Set: map[string]string{"edge.https": ":443"}}})

	tokenFile := t.TempDir() + "/token"
	check(t, os.WriteFile(tokenFile, []byte(m.sandmesh(control, "invite", "--roles", "worker", "--ephemeral", "1h", "--uses", "0")+"\r\n"), 0o600))
	url := p.app("web", appImage, public()...)
	for i, address := range []string{"SANDMESH_ADVERTISE=" + workerHost.Addr.String(), "SANDMESH_OUTBOUND_ONLY=true"} {
		t.Log("a worker serves from an empty volume, with", address)
		p.do("rm", "--force", "--ignore", "--time", "0", "worker", "adapter")
		shared := []string{"--network", "host", "--volume", fmt.Sprintf("data%d:/var/lib/sandmesh", i)}
		node("worker", address, append(shared, "--volume", tokenFile+":/token:ro", "--env", "SANDMESH_JOIN_TOKEN_FILE=/token")...)
		p.start("adapter", append(shared, "--pid", "host", "--volume", podmanSocket+":/var/run/docker.sock", image, "docker")...)
		eventually(t, func() error { return answers(visits, url, http.StatusOK, "web") })
	}

	t.Log("the first process reaps an orphan")
	orphan := p.do("exec", "edge", "/busybox", "sh", "-c", "/busybox sleep 1 >/dev/null 2>&1 & echo $!")
	procs := "/proc/" + p.inspect("edge", ".State.Pid") + "/root/proc/"
	_, errFirst := os.Stat(procs + "1")
	_, errNumber := strconv.Atoi(orphan)
	check(t, errFirst)
	check(t, errNumber)
	eventually(t, func() error {
		if status, err := os.ReadFile(procs + orphan + "/stat"); err == nil {
			return fmt.Errorf("it is still there: %s", status)
		}
		return nil
	})

	t.Log("a stream outlasts SIGHUP and SIGTERM, and then the container ends well")
	release := make(chan struct{}, 1)
	target, port := m.app(&member{Node: &rig.Node{Host: workerHost}}, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.(http.Flusher).Flush()
		select {
		case <-release:
			fmt.Fprint(w, "the end")
		case <-r.Context().Done():
		}
	}))
	p.do("exec", "worker", "sandmesh", "publish", "stream", "--public", "--wait", "1m", "--target", target, "--port", "80:"+strconv.Itoa(port))
	resp, err := visits.Get(rig.URL("stream", 80))
	check(t, err)
	defer resp.Body.Close()
	p.do("kill", "--signal", "HUP", "edge")
	eventually(t, func() error { return holds(p.logs("edge"), "the reload failed, so this process keeps serving") })
	check(t, answers(visits, url, http.StatusOK, "web"))
	p.do("kill", "--signal", "TERM", "edge")
	eventually(t, func() error { return holds(p.logs("edge"), "msg=draining") })
	release <- struct{}{}
	rest, err := io.ReadAll(resp.Body)
	check(t, err)
	check(t, holds(string(rest), "the end"))
	if status := p.do("wait", "edge"); strings.TrimSpace(status) != "0" {
		t.Errorf("the edge ended with %s", status)
	}

	t.Log("it starts again from what it stored, though its invite is spent")
	p.do("start", "edge")
	eventually(t, func() error { return answers(visits, url, http.StatusOK, "web") })
}

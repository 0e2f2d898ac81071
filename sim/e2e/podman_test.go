package e2e

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/sandmesh/sandmesh/internal/testenv"
	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

const (
	podmanSocket = "/run/podman.sock"
	appImage     = "localhost/busybox"

	// containersConf suits a machine without systemd, which may be a container itself.
	containersConf = `[containers]
default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]
log_driver = "k8s-file"
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
[network]
network_backend = "netavark"
network_config_dir = "/run/containers/networks"
`
	storageConf = `[storage]
driver = "vfs"
graphroot = "/var/lib/containers/storage"
runroot = "/run/containers/storage"
`
)

// A podman is a real one on a host of the rig. Its bridge and its firewall rules
// are in that host's network namespace, and its files in that host's own mounts.
type podman struct {
	m       *mesh
	host    *rig.Host
	env     []string
	rootfs  string // a tar of busybox
	service *rig.Process
}

// podmanOn must come before anything else runs on the host, whose /run it replaces.
func (m *mesh) podmanOn(host *rig.Host) *podman {
	t := m.t
	t.Helper()
	testenv.Program(t, "podman")
	testenv.Program(t, "runc")
	busybox, dir := testenv.Program(t, "busybox"), t.TempDir()
	check(t, os.WriteFile(dir+"/containers.conf", []byte(containersConf), 0o600))
	check(t, os.WriteFile(dir+"/storage.conf", []byte(storageConf), 0o600))
	p := &podman{m: m, host: host, rootfs: dir + "/busybox.tar", env: []string{
		"CONTAINERS_CONF=" + dir + "/containers.conf", "CONTAINERS_STORAGE_CONF=" + dir + "/storage.conf",
	}}
	for _, private := range []string{"/run", "/var/lib/containers", "/dev/shm"} {
		check(t, host.Shell(t.Context(), "mkdir -p %s; mount -t tmpfs tmpfs %[1]s", private))
	}
	t.Cleanup(func() {
		if t.Failed() {
			for name := range strings.FieldsSeq(p.do("ps", "--all", "--format", "{{.Names}}")) {
				t.Logf("%s\n%s", name, p.logs(name))
			}
		}
		p.do("rm", "--all", "--force", "--time", "0")
	})
	run(t, nil, "tar", "--create", "--dereference", "--file", p.rootfs, "--directory", filepath.Dir(busybox), "busybox")
	p.do("import", p.rootfs, appImage)
	p.serve()
	return p
}

// command outlasts the test's context, which has ended when the containers are removed.
func (p *podman) command(program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(context.Background(), program, args...)
	cmd.Env = append(os.Environ(), p.env...)
	return cmd
}

func (p *podman) try(args ...string) (string, error) {
	out, err := p.host.RunCommand(p.command("podman", args...))
	return strings.TrimSpace(out), err
}

func (p *podman) do(args ...string) string {
	p.m.t.Helper()
	out, err := p.try(args...)
	check(p.m.t, err)
	return out
}

func (p *podman) logs(name string) string {
	out, err := p.host.RunCommand(p.command("sh", "-c", `podman logs --tail 60 "$0" 2>&1`, name))
	return fmt.Sprint(out, err)
}

// serve starts Podman's service of Docker's API.
func (p *podman) serve() {
	t := p.m.t
	t.Helper()
	_, err := p.host.Run(t.Context(), "rm", "-f", podmanSocket)
	check(t, err)
	p.service, err = p.host.StartCommand(p.command("podman", "system", "service", "--time", "0", "unix://"+podmanSocket))
	check(t, err)
	eventually(t, func() error {
		_, err := p.host.Run(t.Context(), "test", "-S", podmanSocket)
		return err
	})
}

// start runs a container in the background. It ends by itself if the test is killed.
func (p *podman) start(name string, args ...string) {
	p.m.t.Helper()
	p.do(append([]string{"run", "--detach", "--pull", "never", "--timeout", "1200", "--name", name}, args...)...)
}

// app runs a container whose port 8080 has its name at /hostname.
func (p *podman) app(name, image string, flags ...string) (url string) {
	p.m.t.Helper()
	p.start(name, append(flags, "--hostname", name, image, "/busybox", "httpd", "-f", "-p", "8080", "-h", "/etc")...)
	return rig.URL(strings.ReplaceAll(name, "_", "-"), 8080) + "/hostname"
}

func (p *podman) inspect(name, field string) string {
	p.m.t.Helper()
	return p.do("container", "inspect", "--format", "{{"+field+"}}", name)
}

// create makes a container and does not start it, which costs far less.
func (p *podman) create(name, image string, flags ...string) {
	p.m.t.Helper()
	p.do(append(append([]string{"create", "--pull", "never", "--name", name}, flags...), image, "/busybox")...)
}

// public is the flags of a container that anyone may visit, with more labels as COLUMN=VALUE.
func public(labels ...string) (flags []string) {
	for _, label := range append(labels, "ports=8080", "access=public") {
		flags = append(flags, "--label", "sandmesh."+label)
	}
	return flags
}

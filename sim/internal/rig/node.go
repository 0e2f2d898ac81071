package rig

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"maps"
	"net"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

// A NodeSpec describes a node to set up.
type NodeSpec struct {
	Name, Region string
	Roles        string            // as for --roles; the first node is made a control node too
	Set          map[string]string // config keys, over the rig's defaults
	InviteFlags  []string          // such as --read-only; nil is --writer, and an empty list the default
	Host         *Host             // default: a new one
	Advertise    netip.Addr        // default: the host's IPv4 address
	OutboundOnly bool              // a worker that joins with that flag, and no address
	Binary       string            // default: the rig's
}

// A Node is a data directory on a host.
type Node struct {
	*Host
	Name string
	Dir  string
	Set  map[string]string // the config keys in force, defaults included

	roles  string
	binary string
}

// AddNode sets up a node, without starting it. The first founds the mesh with
// `init`; later ones `join` it, so the first must be running by then.
func (r *Rig) AddNode(ctx context.Context, spec NodeSpec) (n *Node, err error) {
	n = &Node{Host: spec.Host, Name: spec.Name, Dir: filepath.Join(r.Dir, spec.Name), Set: r.defaults(), roles: spec.Roles}
	n.binary = cmp.Or(spec.Binary, r.config.Binary)
	maps.Copy(n.Set, spec.Set)
	if n.Host == nil {
		if n.Host, err = r.AddHost(spec.Name); err != nil {
			return nil, err
		}
	}
	if !spec.Advertise.IsValid() {
		spec.Advertise = n.Addr
	}
	var args []string
	if len(r.nodes) == 0 {
		if !strings.Contains(n.roles, "control") {
			n.roles = "control," + n.roles
		}
		args = []string{"init", "--domain", Domain, "--roles", n.roles}
	} else {
		if spec.InviteFlags == nil && r.nodes[0].binary == r.config.Binary { // the first release has no such flag
			spec.InviteFlags = []string{"--writer"}
		}
		token, err := r.nodes[0].Sandmesh(ctx, append([]string{"invite", "--roles", n.roles}, spec.InviteFlags...)...)
		if err != nil {
			return nil, err
		}
		args = []string{"join", strings.TrimSpace(token)}
	}
	args = append(args, "--name", spec.Name, "--region", spec.Region)
	if spec.OutboundOnly {
		args = append(args, "--outbound-only")
	} else {
		args = append(args, "--advertise", spec.Advertise.String())
	}
	for _, key := range slices.Sorted(maps.Keys(n.Set)) {
		args = append(args, "--set", key+"="+n.Set[key])
	}
	if _, err := n.Sandmesh(ctx, args...); err != nil {
		return nil, err
	}
	r.nodes = append(r.nodes, n)
	return n, nil
}

// defaults departs from the product's only as far as the rig must: not every
// kernel has TLS or WireGuard, and loopback has one of each port.
func (r *Rig) defaults() map[string]string {
	if r.hub != nil {
		return map[string]string{"backhaul.mode": "tun", "forwarder.ktls": "off", "edge.https": ":443", "admin.listen": "127.0.0.1:7900"}
	}
	port := func() string { return strconv.Itoa(r.FreePort()) }
	return map[string]string{
		"bind": "127.0.0.1", "gossip.port": port(), "gossip.peer_port": port(),
		"backhaul.mode": "direct", "backhaul.port": port(),
		"forwarder.port": port(), "forwarder.ktls": "off", "forwarder.networks": "127.0.0.0/8",
		"edge.https": "127.0.0.1:" + port(), "edge.http": "", "admin.listen": "127.0.0.1:" + port(),
	}
}

// Command prepares a sandmesh command for this node.
func (n *Node) Command(ctx context.Context, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, n.binary, args...)
	cmd.Env = append(os.Environ(), "SANDMESH_DIR="+n.Dir)
	return cmd
}

// Sandmesh runs a command on this node, and returns its stdout.
func (n *Node) Sandmesh(ctx context.Context, args ...string) (string, error) {
	return n.RunCommand(n.Command(ctx, args...))
}

// Serve starts `sandmesh run` with the named services, or with all that the roles need.
func (n *Node) Serve(services ...string) (*Process, error) {
	return n.StartCommand(n.Command(context.Background(), append([]string{"run"}, services...)...))
}

// Services lists what the node's roles need, for running each in its own process.
func (n *Node) Services() []string {
	services := []string{"node"}
	edge, worker := strings.Contains(n.roles, "edge"), strings.Contains(n.roles, "worker")
	if (edge || worker) && n.Set["backhaul.mode"] != "direct" {
		services = append(services, "backhaul")
	}
	if edge {
		services = append(services, "edge")
	}
	if worker {
		services = append(services, "forwarder")
	}
	if worker && n.Set["egress.networks"] != "" {
		services = append(services, "egress")
	}
	return services
}

// WaitReady returns once `sandmesh status` is content.
func (n *Node) WaitReady(ctx context.Context) error {
	out, err := n.Sandmesh(ctx, "status", "--wait", "90s")
	if err != nil {
		return fmt.Errorf("%w\n%s", err, out)
	}
	return nil
}

// ListenAddr is where other hosts reach the listener that a config key names, such as "edge.https".
func (n *Node) ListenAddr(key string) string {
	host, port, _ := net.SplitHostPort(n.Set[key]) // a bad value fails at init, and an absent one at the dial
	if host == "" {
		host = n.Addr.String()
	}
	return net.JoinHostPort(host, port)
}

// Roots holds the CA that the mesh's public certificates come from.
func (n *Node) Roots() (*x509.CertPool, error) {
	pem, err := os.ReadFile(filepath.Join(n.Dir, "ca.pem"))
	if err != nil {
		return nil, err
	}
	roots := x509.NewCertPool()
	if !roots.AppendCertsFromPEM(pem) {
		return nil, fmt.Errorf("%s has no certificate in its ca.pem", n.Name)
	}
	return roots, nil
}

// Transport sends every request from a host to this node's edge, whatever the URL names.
// It speaks HTTP/1.1; set ForceAttemptHTTP2 for HTTP/2.
func (n *Node) Transport(from *Host) (*http.Transport, error) {
	roots, err := n.Roots()
	if err != nil {
		return nil, err
	}
	return &http.Transport{
		TLSClientConfig: &tls.Config{RootCAs: roots},
		DialContext: func(ctx context.Context, kind, _ string) (net.Conn, error) {
			return from.DialContext(ctx, kind, n.ListenAddr("edge.https"))
		},
	}, nil
}

// URL is the address of a sandbox's port.
func URL(sandbox string, port int) string {
	return fmt.Sprintf("https://%d-%s.%s", port, sandbox, Domain)
}

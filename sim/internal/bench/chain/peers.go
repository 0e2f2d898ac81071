package chain

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"embed"
	"encoding/pem"
	"errors"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"text/template"
	"time"

	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

//go:embed peers
var configs embed.FS

// A Peer is another proxy, which serves as both hops.
type Peer struct {
	Name    string
	Program string
	args    string   // CONFIG stands for the file
	env     []string // added to this process's
	http2   bool     // between the hops
	bulk    bool     // it has large buffers on loopback too
}

// The peers. Each program has two templates in the folder peers.
// The edge lets more garbage gather between collections than Go would, so Caddy may too.
var (
	Nginx        = Peer{Name: "nginx to nginx", Program: "nginx", args: "-e stderr -c CONFIG"}
	HAProxy      = Peer{Name: "HAProxy to HAProxy", Program: "haproxy", args: "-db -f CONFIG"}
	HAProxyHTTP2 = Peer{Name: "HAProxy, HTTP/2 between", Program: "haproxy", args: HAProxy.args, http2: true}
	HAProxyBulk  = Peer{Name: "HAProxy, large buffers", Program: "haproxy", args: HAProxy.args, bulk: true}
	Caddy        = Peer{Name: "Caddy to Caddy", Program: "caddy", args: "run --adapter caddyfile --config CONFIG", env: []string{"GOGC=400"}}
)

// settings fill in a peer's template.
type settings struct {
	Listen, Next    netip.AddrPort
	Dir, PEM, Token string
	Bulk            bool // large buffers, which speed a download and would slow small requests
	HTTP2           bool
}

// Start runs a peer's program as both hops, on the hosts and the link that the mesh uses.
// Over WireGuard it is set up for bulk, and on loopback for small requests.
// A peer that is running already is not started again.
func (b *Bench) Start(ctx context.Context, peer Peer, program string) (*Chain, error) {
	if c := b.peers[peer.Name]; c != nil {
		return c, nil
	}
	loopback := netip.MustParseAddr("127.0.0.1")
	front := netip.AddrPortFrom(loopback, uint16(b.rig.FreePort()))
	middle := netip.AddrPortFrom(b.between, uint16(b.rig.FreePort()))
	second, err := b.startHop(b.worker.Host, peer, program, "second", settings{Listen: middle, Next: netip.AddrPortFrom(loopback, b.appPort())})
	if err != nil {
		return nil, err
	}
	first, err := b.startHop(b.edge.Host, peer, program, "first", settings{Listen: front, Next: middle})
	if err != nil {
		return nil, err
	}
	c := &Chain{First: first, Second: second, from: b.edge.Host, addr: front.String()}
	b.peers[peer.Name] = c
	return c, c.await(ctx)
}

func (b *Bench) startHop(host *rig.Host, peer Peer, program, hop string, s settings) (*rig.Process, error) {
	name := peer.Program + "-" + hop + ".conf"
	config, err := template.ParseFS(configs, "peers/"+name)
	if err != nil {
		return nil, err
	}
	if s.Dir, err = os.MkdirTemp(b.rig.Dir, peer.Program); err != nil {
		return nil, err
	}
	s.PEM, s.Token, s.Bulk, s.HTTP2 = filepath.Join(s.Dir, "hop.pem"), token, b.edge != b.worker || peer.bulk, peer.http2
	var text strings.Builder
	path := filepath.Join(s.Dir, name)
	if err := errors.Join(config.Execute(&text, s), os.WriteFile(path, []byte(text.String()), 0o600), writeCertificate(s.PEM)); err != nil {
		return nil, err
	}
	args := strings.Fields(peer.args)
	args[slices.Index(args, "CONFIG")] = path
	cmd := exec.Command(program, args...)
	cmd.Env = append(slices.Concat(os.Environ(), peer.env), "XDG_CONFIG_HOME="+s.Dir, "XDG_DATA_HOME="+s.Dir)
	return host.StartCommand(cmd)
}

func writeCertificate(path string) error {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return err
	}
	leaf := &x509.Certificate{DNSNames: []string{"*." + rig.Domain}, NotAfter: time.Now().Add(24 * time.Hour)}
	cert, errCert := x509.CreateCertificate(rand.Reader, leaf, leaf, key.Public(), key)
	der, errKey := x509.MarshalPKCS8PrivateKey(key)
	if err := errors.Join(errCert, errKey); err != nil {
		return err
	}
	text := append(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert}), pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der})...)
	return os.WriteFile(path, text, 0o600)
}

// Package hop sets up the last hops that the benchmarks compare. All stand before
// the same app and take the same TLS client, each as a process of its own.
package hop

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	_ "embed" // for the peer's config
	"encoding/pem"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"time"

	"github.com/sandmesh/sandmesh/internal/record"
	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

const startTimeout = time.Minute

//go:embed haproxy.cfg
var haproxyConfig []byte

// A Bench is the app, and what the hops before it share.
type Bench struct {
	rig     *rig.Rig
	host    *rig.Host
	app     net.Listener
	pem     string    // the file with the peers' certificate and key
	workers []*worker // each has a rig of its own
}

// A Hop is a running proxy.
type Hop struct {
	Process *rig.Process // nil where there is no proxy
	// Dial returns a connection on which the app answers.
	Dial func(context.Context) (net.Conn, error)
}

// New starts the app, in this process.
func New() (_ *Bench, err error) {
	b := new(Bench)
	if b.rig, err = rig.New(rig.Config{}); err != nil {
		return nil, err
	}
	b.pem = filepath.Join(b.rig.Dir, "hop.pem")
	if b.host, err = b.rig.AddHost("hop"); err == nil {
		err = writeCertificate(b.pem)
	}
	if err == nil {
		b.app, err = net.Listen("tcp", "127.0.0.1:0")
	}
	if err != nil {
		return nil, errors.Join(err, b.rig.Close())
	}
	go ServeApp(b.app)
	return b, nil
}

// Close ends the app and every hop.
func (b *Bench) Close() error {
	err := b.app.Close()
	for _, w := range b.workers {
		err = errors.Join(err, w.rig.Close())
	}
	return errors.Join(err, b.rig.Close())
}

// None is the app itself, without TLS: the most that client and app can do.
func (b *Bench) None() *Hop {
	return &Hop{Dial: func(ctx context.Context) (net.Conn, error) {
		return b.host.DialContext(ctx, "tcp", b.app.Addr().String())
	}}
}

// HAProxy starts the given program in TCP mode, with room for so many connections.
func (b *Bench) HAProxy(ctx context.Context, program string, connections int) (*Hop, error) {
	config := filepath.Join(b.rig.Dir, "haproxy.cfg")
	if err := os.WriteFile(config, haproxyConfig, 0o600); err != nil {
		return nil, err
	}
	listen := b.freeAddr()
	cmd := exec.Command(program, "-db", "-f", config)
	cmd.Env = append(os.Environ(), "BENCH_LISTEN="+listen, "BENCH_APP="+b.app.Addr().String(), "BENCH_PEM="+b.pem, "BENCH_MAXCONN="+strconv.Itoa(connections))
	return b.startPeer(ctx, cmd, listen)
}

// L7 starts this program again with the given arguments, which must lead to [ServeL7] with those that are added.
func (b *Bench) L7(ctx context.Context, args ...string) (*Hop, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	listen := b.freeAddr()
	return b.startPeer(ctx, exec.Command(self, append(args, listen, b.app.Addr().String(), b.pem)...), listen)
}

func (b *Bench) freeAddr() string { return "127.0.0.1:" + strconv.Itoa(b.rig.FreePort()) }

func (b *Bench) startPeer(ctx context.Context, cmd *exec.Cmd, listen string) (*Hop, error) {
	process, err := b.host.StartCommand(cmd)
	if err != nil {
		return nil, err
	}
	// The peer was started here, and the handshake is not what is measured.
	config := &tls.Config{InsecureSkipVerify: true, CurvePreferences: []tls.CurveID{tls.X25519}}
	hop := &Hop{Process: process, Dial: func(ctx context.Context) (net.Conn, error) {
		conn, _, err := dialTLS(ctx, listen, config)
		if err != nil {
			return nil, err
		}
		return conn, nil
	}}
	return hop, hop.await(ctx)
}

func dialTLS(ctx context.Context, addr string, config *tls.Config) (*record.Conn, tls.ConnectionState, error) {
	raw, err := new(net.Dialer).DialContext(ctx, "tcp", addr)
	if err != nil {
		return nil, tls.ConnectionState{}, err
	}
	conn, state, err := record.Client(ctx, raw, config)
	if err == nil && state.CipherSuite != tls.TLS_AES_128_GCM_SHA256 {
		err = fmt.Errorf("it chose %s, and the hops are compared on AES-128-GCM", tls.CipherSuiteName(state.CipherSuite))
	}
	if err != nil {
		raw.Close()
	}
	return conn, state, err
}

// await returns once a request gets through.
func (h *Hop) await(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	for {
		conn, err := h.Dial(ctx)
		if err == nil {
			defer conn.Close()
			return Exchange(conn, 1, 1)
		}
		pause, stop := context.WithTimeout(ctx, 20*time.Millisecond)
		errExit := h.Process.Wait(pause)
		stop()
		if !errors.Is(errExit, context.DeadlineExceeded) || ctx.Err() != nil {
			return fmt.Errorf("%s does not serve: %w\n%s", h.Process.Name, err, h.Process.Log())
		}
	}
}

func writeCertificate(path string) error {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return err
	}
	template := &x509.Certificate{DNSNames: []string{"bench"}, NotAfter: time.Now().Add(24 * time.Hour)}
	cert, errCert := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	der, errKey := x509.MarshalPKCS8PrivateKey(key)
	if err := errors.Join(errCert, errKey); err != nil {
		return err
	}
	text := append(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert}), pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der})...)
	return os.WriteFile(path, text, 0o600)
}

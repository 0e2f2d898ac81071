package forwarder

import (
	"bytes"
	"context"
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/sha256"
	"crypto/tls"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"regexp"
	"syscall"
	"testing"
	"time"

	"golang.org/x/crypto/chacha20poly1305"

	"github.com/sandmesh/sandmesh/forwarder/preamble"
)

// onLoopback is a world of real sockets, in which the test accepts the app's connections itself.
type onLoopback struct {
	*world
	apps  net.Listener
	route preamble.Route
}

func (w *world) serveLoopback() *onLoopback {
	if w.config.Listener == nil {
		w.config.Listener = listenTCP()
		w.connect = func() net.Conn { return must(net.Dial("tcp", w.config.Listener.Addr().String())) }
	}
	w.config.Networks = []netip.Prefix{netip.MustParsePrefix("127.0.0.1/32")}
	w.start()
	l := &onLoopback{world: w, apps: listenTCP()}
	w.t.Cleanup(func() { l.apps.Close() })
	w.change(insert, "web", "127.0.0.1", fmt.Sprintf(`[{"port": 80, "target_port": %d}]`, l.apps.Addr().(*net.TCPAddr).Port))
	l.route = w.route("web", 80)
	return l
}

func listenTCP() net.Listener {
	var config net.ListenConfig
	config.SetMultipathTCP(false)
	return must(config.Listen(context.Background(), "tcp", "127.0.0.1:0"))
}

// A pipe is an open tunnel with both its ends. The edge's is crypto/tls, the judge of what is valid TLS.
type pipe struct {
	edge   *tls.Conn
	raw    *net.TCPConn // under edge
	app    *net.TCPConn
	keyLog bytes.Buffer
}

// openPipe sends early in the preamble's own record, and that in the same segment as the end of the handshake.
func (l *onLoopback) openPipe(t *testing.T, early string) *pipe {
	p := &pipe{raw: l.connect().(*net.TCPConn)}
	config := l.clientTLS(l.edge)
	config.KeyLogWriter = &p.keyLog
	corked := &corkedConn{Conn: p.raw}
	p.edge = tls.Client(corked, config)
	check(p.raw.SetDeadline(time.Now().Add(patience)))
	check(p.edge.Handshake())
	frame := must(preamble.Append(nil, l.route, l.edge.PrivateKey, must(preamble.Bind(p.edge.ConnectionState()))))
	must(p.edge.Write(append(frame, early...)))
	if status := must(preamble.ReadStatus(p.edge)); status != preamble.OK {
		t.Fatalf("the status is %s", status)
	}
	corked.open = true
	p.app = must(l.apps.Accept()).(*net.TCPConn)
	check(p.app.SetDeadline(time.Now().Add(patience)))
	t.Cleanup(func() { _, _ = p.raw.Close(), p.app.Close() })
	return p
}

// A corkedConn holds back what is written until the next read.
type corkedConn struct {
	net.Conn
	held []byte
	open bool
}

func (c *corkedConn) Write(p []byte) (int, error) {
	if c.open {
		return c.Conn.Write(p)
	}
	c.held = append(c.held, p...)
	return len(p), nil
}

func (c *corkedConn) Read(p []byte) (int, error) {
	if len(c.held) > 0 {
		must(c.Conn.Write(c.held))
		c.held = nil
	}
	return c.Conn.Read(p)
}

// seal makes a record by hand; the preamble's was number 0. The last byte of inner is its type.
func (p *pipe) seal(number byte, inner string) []byte {
	secret := must(hex.DecodeString(regexp.MustCompile(`CLIENT_TRAFFIC_SECRET_0 \w+ (\w+)`).FindStringSubmatch(p.keyLog.String())[1]))
	expand := func(label string, n int) []byte {
		return must(hkdf.Expand(sha256.New, secret, string([]byte{0, byte(n), byte(len(label))})+label+"\x00", n))
	}
	aead := must(chacha20poly1305.New(expand("tls13 key", 32)))
	if p.edge.ConnectionState().CipherSuite == tls.TLS_AES_128_GCM_SHA256 {
		aead = must(cipher.NewGCM(must(aes.NewCipher(expand("tls13 key", 16)))))
	}
	nonce := expand("tls13 iv", 12)
	nonce[11] ^= number
	header := []byte{23, 3, 3, 0, byte(len(inner) + aead.Overhead())}
	return aead.Seal(bytes.Clone(header), nonce, []byte(inner), header)
}

func wantRead(t *testing.T, from io.Reader, want string) {
	t.Helper()
	got := make([]byte, len(want))
	if _, err := io.ReadFull(from, got); err != nil || string(got) != want {
		t.Fatalf("read %q, %v; want %q", got, err, want)
	}
}

func wantCleanEnd(t *testing.T, from io.Reader, want string) {
	t.Helper()
	if got, err := io.ReadAll(from); err != nil || string(got) != want {
		t.Fatalf("read %q, %v; want %q and a clean end", got, err, want)
	}
}

func wantReset(t *testing.T, app io.Reader) {
	t.Helper()
	if got, err := io.ReadAll(app); len(got) > 0 || !errors.Is(err, syscall.ECONNRESET) {
		t.Fatalf("the app read %q, %v; want a reset", got, err)
	}
}

func reset(conn *net.TCPConn) {
	check(conn.SetLinger(0))
	conn.Close()
}

func noise(seed byte, size int64) io.Reader {
	return io.LimitReader(rand.NewChaCha8([32]byte{seed}), size)
}

func checksum(r io.Reader) string {
	hash := sha256.New()
	n, err := io.Copy(hash, r)
	return fmt.Sprintf("%d bytes, %x, %v", n, hash.Sum(nil), err)
}

func TestUserspaceRelay(t *testing.T) { testRelay(t, newWorld(t).serveLoopback(), 4<<20) }

// testRelay is what either relay must do. Each case names the end that its tunnel is counted under.
func testRelay(t *testing.T, l *onLoopback, size int64) {
	run := func(name, end string, test func(*testing.T, *pipe)) {
		t.Run(name, func(t *testing.T) {
			before := l.counted("closed_total", end)
			p := l.openPipe(t, "early")
			wantRead(t, p.app, "early")
			test(t, p)
			l.wantCounted("closed_total", end, before+1)
		})
	}
	run("both directions at once", "clean", func(t *testing.T, p *pipe) {
		send := func(to interface {
			io.Writer
			CloseWrite() error
		}, seed byte) {
			_, _ = io.CopyBuffer(struct{ io.Writer }{to}, noise(seed, size), make([]byte, 100_000)) // the checksums tell
			_ = to.CloseWrite()
		}
		go send(p.edge, 1)
		go send(p.app, 2)
		uploaded := make(chan string)
		go func() { uploaded <- checksum(p.app) }()
		if down, up := checksum(p.edge), <-uploaded; down != checksum(noise(2, size)) || up != checksum(noise(1, size)) {
			t.Errorf("the edge got %s, and the app %s", down, up)
		}
		l.eventually("exact totals", func() bool {
			usage := l.usage("web")
			return usage.BytesIn == uint64(size)+5 && usage.BytesOut == uint64(size)
		})
	})
	run("the edge half-closes", "clean", func(t *testing.T, p *pipe) {
		check(p.edge.CloseWrite())
		check(p.raw.CloseWrite())
		wantCleanEnd(t, p.app, "")
		must(p.app.Write([]byte("answer")))
		p.app.Close()
		wantCleanEnd(t, p.edge, "answer")
	})
	run("the app half-closes", "clean", func(t *testing.T, p *pipe) {
		check(p.app.CloseWrite())
		wantCleanEnd(t, p.edge, "") // the socket is still open, so this was close_notify
		must(p.edge.Write([]byte("more")))
		p.edge.Close()
		wantCleanEnd(t, p.app, "more")
	})
	run("a slow edge gets the end of a closed tunnel", "clean", func(t *testing.T, p *pipe) {
		check(p.edge.CloseWrite())
		sent := fill(p.app)
		p.app.Close()
		if got, err := io.Copy(io.Discard, p.edge); got != sent || err != nil {
			t.Errorf("got %d of %d bytes: %v", got, sent, err)
		}
	})
	run("a padded record", "clean", func(t *testing.T, p *pipe) {
		must(p.raw.Write(p.seal(1, "padded\x17\x00\x00\x00")))
		wantRead(t, p.app, "padded")
		_ = p.app.CloseWrite()
		must(p.raw.Write(p.seal(2, "\x01\x00\x15")))
	})
	run("the edge resets", "edge_cut", func(t *testing.T, p *pipe) {
		reset(p.raw)
		wantReset(t, p.app)
	})
	run("a FIN without close_notify", "edge_cut", func(t *testing.T, p *pipe) {
		check(p.raw.CloseWrite())
		wantReset(t, p.app)
	})
	run("a FIN inside a record", "edge_cut", func(t *testing.T, p *pipe) {
		must(p.raw.Write(p.seal(1, "half\x17")[:10]))
		check(p.raw.CloseWrite())
		wantReset(t, p.app)
	})
	run("the edge leaves after its half-close", "edge_cut", func(t *testing.T, p *pipe) {
		check(p.edge.CloseWrite())
		wantCleanEnd(t, p.app, "")
		reset(p.raw)
	})
	run("the edge leaves an app that never reads", "edge_cut", func(t *testing.T, p *pipe) {
		fill(p.edge)
		reset(p.raw)
	})
	run("the app answers and resets", "app_cut", func(t *testing.T, p *pipe) {
		must(p.app.Write([]byte("413")))
		reset(p.app)
		if got, err := io.ReadAll(p.edge); string(got) != "413" || err == nil {
			t.Errorf("the edge read %q, %v", got, err)
		}
		p.raw.Close()
	})
	run("the app resets under an upload", "app_cut", func(t *testing.T, p *pipe) {
		fill(p.edge)
		must(p.app.Write([]byte("413")))
		reset(p.app)
		if got, err := io.ReadAll(p.edge); string(got) != "413" || err == nil {
			t.Errorf("the edge read %q, %v", got, err)
		}
		reset(p.raw)
	})
	run("a corrupt record", "corrupt_record", func(t *testing.T, p *pipe) {
		record := p.seal(1, "forged\x17")
		record[7] ^= 1
		must(p.raw.Write(record))
		wantReset(t, p.app)
	})
	run("a KeyUpdate", "key_update", func(t *testing.T, p *pipe) {
		must(p.raw.Write(p.seal(1, "\x18\x00\x00\x01\x00\x16")))
		wantReset(t, p.app)
	})
	l.eventually("an empty table", func() bool { return l.forwarder.Status().Tunnels == 0 })
}

// fill writes until the path takes no more, and returns how much it took.
func fill(conn net.Conn) (total int64) {
	for chunk := make([]byte, 64<<10); ; {
		check(conn.SetWriteDeadline(time.Now().Add(300 * time.Millisecond)))
		n, err := conn.Write(chunk)
		total += int64(n)
		if err != nil {
			return total
		}
	}
}

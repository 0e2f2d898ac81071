package forwarder

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"

	"github.com/sandmesh/sandmesh/backhaul"
	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/forwarder/internal/ktls"
	"github.com/sandmesh/sandmesh/forwarder/internal/relay"
	"github.com/sandmesh/sandmesh/internal/guest"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/record"
	"github.com/sandmesh/sandmesh/internal/socket"
)

// TestProductionPath proves kernel WireGuard and kernel TLS on a Debian kernel. It boots a guest, and runs again in there.
func TestProductionPath(t *testing.T) {
	if !guest.Inside() {
		guest.Run(t, "^(TestProductionPath|TestKernelTLSIsRequiredUnlessTurnedOff)$")
		return
	}
	t.Run("no copies", testSystemCalls)
	t.Run("small pipes", testSmallPipes)
	t.Run("reuse", func(t *testing.T) {
		w := newWorld(t)
		w.config.KTLS = true
		testReuse(t, w.serveLoopback())
	})
	t.Run("the limit of a key", testKeyLimit)
	t.Run("every cipher suite", testEverySuite)
	t.Run("over kernel WireGuard", testOverKernelWireGuard) // last, because it shrinks the socket buffers
}

func testOverKernelWireGuard(t *testing.T) {
	home, away := linkedNamespaces()
	w := newWorld(t)
	announce(w.seen, w.worker, "198.18.0.1", 51820)
	announce(w.written, w.edge, "198.18.0.2", 51820)
	w.deliver()
	for _, write := range w.seen.Replica().Take() {
		must(w.written.Replica().Apply(t.Context(), w.worker.Member, [][]byte{write.Data}))
	}
	newBackhaul := func(self *identity.Self, store *catalog.Store) *backhaul.Backhaul {
		return must(backhaul.New(backhaul.Config{Self: self, Port: 51820, Reader: store.Reader(), Signal: store.Wait}))
	}
	near, far := newBackhaul(w.worker, w.seen), newBackhaul(w.edge, w.written)
	w.config.Listener, w.config.KTLS = must(near.Listen(t.Context(), 7443)), true // before there is a device
	stopNear := w.runBackhaul(near, home)
	w.runBackhaul(far, away)
	worker := must(w.written.Reader().Node("worker"))
	w.connect = func() (conn net.Conn) {
		within(away, func() { conn = must(far.Dial(t.Context(), worker)) })
		return conn
	}
	l := w.serveLoopback()

	sent, received := tlsStat("TlsTxSw"), tlsStat("TlsRxSw")
	testRelay(t, l, 2<<20)
	tunnels := int(l.counted("closed_total", "clean"))
	if tlsStat("TlsTxSw") < sent+tunnels || tlsStat("TlsRxSw") < received+tunnels || tlsStat("TlsDecryptError") != 1 {
		t.Errorf("the kernel did not do the TLS:\n%s", must(os.ReadFile("/proc/net/tls_stat")))
	}
	if s := near.Status(); s.Mode != backhaul.Kernel || len(s.Peers) != 1 || !s.Peers[0].Connected(time.Now()) || s.Peers[0].Received < 2<<20 {
		t.Errorf("the kernel did not do the WireGuard: %+v", s)
	}

	t.Run("a stream outlives the backhaul service", func(t *testing.T) {
		p := l.openPipe(t, "")
		stopNear()
		must(p.edge.Write([]byte("while it is down")))
		wantRead(t, p.app, "while it is down")
		stopNear = w.runBackhaul(newBackhaul(w.worker, w.seen), home)
		must(p.app.Write([]byte("and after")))
		wantRead(t, p.edge, "and after")
	})
	t.Run("a stream outlives a lack of descriptors", func(t *testing.T) {
		p := l.openPipe(t, "")
		var limit syscall.Rlimit
		check(syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit))
		check(syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 3, Max: limit.Max}))
		defer func() { check(syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit)) }()
		l.eventually("both directions to copy", func() bool {
			dropPooledPipes()
			before := l.counted("ktls_copied_bytes_total", "")
			must(p.edge.Write([]byte("ping")))
			wantRead(t, p.app, "ping")
			must(p.app.Write([]byte("pong")))
			wantRead(t, p.edge, "pong")
			return l.counted("ktls_copied_bytes_total", "") == before+8
		})
	})
	// This is the last to use the cable, which it leaves narrow.
	t.Run("only the worker knows that its link is narrow", func(t *testing.T) {
		stopNear()
		check(netlink.LinkSetMTU(must(netlink.LinkByName("cable")), 1280)) // larger packets from the edge vanish
		w.runBackhaul(newBackhaul(w.worker, w.seen), home)
		p := l.openPipe(t, "")
		transfer(p.edge, p.app, 256<<10)
		transfer(p.app, p.edge, 256<<10)
	})
	t.Run("userspace WireGuard is understood", func(t *testing.T) {
		self := w.enrol("laptop", identity.Edge)
		store := w.openStore(self, true)
		announce(store, self, "127.0.0.1", 51821)
		must(w.seen.Replica().Apply(t.Context(), self.Member, [][]byte{store.Replica().Take()[0].Data}))
		laptop := must(backhaul.New(backhaul.Config{Self: self, Mode: backhaul.Netstack, Port: 51821, Reader: w.seen.Reader(), Signal: w.seen.Wait}))
		t.Cleanup(func() { laptop.Close() })
		defer w.runBackhaul(laptop, home)()
		w.edge, w.connect = self, func() net.Conn { return must(laptop.Dial(t.Context(), worker)) }
		defer w.open(l.route).Close()
	})
}

func announce(store *catalog.Store, self *identity.Self, addr string, port uint16) {
	_, key := self.WireGuard()
	check(store.SetNodeInfo(context.Background(), catalog.NodeInfo{
		Advertise: netip.MustParseAddr(addr), BackhaulMode: "auto", BackhaulPort: port, WireGuardKey: key, ForwarderPort: 7443,
	}))
}

// runBackhaul relies on Run to open its device on the calling thread.
func (w *world) runBackhaul(b *backhaul.Backhaul, ns netns.NsHandle) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { within(ns, func() { check(b.Run(ctx)) }) })
	stop = func() { cancel(); running.Wait() }
	w.t.Cleanup(stop)
	w.eventually("the backhaul", func() bool { return b.Status().Ready })
	return stop
}

// linkedNamespaces returns the guest's own namespace, at 198.18.0.1, and a new one at 198.18.0.2.
func linkedNamespaces() (home, away netns.NsHandle) {
	home = must(netns.Get())
	within(home, func() { away = must(netns.New()) })
	attrs := netlink.NewLinkAttrs()
	attrs.Name = "cable"
	cable := netlink.NewVeth(attrs)
	cable.PeerName, cable.PeerNamespace = "eth0", netlink.NsFd(away)
	check(netlink.LinkAdd(cable))
	plug := func(name, addr string) {
		link := must(netlink.LinkByName(name))
		check(netlink.AddrAdd(link, must(netlink.ParseAddr(addr))))
		check(netlink.LinkSetUp(link))
		for _, limit := range []string{"tcp_rmem", "tcp_wmem"} { // some tests fill the path, which is slow here
			check(os.WriteFile("/proc/sys/net/ipv4/"+limit, []byte("4096 65536 131072"), 0))
		}
	}
	plug("cable", "198.18.0.1/24")
	within(away, func() { plug("eth0", "198.18.0.2/24") })
	return home, away
}

func within(ns netns.NsHandle, f func()) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home := must(netns.Get())
	defer home.Close()
	check(netns.Set(ns))
	f()
	check(netns.Set(home))
}

func tlsStat(name string) (n int) {
	_, rest, _ := strings.Cut(string(must(os.ReadFile("/proc/thread-self/net/tls_stat"))), name)
	must(fmt.Sscan(rest, &n))
	return n
}

// testEverySuite sets keys directly, because crypto/tls cannot be told which TLS 1.3 suite to pick.
func testEverySuite(t *testing.T) {
	listener := listenTCP()
	defer listener.Close()
	for suite, size := range map[uint16]int{tls.TLS_AES_128_GCM_SHA256: 16, tls.TLS_AES_256_GCM_SHA384: 32, tls.TLS_CHACHA20_POLY1305_SHA256: 32} {
		key := func(seed byte) record.Key {
			secret := must(io.ReadAll(noise(seed, 44)))
			return record.Key{Suite: suite, Key: secret[:size], IV: [12]byte(secret[32:])}
		}
		user := must(record.New(must(net.Dial("tcp", listener.Addr().String())), record.Keys{Read: key(1), Write: key(2)}))
		accepted := must(listener.Accept())
		check(ktls.Attach(accepted))
		kernel := must(ktls.New(accepted, record.Keys{Read: key(2), Write: key(1)}, nil))
		for _, text := range []string{"first", "second"} {
			must(user.Write([]byte(text)))
			wantRead(t, kernel, text)
			must(kernel.Write([]byte(text)))
			wantRead(t, user, text)
		}
		_, _ = user.Close(), accepted.Close()
	}
}

// testKeyLimit gives the limit to the kernel's side alone, as when the edge knows of none.
func testKeyLimit(t *testing.T) {
	const limit = 100_000
	listener := listenTCP()
	defer listener.Close()
	connect := func() (near, far net.Conn) {
		return must(net.Dial("tcp", listener.Addr().String())), must(listener.Accept())
	}
	for _, direction := range []string{"upload", "download"} {
		key := record.Key{Suite: tls.TLS_AES_128_GCM_SHA256, Key: make([]byte, 16)}
		raw, accepted := connect()
		edge := must(record.New(raw, record.Keys{Read: key, Write: key}))
		key.Limit = limit
		check(ktls.Attach(accepted))
		dialled, app := connect()
		ended := make(endOfRelay, 1)
		relay.New(must(ktls.New(accepted, record.Keys{Read: key, Write: key}, func(int) {})), socket.New(dialled), true, ended).Start()
		from, to := net.Conn(edge), app
		if direction == "download" {
			from, to = to, from
		}
		go io.Copy(from, noise(1, 10*limit)) //nolint:errcheck // it ends with the cut
		if n, err := io.Copy(io.Discard, to); n > limit || err == nil || <-ended != relay.KeyLimit {
			t.Errorf("%d bytes of the %s arrived, and then %v", n, direction, err)
		}
		_, _ = edge.Close(), app.Close()
	}
}

type endOfRelay chan relay.Reason

func (endOfRelay) MovedIn(int)                         {}
func (endOfRelay) MovedOut(int)                        {}
func (e endOfRelay) Ended(reason relay.Reason, _ bool) { e <- reason }

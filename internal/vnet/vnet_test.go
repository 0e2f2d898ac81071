package vnet_test

import (
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandmesh/sandmesh/internal/network"
	"github.com/sandmesh/sandmesh/internal/vnet"
)

var (
	_ network.Network = (*vnet.Host)(nil)

	ams = netip.MustParseAddr("192.0.2.1")
	sjc = netip.MustParseAddr("192.0.2.2")
)

const delay = 40 * time.Millisecond

// story runs a test on virtual time, with a stream from ams to sjc.
func story(t *testing.T, tell func(t *testing.T, n *vnet.Net, client, server net.Conn)) {
	synctest.Test(t, func(t *testing.T) {
		n := vnet.New(1)
		n.SetLink(vnet.Link{Delay: delay})
		l := must(n.Host(sjc).Listen(t.Context(), "tcp", ":80"))
		client := must(n.Host(ams).DialContext(t.Context(), "tcp", "192.0.2.2:80"))
		tell(t, n, client, must(l.Accept()))
	})
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// wantRead reads c to its end, and checks what came, how it ended and how long it took.
func wantRead(t *testing.T, c net.Conn, want string, wantErr error, wantTime time.Duration) {
	t.Helper()
	start := time.Now()
	got, err := io.ReadAll(c)
	if took := time.Since(start); string(got) != want || !errors.Is(err, wantErr) || took != wantTime {
		t.Fatalf("read %q, %v after %v; want %q, %v after %v", got, err, took, want, wantErr, wantTime)
	}
}

func TestHalfCloseLeavesTheOtherWayOpen(t *testing.T) {
	story(t, func(t *testing.T, _ *vnet.Net, client, server net.Conn) {
		must(io.WriteString(client, "ping"))
		if err := client.(interface{ CloseWrite() error }).CloseWrite(); err != nil {
			t.Fatal(err)
		}
		wantRead(t, server, "ping", nil, delay)
		must(io.WriteString(server, "pong"))
		server.Close()
		wantRead(t, client, "pong", nil, delay)
	})
}

func TestAStreamIsCountedUnderItsListenersPort(t *testing.T) {
	story(t, func(t *testing.T, n *vnet.Net, client, server net.Conn) {
		must(io.WriteString(client, "ping"))
		must(io.WriteString(server, "pong"))
		if got := []int64{n.PortTraffic(ams, 80), n.PortTraffic(sjc, 80), n.PortTraffic(sjc, 81)}; !slices.Equal(got, []int64{112, 112, 0}) {
			t.Errorf("counted %v", got)
		}
	})
}

func TestCloseWithUnreadBytesResets(t *testing.T) {
	story(t, func(t *testing.T, _ *vnet.Net, client, server net.Conn) {
		must(io.WriteString(client, "ping"))
		time.Sleep(delay)
		server.Close()
		wantRead(t, client, "", syscall.ECONNRESET, delay)
	})
}

func TestPartitionStallsAStreamUntilARetransmission(t *testing.T) {
	story(t, func(t *testing.T, n *vnet.Net, client, server net.Conn) {
		n.Partition([]netip.Addr{ams}, []netip.Addr{sjc})
		must(io.WriteString(client, "ping"))
		client.Close()
		time.AfterFunc(time.Second, n.Heal)
		wantRead(t, server, "ping", nil, (200+400+800)*time.Millisecond+delay)
	})
}

func TestOneWayCutEndsInAKeepaliveTimeout(t *testing.T) {
	story(t, func(t *testing.T, n *vnet.Net, client, server net.Conn) {
		n.Cut([]netip.Addr{sjc}, []netip.Addr{ams})
		must(io.WriteString(client, "ping"))
		wantRead(t, server, "ping", syscall.ETIMEDOUT, 150*time.Second)
	})
}

func TestKilledHostIsSilentAndItsNextBootResets(t *testing.T) {
	story(t, func(t *testing.T, n *vnet.Net, client, server net.Conn) {
		old := n.Host(sjc)
		old.Kill()
		server.Close()
		if _, err := old.Listen(t.Context(), "tcp", ":81"); !errors.Is(err, syscall.ENETDOWN) {
			t.Fatalf("a dead host's Listen: %v", err)
		}
		must(0, client.SetReadDeadline(time.Now().Add(time.Minute)))
		wantRead(t, client, "", os.ErrDeadlineExceeded, time.Minute)

		n.Host(sjc)
		must(0, client.SetReadDeadline(time.Time{}))
		must(io.WriteString(client, "ping"))
		wantRead(t, client, "", syscall.ECONNRESET, 2*delay)
	})
}

func TestDialErrors(t *testing.T) {
	story(t, func(t *testing.T, n *vnet.Net, _, _ net.Conn) {
		must(n.Host(sjc).Listen(t.Context(), "unix", "/api.sock"))
		for _, tt := range []struct {
			kind, addr string
			want       error
			after      time.Duration
		}{
			{"tcp", "192.0.2.2:81", syscall.ECONNREFUSED, 2 * delay},
			{"tcp", "192.0.2.3:80", syscall.ETIMEDOUT, 127 * time.Second},
			{"tcp", "127.0.0.1:80", syscall.ECONNREFUSED, 0},
			{"unix", "/api.sock", syscall.ENOENT, 0},
		} {
			start := time.Now()
			_, err := n.Host(ams).DialContext(t.Context(), tt.kind, tt.addr)
			if took := time.Since(start); !errors.Is(err, tt.want) || took != tt.after {
				t.Errorf("dial %s: %v after %v; want %v after %v", tt.addr, err, took, tt.want, tt.after)
			}
		}
	})
}

func TestPacketsAreLostRepeatedReorderedAndCounted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := vnet.New(1)
		n.SetLink(vnet.Link{Delay: delay, Loss: 0.2, Repeat: 0.2, Reorder: 0.2})
		from := must(n.Host(ams).ListenPacket(t.Context(), "udp", ":0"))
		to := must(n.Host(sjc).ListenPacket(t.Context(), "udp", ":53"))
		for i := range 200 {
			must(from.WriteTo([]byte{byte(i)}, net.UDPAddrFromAddrPort(netip.AddrPortFrom(sjc, 53))))
		}
		must(0, to.SetDeadline(time.Now().Add(time.Second)))
		var got []byte
		for p := make([]byte, 1); ; got = append(got, p[0]) {
			if _, _, err := to.ReadFrom(p); err != nil {
				break
			}
		}
		distinct := len(slices.Compact(slices.Sorted(slices.Values(got))))
		if distinct < 140 || distinct > 180 || len(got) < distinct+15 || slices.IsSorted(got) {
			t.Errorf("of 200 packets, %d arrived, %d distinct, in the order %v", len(got), distinct, got)
		}
		if sent, received := n.Traffic(ams).Sent, n.Traffic(sjc).Received; sent != 200*29 || received != int64(len(got))*29 {
			t.Errorf("counted %d bytes sent and %d received", sent, received)
		}
	})
}

func TestAWriterWaitsForItsReaderOnceTheWindowIsFull(t *testing.T) {
	story(t, func(t *testing.T, n *vnet.Net, client, server net.Conn) {
		n.SetWindow(4)
		_ = client.SetWriteDeadline(time.Now().Add(time.Second))
		if sent, err := io.WriteString(client, "unread"); sent != 4 || !errors.Is(err, os.ErrDeadlineExceeded) {
			t.Fatalf("wrote %d, %v", sent, err)
		}
		_ = client.SetWriteDeadline(time.Time{})
		go func() {
			must(io.WriteString(client, "ad no more"))
			client.Close()
		}()
		wantRead(t, server, "unread no more", nil, 3*delay)
	})
}

func TestAWaitingWriterLearnsThatItsReaderHasGone(t *testing.T) {
	story(t, func(t *testing.T, n *vnet.Net, client, server net.Conn) {
		n.SetWindow(4)
		time.AfterFunc(time.Second, func() { server.Close() })
		for {
			if _, err := io.WriteString(client, "more than fits"); err != nil {
				if !errors.Is(err, syscall.EPIPE) {
					t.Fatal(err)
				}
				return
			}
			time.Sleep(delay)
		}
	})
}

func TestAFrozenProcessAcceptsButAnswersOnlyAfterItsThaw(t *testing.T) {
	story(t, func(t *testing.T, n *vnet.Net, _, _ net.Conn) {
		process := n.Host(sjc).Process()
		l := must(process.Listen(t.Context(), "tcp", ":81"))
		go func() {
			server := must(l.Accept())
			must(io.WriteString(server, "at last"))
			server.Close()
		}()
		process.Freeze()
		client := must(n.Host(ams).DialContext(t.Context(), "tcp", "192.0.2.2:81"))
		time.AfterFunc(time.Minute, process.Thaw)
		wantRead(t, client, "at last", nil, time.Minute+delay)
	})
}

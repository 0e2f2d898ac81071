package record

import (
	"bytes"
	"crypto/tls"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/socket"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func tcpPair(tb testing.TB) (a, b net.Conn) {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	defer listener.Close()
	a = must(net.Dial("tcp", listener.Addr().String()))
	b = must(listener.Accept())
	tb.Cleanup(func() { _, _ = a.Close(), b.Close() })
	return a, b
}

// portable hides a connection's descriptor, as a virtual network does.
type portable struct{ net.Conn }

// pair connects this package to crypto/tls, which is the judge of what is valid TLS.
func pair(tb testing.TB, native bool) (ours *Conn, theirs *tls.Conn) {
	self := must(must(identity.NewAuthority()).Enrol(identity.Grant{Name: "n", Roles: identity.Edge}))
	a, b := tcpPair(tb)
	if !native {
		a = portable{a}
	}
	theirs = tls.Server(b, self.ServerTLS(func(identity.Member) error { return nil }))
	shaken := make(chan error, 1)
	go func() { shaken <- theirs.Handshake() }()
	ours, _, err := Client(tb.Context(), a, self.PinnedTLS(self.Key))
	if err := errors.Join(err, <-shaken); err != nil {
		tb.Fatal(err)
	}
	return ours, theirs
}

func bothPaths(t *testing.T, test func(t *testing.T, ours *Conn, theirs *tls.Conn)) {
	for name, native := range map[string]bool{"native": true, "portable": false} {
		t.Run(name, func(t *testing.T) {
			ours, theirs := pair(t, native)
			test(t, ours, theirs)
		})
	}
}

func noise(n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
}

func TestBytesOfAnySizeSurviveAnEchoByCryptoTLS(t *testing.T) {
	bothPaths(t, func(t *testing.T, ours *Conn, theirs *tls.Conn) {
		sizes := []int{1, 100, MaxPayload - 1, MaxPayload, MaxPayload + 1, 2*MaxPayload + 1, 300_000}
		sent := noise(4 << 20)
		go func() {
			_, _ = io.Copy(theirs, theirs)
			_ = theirs.CloseWrite()
		}()
		go func() {
			for i, rest := 0, sent; len(rest) > 0; i++ {
				n, err := ours.Write(rest[:min(len(rest), sizes[i%len(sizes)])])
				if err != nil {
					return
				}
				rest = rest[n:]
			}
			_ = ours.CloseWrite()
		}()
		var got []byte
		for i, buf := 0, make([]byte, 300_000); ; i++ {
			n, err := ours.Read(buf[:sizes[i%len(sizes)]])
			got = append(got, buf[:n]...)
			if errors.Is(err, io.EOF) {
				break
			} else if err != nil {
				t.Fatal(err)
			}
		}
		if !bytes.Equal(got, sent) {
			t.Errorf("got %d bytes that differ from the %d sent", len(got), len(sent))
		}
		if ours.in.buf != nil {
			t.Error("a buffer is still held")
		}
	})
}

func TestABareFINIsACut(t *testing.T) {
	bothPaths(t, func(t *testing.T, ours *Conn, theirs *tls.Conn) {
		must(theirs.Write([]byte("half an ans")))
		theirs.NetConn().Close()
		if got, err := io.ReadAll(ours); string(got) != "half an ans" || !errors.Is(err, ErrCut) {
			t.Errorf("read %q, %v", got, err)
		}
	})
}

func TestAReadGoesOnAfterItsDeadline(t *testing.T) {
	bothPaths(t, func(t *testing.T, ours *Conn, theirs *tls.Conn) {
		_ = ours.SetReadDeadline(time.Now().Add(time.Millisecond))
		if err := ours.Wait(); !errors.Is(err, os.ErrDeadlineExceeded) || ours.in.buf != nil {
			t.Fatalf("Wait = %v, holding a buffer: %t", err, ours.in.buf != nil)
		}
		_ = ours.SetReadDeadline(time.Time{})
		if !ours.Quiet() {
			t.Fatal("a silent connection is not quiet")
		}
		must(theirs.Write([]byte("late")))
		theirs.Close()
		for ours.Quiet() {
			time.Sleep(time.Millisecond)
		}
		if got, err := io.ReadAll(ours); string(got) != "late" || err != nil || ours.Quiet() {
			t.Errorf("read %q, %v", got, err)
		}
	})
}

func testKeys(suite uint16) Keys {
	key := must(expandKey(suite, make([]byte, 48)))
	return Keys{key, key}
}

func TestAKeyEndsItsConnectionAtItsLimit(t *testing.T) {
	if gcm, chacha := testKeys(tls.TLS_AES_256_GCM_SHA384), testKeys(tls.TLS_CHACHA20_POLY1305_SHA256); gcm.Write.Limit != gcmLimit || chacha.Write.Limit != 0 {
		t.Errorf("the limits are %d and %d", gcm.Write.Limit, chacha.Write.Limit)
	}
	const limit = 1 << 20
	for _, strict := range []string{"writer", "reader"} { // the other is of a release that knows no limit
		keys := map[string]Keys{"writer": testKeys(tls.TLS_AES_128_GCM_SHA256), "reader": testKeys(tls.TLS_AES_128_GCM_SHA256)}
		key := keys[strict].Read
		key.Limit = limit
		keys[strict] = Keys{key, key}
		a, b := tcpPair(t)
		writer, reader := must(New(a, keys["writer"])), must(New(b, keys["reader"]))
		written := make(chan error)
		go func() {
			var err error
			for chunk := noise(10_000); err == nil; {
				_, err = writer.Write(chunk)
			}
			written <- err
		}()
		n, errRead := io.Copy(io.Discard, reader)
		reader.Abort()
		errs := map[string]error{"writer": <-written, "reader": errRead}
		if n > limit || errRead == nil || !errors.Is(errs[strict], ErrKeyLimit) || writer.Fresh() && reader.Fresh() {
			t.Errorf("with a strict %s, %d bytes arrived, and the errors are %v", strict, n, errs)
		}
	}
}

// script is a stream that has said all it will.
type script struct {
	net.Conn
	data *bytes.Reader
}

func (s script) Read(p []byte) (int, error) { return s.data.Read(p) }

// FuzzRead changes one byte of a valid stream and appends to it. What is read must be a prefix of what was sent.
func FuzzRead(f *testing.F) {
	f.Add([]byte("hello"), uint16(0), byte(0), []byte{})
	f.Add([]byte("hello"), uint16(3), byte(0xff), []byte{23, 3, 3, 0, 0})
	f.Add([]byte{0, 0}, uint16(30), byte(1), []byte{23, 3, 3, 0xff, 0xff})
	f.Fuzz(func(t *testing.T, payload []byte, at uint16, flip byte, tail []byte) {
		payload = payload[:min(len(payload), MaxPayload)]
		keys := testKeys(tls.TLS_AES_128_GCM_SHA256 + at%3)
		out := must(keys.Write.half())
		var stream []byte
		for range 2 {
			slot := make([]byte, slotSize)
			stream = append(stream, slot[:out.seal(slot, Data, copy(slot[headerSize:], payload))]...)
		}
		stream[int(at)%len(stream)] ^= flip
		got, err := io.ReadAll(must(New(script{data: bytes.NewReader(append(stream, tail...))}, keys)))
		sent := bytes.Repeat(payload, 2)
		if err == nil || !bytes.HasPrefix(sent, got) || flip == 0 && len(got) < len(sent) || flip != 0 && len(got) > len(payload) {
			t.Fatalf("read %d of %d bytes, then %v", len(got), len(sent), err)
		}
	})
}

// BenchmarkRelay sends through SendFrom and then ReceiveTo, so its bytes cross three sockets.
func BenchmarkRelay(b *testing.B) {
	for name, size := range map[string]int{"100B": 100, "256KiB": 256 << 10} {
		b.Run(name, func(b *testing.B) {
			source, in := tcpPair(b)
			near, far := tcpPair(b)
			out, sink := tcpPair(b)
			keys, ignore := testKeys(tls.TLS_AES_128_GCM_SHA256), func(int) {}
			go func() { _ = must(New(near, keys)).SendFrom(socket.New(in), ignore) }()
			go func() { _ = must(New(far, keys)).ReceiveTo(socket.New(out), ignore) }()
			buf := noise(size)
			b.SetBytes(int64(size))
			b.ReportAllocs()
			for b.Loop() {
				must(source.Write(buf))
				must(io.ReadFull(sink, buf))
			}
		})
	}
}

package rig

import (
	"context"
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/internal/testenv"
)

func TestPartitionCutsAndHeals(t *testing.T) {
	testenv.Root(t)
	testenv.Program(t, "nft")
	r, err := New(Config{Namespaces: true})
	check(t, err)
	defer r.Close()
	a, err := r.AddHost("a")
	check(t, err)
	b, err := r.AddHost("b")
	check(t, err)
	ln, err := b.Listen(t.Context(), "tcp", ":80")
	check(t, err)
	defer ln.Close()

	dial := func(within time.Duration) error {
		ctx, cancel := context.WithTimeout(t.Context(), within)
		defer cancel()
		conn, err := a.DialContext(ctx, "tcp", net.JoinHostPort(b.Addr.String(), "80"))
		if err == nil {
			conn.Close()
		}
		return err
	}
	check(t, dial(time.Minute))
	check(t, r.Partition(t.Context(), []*Host{a}, []*Host{b}))
	if dial(200*time.Millisecond) == nil {
		t.Fatal("a connection crossed the partition")
	}
	check(t, r.Heal(t.Context()))
	check(t, dial(time.Minute))
}

func TestCloseEndsItsProcesses(t *testing.T) {
	r, err := New(Config{})
	check(t, err)
	h, err := r.AddHost("a")
	check(t, err)
	p, err := h.Start("sleep", "600")
	check(t, err)
	check(t, r.Close())
	if err := syscall.Kill(p.PID, 0); err == nil {
		t.Fatal("the process outlived the rig")
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

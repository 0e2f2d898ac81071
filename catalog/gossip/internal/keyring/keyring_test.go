package keyring

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/internal/identity"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func newRing(t *testing.T, ca *identity.Authority, roles identity.Roles) *Ring {
	t.Helper()
	return must(Open(filepath.Join(t.TempDir(), "gossip.key"), must(ca.Enrol(identity.Grant{Name: "n", Roles: roles}))))
}

func rotate(t *testing.T, r *Ring, now time.Time, barred ...identity.Key) {
	t.Helper()
	if err := r.Rotate(barred, now); err != nil {
		t.Fatal(err)
	}
}

func pass(from, to *Ring, now time.Time) bool {
	return must(to.Take(must(from.Offer(to.self.Key, now)), now))
}

// hears reports whether a can decrypt what b sends.
func hears(a, b *Ring) bool {
	return slices.ContainsFunc(a.keyring.GetKeys(), func(k []byte) bool { return bytes.Equal(k, b.keyring.GetPrimaryKey()) })
}

func TestMembersHearEachOtherThroughoutARotation(t *testing.T) {
	ca, now := must(identity.NewAuthority()), time.Now()
	control, late, removed := newRing(t, ca, identity.Control), newRing(t, ca, identity.Worker), newRing(t, ca, identity.Worker)
	rotate(t, control, now)
	pass(control, late, now)
	pass(control, removed, now)

	rotate(t, control, now, removed.self.Key)
	newcomer := newRing(t, ca, identity.Worker)
	pass(control, newcomer, now)
	if err := newcomer.Save(); err != nil {
		t.Fatal(err)
	}
	restarted := must(Open(newcomer.path, newcomer.self))
	pass(control, restarted, now)
	for passed := time.Duration(0); passed <= SpreadTime+OverlapTime; passed += time.Second {
		if passed == SpreadTime-time.Second {
			pass(control, late, now.Add(passed))
		}
		rings := []*Ring{control, late, newcomer, restarted}
		for _, r := range rings {
			must(r.Advance(now.Add(passed)))
			for _, other := range rings {
				if !hears(r, other) {
					t.Fatalf("after %s a member cannot hear another", passed)
				}
			}
		}
	}
	if hears(control, removed) || hears(removed, control) {
		t.Error("the old key outlived the rotation")
	}
	if _, err := late.Offer(removed.self.Key, now); err == nil {
		t.Error("the key was offered to the member that it bars")
	}
}

func TestRotationsAtOnceEndWithOneKeyThatBarsBoth(t *testing.T) {
	ca, now := must(identity.NewAuthority()), time.Now()
	a, b := newRing(t, ca, identity.Control), newRing(t, ca, identity.Control)
	rotate(t, a, now)
	pass(a, b, now)
	rotate(t, a, now, identity.Key{1})
	rotate(t, b, now, identity.Key{2})
	for range 2 {
		pass(a, b, now)
		pass(b, a, now)
	}
	if a.ID() != b.ID() || a.ID().Epoch != 3 || !hears(a, b) || !hears(b, a) {
		t.Errorf("keys %v and %v", a.ID(), b.ID())
	}
	if !a.Bars(identity.Key{1}) || !a.Bars(identity.Key{2}) {
		t.Errorf("the key bars only %v", a.key.Barred)
	}
}

func TestOnlyTheMeshCanIssueAKey(t *testing.T) {
	ca, now := must(identity.NewAuthority()), time.Now()
	worker, stranger := newRing(t, ca, identity.Worker), newRing(t, must(identity.NewAuthority()), identity.Control)
	if err := worker.Rotate(nil, now); err == nil {
		t.Error("a worker rotated the key")
	}
	rotate(t, stranger, now)
	if taken, err := worker.Take(must(stranger.Offer(worker.self.Key, now)), now); taken || err == nil {
		t.Errorf("Take of another mesh's key = %t, %v", taken, err)
	}
}

func TestKeyFile(t *testing.T) {
	r := newRing(t, must(identity.NewAuthority()), identity.Control)
	rotate(t, r, time.Now())
	if err := r.Save(); err != nil {
		t.Fatal(err)
	}
	if again := must(Open(r.path, r.self)); again.ID() != r.ID() || must(os.Stat(r.path)).Mode().Perm() != 0o600 {
		t.Errorf("read back %v, want %v in a private file", again.ID(), r.ID())
	}
	for text, want := range map[string]string{
		"{":              "damaged",
		`{"version": 2}`: "format 2",
		`{"version": 1}`: "malformed",
	} {
		if err := os.WriteFile(r.path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		if _, err := Open(r.path, r.self); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("Open of %q: %v, want %q", text, err, want)
		}
	}
}

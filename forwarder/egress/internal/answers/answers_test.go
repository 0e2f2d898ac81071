package answers

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"
)

var (
	addr = netip.MustParseAddr("198.51.100.7")
	now  = time.Unix(1767225700, 0)
)

func wantNames(t *testing.T, s *Store, at time.Time, want ...string) {
	t.Helper()
	if got := s.Names(addr, at); !slices.Equal(got, want) {
		t.Fatalf("got the names %q, want %q", got, want)
	}
}

func add(t *testing.T, s *Store, name string, addrs ...netip.Addr) {
	t.Helper()
	if err := s.Add(name, addrs, now); err != nil {
		t.Fatal(err)
	}
}

func TestReadsFormat1(t *testing.T) {
	s := New("testdata/format-1")
	wantNames(t, s, now, "files.pypi.org", "pypi.org")
	wantNames(t, s, now.Add(keepFor))
}

func TestTwoProcessesShareTheirAnswers(t *testing.T) {
	path := filepath.Join(t.TempDir(), "web")
	old, successor := New(path), New(path)
	add(t, successor, "a.test", addr)
	add(t, old, "b.test", addr)
	add(t, successor, "c.test", addr)
	successor.Refresh()
	wantNames(t, successor, now, "c.test", "b.test", "a.test")

	old.Remove()
	add(t, old, "late.test", addr)
	wantNames(t, New(path), now)
}

func TestAFloodOfNamesFillsNothingAndSparesThoseInUse(t *testing.T) {
	path := filepath.Join(t.TempDir(), "web")
	s := New(path)
	for i := range 200 {
		var addrs []netip.Addr
		for j := range 64 {
			addrs = append(addrs, netip.AddrFrom4([4]byte{198, 18, byte(i), byte(j)}))
		}
		add(t, s, fmt.Sprintf("%d.flood.test", i), addrs...)
		add(t, s, "a.test", addr)
	}
	wantNames(t, New(path), now, "a.test")
	if forgotten := s.Names(netip.MustParseAddr("198.18.0.0"), now); forgotten != nil {
		t.Errorf("the oldest answer is still known, as %q", forgotten)
	}
	for _, name := range []string{path, path + OldSuffix} {
		if file, err := os.Stat(name); err != nil || file.Size() > 2*maxFile {
			t.Errorf("%s: %v, %v", name, file, err)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add([]byte("1 1767225600 198.51.100.7 pypi.org\n2 later\n1 1767225600 198.51.100.7 pypi.or"))
	f.Fuzz(func(t *testing.T, text []byte) {
		for addr, list := range parse(text) {
			if !addr.IsValid() || len(list) > maxNames {
				t.Errorf("%s has %d names", addr, len(list))
			}
		}
	})
}

package egress

import (
	"strings"
	"testing"
	"testing/iotest"

	"github.com/sandmesh/sandmesh/forwarder/egress/internal/sniff"
)

func TestOnlyADribbledOpeningIsPaced(t *testing.T) {
	head := "GET / HTTP/1.1\r\nHost: a.test\r\nCookie: " + strings.Repeat("c", 3000) + "\r\n\r\n"
	turns := func(receive func([]byte) (int, error)) (n int) {
		o := opening{pace: func() { n++ }}
		for o.State != sniff.Complete {
			if err := o.read(receive); err != nil {
				t.Fatal(err)
			}
		}
		if o.hello() != "a.test" {
			t.Errorf("the name is %q", o.hello())
		}
		return n
	}
	if n := turns(strings.NewReader(head).Read); n != 0 {
		t.Errorf("a whole opening waited for %d turns", n)
	}
	if n := turns(iotest.OneByteReader(strings.NewReader(head)).Read); n < len(head)*9/10 {
		t.Errorf("%d single bytes waited for only %d turns", len(head), n)
	}
}

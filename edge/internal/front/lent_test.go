package front

import (
	"net"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

// A tape notes the writes that reach the client.
type tape struct {
	net.Conn
	mu     sync.Mutex
	writes []string
}

func (c *tape) Write(p []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.writes = append(c.writes, string(p))
	return len(p), nil
}

func (c *tape) sent() []string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.writes)
}

func TestOnlyAWriteThatIsSureToBeFollowedWaits(t *testing.T) {
	const (
		headers     = "\x00\x00\x01\x01\x04\x00\x00\x00\x01\x88"
		onlyHeaders = "\x00\x00\x01\x01\x05\x00\x00\x00\x01\x88"
		body        = "\x00\x00\x01\x00\x01\x00\x00\x00\x01x"
	)
	full := strings.Repeat("x", serverBuffer)
	for _, c := range []struct {
		story         string
		finished      bool
		writes        []string
		atOnce, later []string
	}{
		{"a whole response", true, []string{headers, body}, []string{headers + body}, nil},
		{"one without a body", true, []string{onlyHeaders}, []string{onlyHeaders}, nil},
		{"one whose body has no room", true, []string{headers}, nil, []string{headers}},
		{"a stream's headers", false, []string{headers}, []string{headers}, nil},
		{"a stream after a whole response", true, []string{onlyHeaders, headers}, []string{onlyHeaders, headers}, nil},
		{"a large frame", false, []string{full, "rest"}, []string{full + "rest"}, nil},
		{"one that just fills the buffer", false, []string{full}, nil, []string{full}},
	} {
		synctest.Test(t, func(t *testing.T) {
			client := new(tape)
			conn := lend(client)
			conn.finishing.Store(c.finished)
			for _, p := range c.writes {
				if _, err := conn.Write([]byte(p)); err != nil {
					t.Fatal(err)
				}
			}
			if got := client.sent(); !slices.Equal(got, c.atOnce) {
				t.Errorf("%s: sent %.20q at once, want %.20q", c.story, got, c.atOnce)
			}
			time.Sleep(holdHeaders)
			synctest.Wait()
			if got := client.sent()[len(c.atOnce):]; !slices.Equal(got, c.later) {
				t.Errorf("%s: sent %.20q later, want %.20q", c.story, got, c.later)
			}
		})
	}
}

package h2

import (
	"bytes"
	"errors"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/net/http2"

	"github.com/sandmesh/sandmesh/edge/internal/budget"
	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
)

func TestFloodsEndTheConnection(t *testing.T) {
	const open = 1 // a stream that each flood finds open
	for name, flood := range map[string]func(c *client) error{
		"rapid resets":               func(c *client) error { return c.WriteRSTStream(c.get("/wait"), http2.ErrCodeCancel) },
		"resets by an empty window":  func(c *client) error { return c.WriteWindowUpdate(c.get("/wait"), 0) },
		"resets by a full window":    func(c *client) error { return c.WriteWindowUpdate(c.get("/wait"), maxWindow) },
		"resets by data after END":   func(c *client) error { return c.WriteData(c.get("/wait"), false, []byte("x")) },
		"resets by too long a body":  func(c *client) error { return c.WriteData(c.post("/wait", "content-length", "1"), false, []byte("xx")) },
		"resets by a malformed head": func(c *client) error { c.get("/", "Upper", "case"); return nil },
		"streams beyond the limit":   func(c *client) error { c.get("/wait"); return nil },
		"PING":                       func(c *client) error { return c.WritePing(false, [8]byte{}) },
		"SETTINGS":                   func(c *client) error { return c.WriteSettings(hugeWindow) },
		"PRIORITY":                   func(c *client) error { return c.WritePriority(99, http2.PriorityParam{}) },
		"tiny WINDOW_UPDATE":         func(c *client) error { return c.WriteWindowUpdate(0, 1) },
		"empty DATA":                 func(c *client) error { return c.WriteData(open, false, nil) },
		"DATA that is all padding":   func(c *client) error { return c.WriteDataPadded(open, false, nil, []byte{0}) },
		"unknown frames":             func(c *client) error { return c.WriteRawFrame(0xee, 0, 0, nil) },
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, site, func(t *testing.T, c *client) {
				c.post("/wait")
				for range maxStreams + maxAllowance + 100 {
					_ = flood(c) // until the server closes
				}
				c.wantExpelled(http2.ErrCodeEnhanceYourCalm)
				if !slices.Equal(c.dropped, []string{"http2_flood"}) {
					t.Errorf("it was counted as %q", c.dropped)
				}
			})
		})
	}
}

func TestAFloodOfContinuationEndsTheConnection(t *testing.T) {
	for _, piece := range [][]byte{nil, make([]byte, maxFrame)} {
		simulate(t, site, func(_ *testing.T, c *client) {
			c.ok(c.WriteHeaders(http2.HeadersFrameParam{StreamID: 1, BlockFragment: c.encode(head("GET", "/")...)}))
			for range maxBlockFrames {
				_ = c.WriteContinuation(1, false, piece) // until the server closes
			}
			c.wantExpelled(http2.ErrCodeEnhanceYourCalm)
		})
	}
}

func TestAClientThatAsksForAnswersAndReadsNoneIsCut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := dial(t, site, []http2.Setting{hugeWindow})
		c.get("/wait")
		for range 2 * maxQueue / 17 {
			time.Sleep(allowanceEvery)
			if c.WritePing(false, [8]byte{}) != nil {
				break
			}
		}
		time.Sleep(briefLinger)
		if !c.isClosed() {
			t.Error("the connection is open")
		}
	})
}

func TestABusyClientMayCancelAndPingAsMuchAsItAsks(t *testing.T) {
	simulate(t, site, func(_ *testing.T, c *client) {
		c.ok(c.WriteWindowUpdate(0, 1<<30))
		for range 30 {
			for range 100 {
				c.get("/")
				c.ok(c.WriteRSTStream(c.get("/wait"), http2.ErrCodeCancel))
				c.ok(c.WritePing(false, [8]byte{}))
			}
			c.settle()
		}
		c.wantAlive()
	})
}

func TestAClientMayAcknowledgeEachOfManySmallFrames(t *testing.T) {
	const events = 2 * maxAllowance
	simulate(t, func(w httpmsg.ResponseWriter, r *httpmsg.Request) {
		_ = w.WriteHead(&httpmsg.Response{Status: 200, Length: httpmsg.UnknownLength, FromApp: true})
		for range events {
			_, _ = w.Write([]byte{'x'})
			_ = w.Flush()
		}
		<-r.Context().Done()
	}, func(t *testing.T, c *client) {
		id := c.get("/")
		c.want(id, strings.Repeat("x", events), "")
		for range events {
			c.ok(errors.Join(c.WriteWindowUpdate(0, 1), c.WriteWindowUpdate(id, 1)))
		}
		c.settle()
		if len(c.goAways) > 0 {
			t.Errorf("it was sent %q", c.goAways)
		}
	})
}

func TestResetStreamsCountUntilTheirHandlersReturn(t *testing.T) {
	var running atomic.Int32
	simulate(t, func(httpmsg.ResponseWriter, *httpmsg.Request) {
		running.Add(1)
		time.Sleep(time.Hour)
	}, func(t *testing.T, c *client) {
		for range maxHandlers + 100 {
			time.Sleep(2 * allowanceEvery)
			c.ok(c.WriteRSTStream(c.get("/"), http2.ErrCodeCancel))
		}
		time.Sleep(5 * time.Minute) // the connection is paced, since the handlers that were evicted do not leave
		c.settle()
		if running.Load() != maxHandlers {
			t.Errorf("%d handlers run", running.Load())
		}
	})
}

func TestAnHPACKBombIsRefusedAndLeavesTheTableInStep(t *testing.T) {
	simulate(t, site, func(t *testing.T, c *client) {
		cookie := strings.Repeat("c", 3000)
		c.want(c.get("/", "cookie", cookie), "/", "end")
		index := slices.Clone(c.encode("cookie", cookie))
		bomb := append(slices.Clone(c.encode(head("GET", "/")...)), bytes.Repeat(index, 100<<10)...) // 300 MB
		bomb = append(bomb, c.encode("after", "the limit")...)
		c.sendBlock(c.next, true, bomb)
		c.want(c.next, httpmsg.ErrHeadTooLong.Error(), "end")
		c.next += 2
		c.want(c.get("/fields", "after", "the limit"), "web.test[{after the limit}]", "end")

		// What stays within the limit is charged as it is decoded, not as it was sent.
		for range 100 {
			c.get("/wait", slices.Repeat([]string{"cookie", cookie}, 20)...)
		}
		c.settle()
		if c.budget.Used(budget.Memory) < 100*20*3000 {
			t.Errorf("only %d bytes are charged", c.budget.Used(budget.Memory))
		}
	})
}

func TestNothingPassesThatHTTP1WouldReadDifferently(t *testing.T) {
	const (
		smuggled = "x\r\n\r\nGET /admin HTTP/1.1"
		reset    = "PROTOCOL_ERROR"
	)
	for name, c := range map[string]struct {
		fields []string
		end    string
	}{
		"line ends in a value":     {head("GET", "/", "a", smuggled), reset},
		"a line feed in a value":   {head("GET", "/", "a", "b\nc: d"), reset},
		"a NUL in a value":         {head("GET", "/", "a", "b\x00"), reset},
		"line ends in a name":      {head("GET", "/", smuggled, "a"), reset},
		"a colon in a name":        {head("GET", "/", "transfer-encoding:chunked", ""), reset},
		"a space after a name":     {head("GET", "/", "transfer-encoding ", "chunked"), reset},
		"an empty name":            {head("GET", "/", "", "a"), reset},
		"line ends in the path":    {head("GET", "/"+smuggled), reset},
		"line ends in the host":    {[]string{":method", "GET", ":scheme", "https", ":path", "/", ":authority", smuggled}, reset},
		"chunks":                   {head("POST", "/", "transfer-encoding", "chunked"), reset},
		"chunks in upper case":     {head("POST", "/", "Transfer-Encoding", "chunked"), reset},
		"an upgrade":               {head("GET", "/", "upgrade", "h2c"), reset},
		"a length without a body":  {head("POST", "/", "content-length", "5"), reset},
		"two lengths":              {head("POST", "/", "content-length", "0", "content-length", "5"), reset},
		"a signed length":          {head("POST", "/", "content-length", "+0"), reset},
		"two hosts":                {head("GET", "/", "host", "other.test"), reset},
		"two paths":                {head("GET", "/", ":path", "/admin"), reset},
		"a space in the method":    {head("GET /admin", "/"), "end"},
		"a space in the path":      {head("GET", "/ HTTP/1.0"), "end"},
		"a tab in the path":        {head("GET", "/\tHTTP/1.0"), "end"},
		"a whole URL for the path": {head("GET", "https://other.test/"), "end"},
	} {
		simulate(t, func(httpmsg.ResponseWriter, *httpmsg.Request) { t.Errorf("%s: it was served", name) }, func(t *testing.T, client *client) {
			if r := client.reply(client.open(true, c.fields)); r.end != c.end {
				t.Errorf("%s: got %q and %q", name, r.fields, r.end)
			}
		})
	}
}

func TestABodyIsWholeOnlyAtItsDeclaredLength(t *testing.T) {
	for _, sent := range []int{4, 6} {
		simulate(t, func(_ httpmsg.ResponseWriter, r *httpmsg.Request) {
			if n, err := r.Body.Read(make([]byte, 10)); n > 0 || err == nil || r.Body.Wait() == nil {
				t.Errorf("of %d bytes, read %d and %v", sent, n, err)
			}
		}, func(_ *testing.T, c *client) {
			id := c.post("/", "content-length", "5")
			c.ok(c.WriteData(id, true, make([]byte, sent)))
			c.want(id, "", "PROTOCOL_ERROR")
		})
	}
}

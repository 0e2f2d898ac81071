package h1

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"runtime"
	"strings"
	"testing"
	"testing/synctest"
	"time"
	"unsafe"
	"weak"

	"github.com/sandmesh/sandmesh/edge/internal/budget"
	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
	"github.com/sandmesh/sandmesh/edge/internal/pipe"
	"github.com/sandmesh/sandmesh/internal/vnet"
)

const testIdle = 2 * time.Minute

// An app is a handler that refuses with 400 and the reason.
type app func(w httpmsg.ResponseWriter, r *httpmsg.Request)

func (a app) Serve(w httpmsg.ResponseWriter, r *httpmsg.Request) { a(w, r) }

func (app) Refuse(w httpmsg.ResponseWriter, reason error) {
	answer(w, httpmsg.Response{Status: 400}, reason.Error())
}

var fromApp = httpmsg.Response{Status: 200, FromApp: true}

func answer(w httpmsg.ResponseWriter, head httpmsg.Response, body string) {
	head.Length = int64(len(body))
	_ = w.WriteHead(&head) // the client sees what has failed
	_, _ = io.WriteString(w, body)
	_ = w.End(nil)
}

// describe answers with what it was asked.
func describe(w httpmsg.ResponseWriter, r *httpmsg.Request) {
	var body []byte
	var err error
	if r.Body != nil {
		body, err = io.ReadAll(r.Body)
	}
	answer(w, fromApp, fmt.Sprintf("%s %s %v %q %v %v", r.Host, r.Target, r.Header, body, err, r.Trailer))
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

type client struct {
	net.Conn
	t      *testing.T
	in     *bufio.Reader
	budget *budget.Budget
	served chan struct{} // closed when Serve has returned
}

func simulate(t *testing.T, handler app, story func(t *testing.T, c *client)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		network, addr := vnet.New(1), netip.MustParseAddr("10.0.0.1")
		network.SetWindow(64 << 10)
		host := network.Host(addr)
		l := must(host.Listen(t.Context(), "tcp", "10.0.0.1:80"))
		defer l.Close()
		c := &client{Conn: must(host.DialContext(t.Context(), "tcp", "10.0.0.1:80")), t: t, budget: budget.New(budget.Config{}), served: make(chan struct{})}
		c.in = bufio.NewReader(c)
		var hold budget.Holder
		c.budget.Open(&hold, addr, 0, nil)
		go func(conn net.Conn) {
			defer close(c.served)
			server := Server{Handler: handler, Draining: context.Background()}
			server.Serve(context.Background(), pipe.Wrap(conn), new(httpmsg.Client), &hold, testIdle)
		}(must(l.Accept()))
		story(t, c)
		c.Close()
		<-c.served
	})
}

// send writes text with its line ends filled in.
func (c *client) send(text string) { must(io.WriteString(c, strings.ReplaceAll(text, "\n", "\r\n"))) }

func (c *client) want(body string) {
	c.t.Helper()
	response := must(http.ReadResponse(c.in, nil))
	if got, err := io.ReadAll(response.Body); err != nil || string(got) != body {
		c.t.Errorf("got %.200q, %v; want %q", got, err, body)
	}
}

// wantClosedAfter expects the server to be done with the connection after d, give or take a second.
func (c *client) wantClosedAfter(d time.Duration) {
	c.t.Helper()
	began := time.Now()
	<-c.served
	if (time.Since(began) - d).Abs() > time.Second {
		c.t.Errorf("the connection was closed after %s, want %s", time.Since(began), d)
	}
}

func TestARequestArrivesAsItWasSentHoweverItIsSplit(t *testing.T) {
	const requests = "GET /paid/%orderId% HTTP/1.1\r\nSOAPAction: a\r\nhost: web\r\nX-MyAPP-ID: 1\r\n\r\n\r\n" +
		"POST http://other?q HTTP/1.1\r\nHost: web\r\nTransfer-Encoding: Chunked\r\n\r\n2;x\r\nok\r\n1\r\n!\r\n0\r\nX-Sum: 42\r\n\r\n" +
		"PUT / HTTP/1.0\nContent-Length: 2\n\nhi"
	for _, piece := range []int{1, 7, len(requests)} {
		simulate(t, describe, func(_ *testing.T, c *client) {
			for rest := requests; rest != ""; rest = rest[min(piece, len(rest)):] {
				must(io.WriteString(c, rest[:min(piece, len(rest))]))
				time.Sleep(time.Millisecond)
			}
			c.want(`web /paid/%orderId% [{SOAPAction a} {host web} {X-MyAPP-ID 1}] "" <nil> []`)
			c.want(`other /?q [{Host web} {Transfer-Encoding Chunked}] "ok!" <nil> [{X-Sum 42}]`)
			c.want(` / [{Content-Length 2}] "hi" <nil> []`)
			c.wantClosedAfter(0)
		})
	}
}

func TestWhatTwoReadersCouldFrameDifferentlyIsRefused(t *testing.T) {
	for text, want := range map[string]error{
		"POST / HTTP/1.1\nContent-Length: 5\nTransfer-Encoding: chunked\n\n":          httpmsg.ErrAmbiguous,
		"POST / HTTP/1.0\nTransfer-Encoding: chunked\n\n":                             httpmsg.ErrAmbiguous,
		"POST / HTTP/1.1\nTransfer-Encoding: chunked\nTransfer-Encoding: chunked\n\n": httpmsg.ErrMalformed,
		"POST / HTTP/1.1\nTransfer-Encoding: identity\n\n":                            httpmsg.ErrMalformed,
		"POST / HTTP/1.1\nTransfer-Encoding: chun\u212aed\n\n":                        httpmsg.ErrMalformed,
		"POST / HTTP/1.1\nTransfer-Encoding:\n chunked\n\n":                           httpmsg.ErrMalformed,
		"POST / HTTP/1.1\n Transfer-Encoding: chunked\n\n":                            httpmsg.ErrMalformed,
		"POST / HTTP/1.1\nA: b\rContent-Length: 5\n\n":                                httpmsg.ErrMalformed,
		"POST / HTTP/1.1\nContent-Length: 5, 5\n\n":                                   httpmsg.ErrMalformed,
		"POST / HTTP/1.1\nContent-Length:\n\n":                                        httpmsg.ErrMalformed,
		"GET http://a@b/ HTTP/1.1\n\n":                                                httpmsg.ErrMalformed,
		"GET  / HTTP/1.1\n\n":                                                         httpmsg.ErrMalformed,
		"PRI * HTTP/2.0\n\nSM\n\n":                                                    httpmsg.ErrMalformed,
		"SSH-2.0-OpenSSH\n":                                                           httpmsg.ErrMalformed,
		"GET / HTTP/1.1\nA: " + strings.Repeat("a", httpmsg.MaxHead):                  httpmsg.ErrHeadTooLong,
	} {
		simulate(t, describe, func(_ *testing.T, c *client) {
			c.send(text)
			c.want(want.Error())
			c.wantClosedAfter(lingerFor)
		})
	}
}

func TestWhatAClientOwesHasADeadline(t *testing.T) {
	simulate(t, describe, func(_ *testing.T, c *client) {
		c.send("POST / HTTP/1.1\nContent-Length: 5\n\n")
		for range 3 {
			time.Sleep(httpmsg.BodyTimeout - time.Second)
			c.send("x")
		}
		c.wantClosedAfter(httpmsg.BodyTimeout + lingerFor)
		c.want(fmt.Sprintf(` / [{Content-Length 5}] "xxx" %v []`, httpmsg.ErrBodyTimeout))
	})
	simulate(t, describe, func(_ *testing.T, c *client) {
		for range 3 {
			c.send("GET / HTTP/1.1\n\n")
			c.want(` / [] "" <nil> []`)
			time.Sleep(testIdle / 2)
		}
		c.wantClosedAfter(testIdle / 2)
	})
}

func TestOnlyAnAppsAnswerMayWaitForEver(t *testing.T) {
	large := strings.Repeat("x", 1<<20)
	simulate(t, func(w httpmsg.ResponseWriter, r *httpmsg.Request) {
		answer(w, httpmsg.Response{Status: 200, FromApp: r.Target == "/app"}, large)
	}, func(t *testing.T, c *client) {
		c.send("GET /own HTTP/1.1\n\nGET /app HTTP/1.1\n\n")
		c.want(large)
		time.Sleep(time.Hour)
		if c.budget.Used(budget.Memory) < pipe.BufferSize {
			t.Errorf("a stalled download is charged %d bytes", c.budget.Used(budget.Memory))
		}
		c.want(large)
		c.send("GET /own HTTP/1.1\n\n")
		c.wantClosedAfter(httpmsg.AnswerTimeout)
	})
}

func TestALargeHeadIsChargedWhileItIsHeld(t *testing.T) {
	simulate(t, func(w httpmsg.ResponseWriter, _ *httpmsg.Request) {
		time.Sleep(time.Second)
		answer(w, fromApp, "ok")
	}, func(t *testing.T, c *client) {
		for _, step := range []struct {
			text     string
			from, to int64
		}{
			{"GET / HTTP/1.1\n" + strings.Repeat("a:\n", 15000), 56 << 10, 64 << 10},
			{"\n", 15000 * httpmsg.FieldSize, 1 << 20},
			{"", 0, 0},
		} {
			c.send(step.text)
			time.Sleep(700 * time.Millisecond)
			if held := c.budget.Used(budget.Memory); held < step.from || held > step.to {
				t.Errorf("%d bytes are charged, want %d to %d", held, step.from, step.to)
			}
		}
	})
}

func TestAClientThatLeavesIsNoticedAndOneThatStaysIsNotDisturbed(t *testing.T) {
	simulate(t, func(w httpmsg.ResponseWriter, r *httpmsg.Request) {
		select {
		case <-time.After(must(time.ParseDuration(r.Target[1:]))):
			answer(w, fromApp, "ok")
		case <-r.Context().Done():
		}
	}, func(_ *testing.T, c *client) {
		for _, took := range []string{"70ms", "70ms", "1h", "0s", "100ms"} {
			c.send("GET /" + took + " HTTP/1.1\n\n")
			c.want("ok")
		}
		c.send("GET /1h HTTP/1.1\n\n")
		c.Close()
		c.wantClosedAfter(0)
	})
}

func TestAResponseThatIsNotEndedNeverLooksWhole(t *testing.T) {
	for _, c := range []struct {
		proto  string
		length int64
	}{{"1.1", 10}, {"1.1", httpmsg.UnknownLength}, {"1.0", httpmsg.UnknownLength}} {
		simulate(t, func(w httpmsg.ResponseWriter, _ *httpmsg.Request) {
			_ = w.WriteHead(&httpmsg.Response{Status: 200, Length: c.length, FromApp: true})
			_, _ = io.WriteString(w, "half")
			_ = w.Flush()
			time.Sleep(time.Second)
		}, func(t *testing.T, client *client) {
			client.send("GET / HTTP/" + c.proto + "\n\n")
			if body, err := io.ReadAll(must(http.ReadResponse(client.in, nil)).Body); err == nil || string(body) != "half" {
				t.Errorf("%v: read %q, %v", c, body, err)
			}
		})
	}
}

func TestAHijackedConnectionKeepsWhatWasReadAheadAndHasNoDeadline(t *testing.T) {
	simulate(t, func(w httpmsg.ResponseWriter, _ *httpmsg.Request) {
		_ = w.WriteHead(&httpmsg.Response{Status: 101})
		conn := must(w.Hijack())
		_, _ = io.Copy(conn, conn)
	}, func(t *testing.T, c *client) {
		c.send("GET / HTTP/1.1\n\nearly")
		time.Sleep(time.Hour)
		c.send(" and late")
		const want = "HTTP/1.1 101 Switching Protocols\r\n\r\nearly and late"
		got := make([]byte, len(want))
		if _, err := io.ReadFull(c, got); string(got) != want {
			t.Errorf("read %q, %v", got, err)
		}
	})
}

func TestAnIdleConnectionKeepsNothingOfItsLastHead(t *testing.T) {
	var head weak.Pointer[byte]
	simulate(t, func(w httpmsg.ResponseWriter, r *httpmsg.Request) {
		head = weak.Make(unsafe.StringData(r.Method))
		answer(w, fromApp, "ok")
	}, func(t *testing.T, c *client) {
		c.send("GET / HTTP/1.1\nA: " + strings.Repeat("a", 60<<10) + "\n\n")
		c.want("ok")
		synctest.Wait()
		runtime.GC()
		if head.Value() != nil {
			t.Error("the head is still in memory")
		}
	})
}

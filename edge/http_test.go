package edge_test

import (
	"bufio"
	"bytes"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httptrace"
	"net/netip"
	"net/textproto"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/edge"
)

// eachWay tells a story over both versions of HTTP, on each side of the edge.
// publish puts an app behind the sandbox "web".
func eachWay(t *testing.T, story func(t *testing.T, m *mesh, client *http.Client, publish func(http.HandlerFunc))) {
	for _, way := range []struct{ front, back string }{{"h1", "http"}, {"h2", "http"}, {"h1", "h2c"}, {"h2", "h2c"}} {
		t.Run(way.front+"-to-"+way.back, func(t *testing.T) {
			simulate(t, func(t *testing.T, m *mesh) {
				client := m.client
				if way.front == "h2" {
					client = m.client2
				}
				story(t, m, client, func(app http.HandlerFunc) {
					m.publish("web", 0, row{"ports": ports(m.worker.serve(app), `"protocol": "`+way.back+`"`)})
				})
			})
		})
	}
}

func flush(w http.ResponseWriter, text string) {
	_, _ = io.WriteString(w, text)
	_ = http.NewResponseController(w).Flush()
}

func echoBody(w http.ResponseWriter, r *http.Request) {
	_ = http.NewResponseController(w).EnableFullDuplex()
	for buf := make([]byte, 64<<10); ; {
		n, err := r.Body.Read(buf)
		flush(w, string(buf[:n]))
		if err != nil {
			return
		}
	}
}

// showsHeader is an app that answers with the values of the header that its path names.
func showsHeader(w http.ResponseWriter, r *http.Request) {
	r.Header.Set("Host", r.Host)
	_, _ = io.WriteString(w, strings.Join(r.Header.Values(r.URL.Path[1:]), "|"))
}

func showsTarget(w http.ResponseWriter, r *http.Request) { _, _ = io.WriteString(w, r.RequestURI) }

func wantText(t testing.TB, from io.Reader, want string) {
	t.Helper()
	got := make([]byte, len(want))
	if n, err := io.ReadFull(from, got); string(got) != want {
		t.Fatalf("read %q, %v; want %q", got[:n], err, want)
	}
}

func TestTheAppGetsTheTargetByteForByte(t *testing.T) {
	eachWay(t, func(t *testing.T, m *mesh, client *http.Client, publish func(http.HandlerFunc)) {
		publish(showsTarget)
		for _, target := range []string{"/a%2Fb/%40c", "/a//b/../c/.", "//twice", "/?a=1;b=2&&c=%zz", "/%41%6a?", "/a|b^{c}", "/ü?ü"} {
			r := m.request("GET", urlOf("web"), nil)
			r.URL.Opaque = target
			if strings.HasPrefix(target, "//") {
				r.URL.Opaque = "//" + r.Host + target // which HTTP/1.1 sends in absolute form
			}
			m.do(client, r).wantBody(target)
		}
	})
}

func TestTheAppCannotTellThatItsHeadersWereHandled(t *testing.T) {
	eachWay(t, func(t *testing.T, m *mesh, client *http.Client, publish func(http.HandlerFunc)) {
		publish(func(w http.ResponseWriter, r *http.Request) {
			h := w.Header()
			h["Content-Type"], h["Set-Cookie"] = nil, []string{"a=1", "b=2"}
			h.Set("X-Sandmesh-Error", "paused")
			h.Set("X-Sandmesh-Edge", "forged")
			fmt.Fprintf(w, "<html>%q %q %q", r.Header["User-Agent"], r.Header["Accept-Encoding"], r.Header["X-Many"])
		})
		m.do(client, m.request("GET", urlOf("web"), nil, "User-Agent", "", "X-Many", "1", "X-Many", "2")).
			wantBody(`<html>[] [] ["1" "2"]`).wantHeader("Content-Type").wantHeader("Set-Cookie", "a=1", "b=2").wantHeader("X-Sandmesh-Edge", "e1")
	})
}

func TestResponsesWithoutABodyLeaveTheConnectionUsable(t *testing.T) {
	eachWay(t, func(t *testing.T, m *mesh, client *http.Client, publish func(http.HandlerFunc)) {
		publish(func(w http.ResponseWriter, r *http.Request) {
			var status int
			_, _ = fmt.Sscanf(r.URL.Path, "/%d", &status)
			w.Header().Set("Content-Length", "4")
			if status == http.StatusNoContent {
				w.Header().Del("Content-Length")
			}
			w.WriteHeader(status)
			_, _ = io.WriteString(w, "body")
		})
		if r := m.do(client, m.request("HEAD", urlOf("web")+"/200", nil)).wantBody(""); r.ContentLength != 4 {
			t.Errorf("HEAD declares %d bytes", r.ContentLength)
		}
		for _, status := range []int{204, 304} {
			if r := m.do(client, m.request("GET", fmt.Sprint(urlOf("web"), "/", status), nil)); r.StatusCode != status || r.body != "" {
				t.Errorf("got %d %q, want %d", r.StatusCode, r.body, status)
			}
		}
		m.do(client, m.request("GET", urlOf("web")+"/200", nil)).wantBody("body")
		if n := m.edge.metric("tunnels_opened_total", ""); n != 1 {
			t.Errorf("%v tunnels were opened", n)
		}
	})
}

func TestEachPieceArrivesWhenItIsWritten(t *testing.T) {
	eachWay(t, func(t *testing.T, m *mesh, client *http.Client, publish func(http.HandlerFunc)) {
		publish(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", "text/event-stream")
			flush(w, "")
			for i := range 3 {
				time.Sleep(ages)
				flush(w, fmt.Sprintf("data: %d\n\n", i))
			}
		})
		began := time.Now()
		response := must(client.Do(m.request("GET", urlOf("web"), nil)))
		defer response.Body.Close()
		for i := range 3 {
			if late := time.Since(began) - time.Duration(i)*ages; late > time.Second {
				t.Errorf("piece %d came %s late", i, late)
			}
			wantText(t, response.Body, fmt.Sprintf("data: %d\n\n", i))
		}
	})
}

func TestFullDuplexWithTrailersBothWays(t *testing.T) {
	eachWay(t, func(t *testing.T, m *mesh, client *http.Client, publish func(http.HandlerFunc)) {
		publish(func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Trailer", "X-Declared")
			echoBody(w, r)
			w.Header().Set("X-Declared", r.Trailer.Get("X-Sum"))
			w.Header().Set(http.TrailerPrefix+"X-Sudden", "yes")
			w.Header().Set(http.TrailerPrefix+"X-Sandmesh-Error", "forged")
		})
		body, send := io.Pipe()
		r := m.request("POST", urlOf("web"), body)
		r.Trailer = http.Header{"X-Sum": {"42"}}
		go func() { _, _ = io.WriteString(send, "first") }()
		response := must(client.Do(r))
		wantText(t, response.Body, "first")
		time.Sleep(ages)
		must(io.WriteString(send, "second"))
		wantText(t, response.Body, "second")
		send.Close()
		m.read(response, nil).wantBody("")
		if got := fmt.Sprint(response.Trailer); got != "map[X-Declared:[42] X-Sudden:[yes]]" {
			t.Errorf("the trailers are %s", got)
		}
	})
}

func TestLargeBodiesCrossIntact(t *testing.T) {
	m := onLoopback(t)
	data := make([]byte, 3<<20+17)
	must(rand.NewChaCha8([32]byte{}).Read(data))
	app := func(w http.ResponseWriter, r *http.Request) {
		got, _ := io.ReadAll(r.Body)
		if r.ContentLength >= 0 {
			w.Header().Set("Content-Length", fmt.Sprint(len(got)))
		}
		_, _ = w.Write(got)
	}
	secure := httptest.NewTLSServer(http.HandlerFunc(app))
	defer secure.Close()
	for protocol, port := range map[string]uint16{
		"http": m.worker.serve(app), "h2c": m.worker.serve(app), "https": netip.MustParseAddrPort(secure.Listener.Addr().String()).Port(),
	} {
		m.publish(protocol, 0, row{"ports": ports(port, `"protocol": "`+protocol+`"`)})
		for _, client := range []*http.Client{m.client, m.client2} {
			for _, body := range []io.Reader{bytes.NewReader(data), io.MultiReader(bytes.NewReader(data))} { // with a length, and without
				if r := m.do(client, m.request("POST", urlOf(protocol), body)); sha256.Sum256([]byte(r.body)) != sha256.Sum256(data) {
					t.Errorf("%s to %s: %d of %d bytes came back, or other ones", r.Proto, protocol, len(r.body), len(data))
				}
			}
		}
	}
}

func TestExpectGetsExactlyOneContinue(t *testing.T) {
	eachWay(t, func(t *testing.T, m *mesh, client *http.Client, publish func(http.HandlerFunc)) {
		publish(func(w http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body)
			w.Header().Set("Link", "</style.css>")
			w.WriteHeader(http.StatusEarlyHints)
			_, _ = w.Write(body)
		})
		var interim []string
		ctx := httptrace.WithClientTrace(t.Context(), &httptrace.ClientTrace{Got1xxResponse: func(status int, h textproto.MIMEHeader) error {
			interim = append(interim, fmt.Sprint(status, h["Link"]))
			return nil
		}})
		began := time.Now()
		m.do(client, m.request("POST", urlOf("web"), strings.NewReader("upload"), "Expect", "100-continue").WithContext(ctx)).wantBody("upload")
		if got := fmt.Sprint(interim); got != "[100 [] 103 [</style.css>]]" || time.Since(began) > time.Second {
			t.Errorf("the interim responses were %s, after %s", got, time.Since(began))
		}
	})
}

func TestAnAppCanRefuseAnUploadBeforeItIsSent(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", m.worker.serve(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusRequestEntityTooLarge) }))
		_, in := m.send("web", "POST / HTTP/1.1\nHost: HOST\nContent-Length: 1000000000\nExpect: 100-continue\n\n")
		if r := m.read(http.ReadResponse(in, nil)); r.StatusCode != http.StatusRequestEntityTooLarge || !r.Close {
			t.Errorf("got %d, closing: %t", r.StatusCode, r.Close)
		}
	})
}

func TestAClientThatLeavesClosesTheAppsRequest(t *testing.T) {
	eachWay(t, func(t *testing.T, m *mesh, client *http.Client, publish func(http.HandlerFunc)) {
		var open atomic.Int32
		publish(func(w http.ResponseWriter, r *http.Request) {
			open.Add(1)
			defer open.Add(-1)
			if r.URL.Path == "/begun" {
				flush(w, "x")
			}
			<-r.Context().Done()
		})
		for _, path := range []string{"/unanswered", "/begun"} {
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			if response, err := client.Do(m.request("GET", urlOf("web")+path, nil).WithContext(ctx)); err == nil {
				if open.Load() != 1 {
					t.Error("the app has no request")
				}
				_, _ = io.ReadAll(response.Body)
				response.Body.Close()
			}
			cancel()
			time.Sleep(time.Second)
			if open.Load() != 0 || m.edge.Status().Streams != 0 {
				t.Errorf("%s: the request goes on", path)
			}
		}
	})
}

func TestHundredsOfLongStreamsShareAConnection(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		l, port := m.listen(m.worker.net, loopback, 0)
		m.worker.serveOn(l, &http.Server{HTTP2: &http.HTTP2Config{MaxConcurrentStreams: 100}, Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			flush(w, "x")
			if r.URL.Path == "/long" {
				<-r.Context().Done()
			}
		})})
		m.publish("web", 0, row{"ports": ports(port, `"protocol": "h2c"`)})
		for range 300 {
			defer must(m.client2.Do(m.request("GET", urlOf("web")+"/long", nil))).Body.Close()
		}
		m.do(m.client2, m.request("GET", urlOf("web"), nil)).wantBody("x")
		if s := m.edge.Status(); s.Connections != 1 || s.Streams < 300 {
			t.Errorf("the status is %+v", s)
		}
	})
}

func TestAnAppThatDiesInABodyNeverLooksLikeASuccess(t *testing.T) {
	eachWay(t, func(t *testing.T, m *mesh, client *http.Client, publish func(http.HandlerFunc)) {
		publish(func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/declared" {
				w.Header().Set("Content-Length", "100")
			}
			flush(w, "half")
			time.Sleep(time.Second)
			panic(http.ErrAbortHandler)
		})
		for _, path := range []string{"/declared", "/chunked"} {
			response := must(client.Do(m.request("GET", urlOf("web")+path, nil)))
			if body, err := io.ReadAll(response.Body); err == nil || string(body) != "half" {
				t.Errorf("%s: read %q, %v", path, body, err)
			}
			response.Body.Close()
		}
	})
}

func TestTheNextRequestSucceedsAfterTheAppClosesAnIdleConnection(t *testing.T) {
	for _, idle := range []time.Duration{100 * time.Millisecond, 5 * time.Second} {
		simulate(t, func(t *testing.T, m *mesh) {
			m.delay(20 * time.Millisecond)
			var posts atomic.Int32
			l, port := m.listen(m.worker.net, loopback, 0)
			m.worker.serveOn(l, &http.Server{IdleTimeout: idle, Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				if r.Method == http.MethodPost {
					posts.Add(1)
				}
				says("hi")(w, r)
			})})
			m.publish("web", port)
			// Before the app's close, across it on the wire, and after it.
			for _, wait := range []time.Duration{idle - 70*time.Millisecond, idle - 30*time.Millisecond, idle + 10*time.Millisecond} {
				m.get(urlOf("web")).wantBody("hi")
				time.Sleep(wait)
				m.get(urlOf("web")).wantBody("hi")
				time.Sleep(wait)
				m.post(urlOf("web"), "body").wantBody("hi")
			}
			if posts.Load() != 3 {
				t.Errorf("the app got %d of 3 POSTs", posts.Load())
			}
		})
	}
}

func TestOccasionalPostsDoNotPileUpConnections(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", m.worker.serve(echoBody))
		for range 5 {
			m.post(urlOf("web"), "body").wantBody("body")
			time.Sleep(time.Second)
		}
		if n := m.worker.Status().Tunnels; n != 1 {
			t.Errorf("the app has %d connections", n)
		}
	})
}

func TestAPostThatMayHaveReachedTheAppIsNotSentAgain(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		var posts atomic.Int32
		m.publish("web", m.worker.serve(func(_ http.ResponseWriter, r *http.Request) {
			if r.Method == http.MethodPost {
				posts.Add(1)
				panic(http.ErrAbortHandler)
			}
		}))
		m.get(urlOf("web")).wantBody("")
		m.post(urlOf("web"), "pay").wantError(502, "app_failed")
		if posts.Load() != 1 {
			t.Errorf("the app got the POST %d times", posts.Load())
		}
	})
}

func TestRedirectsToInsideNamesBecomePublic(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		port := m.worker.serve(func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Location", strings.ReplaceAll(r.Header.Get("To"), "HOST", r.Host))
			w.WriteHeader(http.StatusFound)
		})
		m.publish("web", 0, row{"ports": ports(port, `"host": "inside:{port}"`)})
		for to, want := range map[string]string{
			"http://HOST/a%2Fb?c#d":                     urlOf("web") + "/a%2Fb?c#d",
			"//inside:80":                               urlOf("web") + "/",
			fmt.Sprintf("http://127.0.0.1:%d/x", port):  urlOf("web") + "/x",
			fmt.Sprintf("http://localhost:%d?x", port):  urlOf("web") + "?x",
			fmt.Sprintf("http://localhost:%d/", port+1): fmt.Sprintf("http://localhost:%d/", port+1),
			"https://login.test/?back=http://HOST/":     "https://login.test/?back=http://inside:80/",
			"/relative":                                 "/relative",
		} {
			m.get(urlOf("web"), "To", to).wantHeader("Location", want)
		}
	})
}

func TestADevServerOnIPv6LoopbackIsReached(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		l, port := m.listen(m.worker.net, netip.IPv6Loopback(), 0)
		m.worker.serveOn(l, &http.Server{Handler: says("six")})
		m.publish("web", port)
		m.get(urlOf("web")).wantBody("six")
	})
}

func TestForwardingHeadersCountOnlyFromTrustedProxies(t *testing.T) {
	claims := []string{
		"X-Forwarded-For", "198.51.100.7", "X-Forwarded-Host", "front.test, other.test", "X-Forwarded-Proto", "http",
		"X-Request-Id", "theirs", "Forwarded", "for=198.51.100.7", "X_forwarded_for", "198.51.100.7", "X-Sandmesh-Edge", "forged",
	}
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", m.worker.serve(showsHeader))
		check := func(want map[string]string) {
			t.Helper()
			for name, value := range want {
				m.get(urlOf("web")+"/"+name, claims...).wantBody(value)
			}
		}
		check(map[string]string{
			"Host": hostOf("web"), "X-Forwarded-For": "10.0.0.1", "X-Forwarded-Host": hostOf("web"), "X-Forwarded-Proto": "https",
			"Forwarded": "", "X_forwarded_for": "", "X-Sandmesh-Edge": "e1",
		})
		if r := m.get(urlOf("web")+"/X-Request-Id", claims...); r.body == "theirs" || r.body != r.Header.Get("X-Request-Id") {
			t.Errorf("the app got the id %q and the client %q", r.body, r.Header.Get("X-Request-Id"))
		}
		// Naming a header as hop-by-hop does not remove the edge's own.
		m.get(urlOf("web")+"/X-Forwarded-For", "Connection", "X-Forwarded-For").wantBody("10.0.0.1")

		m.edge = m.startEdge(trusting("10.0.0.1/32"))
		m.client.CloseIdleConnections()
		check(map[string]string{
			"Host": hostOf("web"), "X-Forwarded-For": "198.51.100.7, 10.0.0.1", "X-Forwarded-Host": "front.test",
			"X-Forwarded-Proto": "http", "X-Request-Id": "theirs",
		})
	})
}

func trusting(prefix string) option {
	return func(_ *mesh, cfg *edge.Config) { cfg.TrustedProxies = []netip.Prefix{netip.MustParsePrefix(prefix)} }
}

func TestATrustedProxyMaySpeakThePROXYProtocol(t *testing.T) {
	const (
		v1 = "PROXY TCP4 198.51.100.7 10.0.0.3 4000 443\r\n"
		v2 = "\r\n\r\n\x00\r\nQUIT\n\x21\x11\x00\x0c\xc6\x33\x64\x07\x0a\x00\x00\x03\x0f\xa0\x01\xbb"
	)
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", m.worker.serve(showsHeader))
		ask := func(header string) (*http.Response, error) {
			transport := &http.Transport{DisableKeepAlives: true, DialTLSContext: func(ctx context.Context, kind, addr string) (net.Conn, error) {
				conn := must(m.dialEdge(ctx, kind, addr))
				must(io.WriteString(conn, header))
				return tls.Client(conn, m.clientTLS(hostOf("web"))), nil
			}}
			// The proxy's client is not trusted, so its own claim is dropped.
			return transport.RoundTrip(m.request("GET", urlOf("web")+"/X-Forwarded-For", nil, "X-Forwarded-For", "203.0.113.1"))
		}
		if _, err := ask(v1); err == nil {
			t.Error("a stranger's PROXY header was taken")
		}
		m.edge = m.startEdge(trusting("10.0.0.0/24"))
		m.read(ask(v1)).wantBody("198.51.100.7")
		m.read(ask(v2)).wantBody("198.51.100.7")
		if _, err := ask("PROXY nonsense\r\n"); err == nil || m.edge.metric("dropped_connections_total", "bad_proxy_header") != 1 {
			t.Errorf("a bad header gave %v", err)
		}
	})
}

func TestPipelinedAndOldRequestsAreServed(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", m.worker.serve(func(w http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body)
			time.Sleep(time.Second)
			flush(w, r.RequestURI+string(body))
		}))
		_, in := m.send("web", "POST /1 HTTP/1.1\nHost: HOST\nContent-Length: 2\n\nhi\n"+
			"POST /2 HTTP/1.1\nHost: HOST\nTransfer-Encoding: chunked\n\n2\nho\n0\n\n"+"GET /3 HTTP/1.0\nHost: HOST\n\n")
		for _, want := range []string{"/1hi", "/2ho", "/3"} {
			m.read(http.ReadResponse(in, nil)).wantBody(want)
		}
		wantEnd(t, in)
	})
}

func wantEnd(t *testing.T, in *bufio.Reader) {
	t.Helper()
	if rest, err := io.ReadAll(in); err != nil || len(rest) > 0 {
		t.Errorf("read %q, %v; want a clean end", rest, err)
	}
}

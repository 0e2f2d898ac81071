package edge_test

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
)

// framed is an h2c app that answers each request with the header blocks for its
// path, each given as name, value, name, value. The last ends the stream.
func framed(answers map[string][][]string, settings ...http2.Setting) func(net.Conn) {
	return func(conn net.Conn) {
		var block bytes.Buffer
		framer, encoder := http2.NewFramer(conn, conn), hpack.NewEncoder(&block)
		framer.ReadMetaHeaders = hpack.NewDecoder(4096, nil)
		_, err := io.ReadFull(conn, make([]byte, len(http2.ClientPreface)))
		for first := true; err == nil; {
			var frame http2.Frame
			frame, err = framer.ReadFrame()
			request, ok := frame.(*http2.MetaHeadersFrame)
			if !ok {
				continue
			}
			if first { // so late that they cannot hold back this request
				_, first = framer.WriteSettings(settings...), false // the next read fails too
			}
			blocks := answers[request.PseudoValue("path")]
			for i, fields := range blocks {
				block.Reset()
				for pair := range slices.Chunk(fields, 2) {
					_ = encoder.WriteField(hpack.HeaderField{Name: pair[0], Value: pair[1]}) // a buffer takes all
				}
				err = framer.WriteHeaders(http2.HeadersFrameParam{
					StreamID: request.StreamID, BlockFragment: block.Bytes(), EndHeaders: true, EndStream: i == len(blocks)-1,
				})
				time.Sleep(time.Millisecond)
			}
		}
	}
}

func h2cPort(app uint16) row { return row{"ports": ports(app, `"protocol": "h2c"`)} }

func TestAnH2CAppCannotUpsetTheFramingOfHTTP1(t *testing.T) {
	done := []string{":status", "200"}
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", 0, h2cPort(m.worker.serveConns(framed(map[string][][]string{
			"/switch":  {{":status", "101", "upgrade", "websocket"}, done},
			"/endless": append(slices.Repeat([][]string{{":status", "102"}}, 100), done),
			"/hint":    {{":status", "103", "link", "</a>", "content-length", "5", "transfer-encoding", "chunked"}, done},
			"/empty":   {{":status", "204", "content-length", "5"}},
		}))))
		_, in := m.send("web", "GET /hint HTTP/1.1\nHost: HOST\n\nGET /empty HTTP/1.1\nHost: HOST\n\n"+
			"GET /switch HTTP/1.1\nHost: HOST\n\nGET /endless HTTP/1.1\nHost: HOST\n\n")
		wantText(t, in, "HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n")
		m.read(http.ReadResponse(in, nil)).wantBody("")
		m.read(http.ReadResponse(in, nil)).wantError(http.StatusNoContent, "").wantHeader("Content-Length")
		m.read(http.ReadResponse(in, nil)).wantError(502, "app_failed")
		response := must(http.ReadResponse(in, nil))
		for response.StatusCode == http.StatusProcessing {
			response = must(http.ReadResponse(in, nil))
		}
		m.read(response, nil).wantError(502, "app_failed")
	})
}

func TestAnH2CAppThatTakesNoMoreStreamsDoesNotPileUpTunnels(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		app := framed(map[string][][]string{"/": {{":status", "200"}}}, http2.Setting{ID: http2.SettingMaxConcurrentStreams, Val: 0})
		m.publish("web", 0, h2cPort(m.worker.serveConns(app)))
		for range 10 {
			m.get(urlOf("web")).wantBody("")
		}
		time.Sleep(time.Second)
		if m.worker.Status().Tunnels > 1 {
			t.Errorf("the app has %d connections", m.worker.Status().Tunnels)
		}
	})
}

func TestTrailersFollowABodyOfKnownLength(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		app := func(w http.ResponseWriter, r *http.Request) {
			body, err := io.ReadAll(r.Body)
			fmt.Fprintf(w, "%s %s %v", body, r.Trailer.Get("X-Sum"), err)
		}
		m.publish("http", m.worker.serve(app))
		m.publish("h2c", 0, h2cPort(m.worker.serve(app)))
		for _, id := range []string{"http", "h2c"} {
			r := m.request("POST", urlOf(id), strings.NewReader("body"))
			r.Trailer = http.Header{"X-Sum": {"42"}}
			m.do(m.client2, r).wantBody("body 42 <nil>")
		}
	})
}

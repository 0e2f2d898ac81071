package chain

import (
	"bufio"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
)

// deaf takes any request.
type deaf struct{ net.Conn }

func (deaf) Write(p []byte) (int, error) { return len(p), nil }

func TestOnlyTheRightAnswerPasses(t *testing.T) {
	var sent strings.Builder
	if err := answer(bufio.NewReader(strings.NewReader("GET /300000 HTTP/1.1\r\n\r\n")), &sent); err != nil {
		t.Fatal(err)
	}
	get := func(from io.Reader) error {
		return Get(&client1{Conn: deaf{}, in: bufio.NewReader(from)}, 0, 300_000)
	}
	right, last := sent.String(), sent.Len()-1
	var received atomic.Int64
	if err := get(counted{strings.NewReader(right), &received}); err != nil || received.Load() != int64(len(right)) {
		t.Errorf("%d of %d bytes were counted: %v", received.Load(), len(right), err)
	}
	for fault, got := range map[string]string{
		"another status":    strings.Replace(right, "200 OK", "502 Bad Gateway", 1),
		"another length":    strings.Replace(right, "300000", "300001", 1),
		"a wrong last byte": right[:last] + string([]byte{^right[last]}),
		"a lost last byte":  right[:last],
	} {
		if get(strings.NewReader(got)) == nil {
			t.Errorf("an answer with %s passed", fault)
		}
	}
}

func TestTheAppChecksAnUploadAndClosesWhenAsked(t *testing.T) {
	const post = "POST /100 HTTP/1.1\r\ncontent-length: 3\r\n\r\n"
	for request, goesOn := range map[string]bool{
		post + string(pattern()[:3]):        true,
		post + string(pattern()[1:4]):       false,
		"GET /closing/100 HTTP/1.1\r\n\r\n": false,
	} {
		if err := answer(bufio.NewReader(strings.NewReader(request)), io.Discard); (err == nil) != goesOn {
			t.Errorf("%q gave %v", request, err)
		}
	}
}

func TestStreamsShareAConnectionAndEachIsChecked(t *testing.T) {
	const wrong = 77 // the size whose body begins in the wrong place
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		size, _ := strconv.Atoi(r.URL.Path[1:])
		_, _ = io.Copy(io.Discard, r.Body)
		if size == wrong {
			_, _ = w.Write(pattern()[1 : size+1])
		} else {
			_, _ = w.Write(pattern()[:size])
		}
	}))
	server.Config.Protocols = new(http.Protocols)
	server.Config.Protocols.SetUnencryptedHTTP2(true)
	server.Start()
	defer server.Close()
	conn, err := net.Dial("tcp", server.Listener.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	client, err := newClient2(conn)
	requests := []Request{{Size: 300_000}, {Size: 100, Browser: true}, {Size: 100, Upload: 1 << 10}}
	for _, r := range requests {
		err = errors.Join(err, client.Send(r))
	}
	for range requests {
		_, failure := client.Receive()
		err = errors.Join(err, failure)
	}
	if err != nil || Get(client, 0, wrong) == nil {
		t.Errorf("the right answers gave %v, or the wrong one passed", err)
	}
}

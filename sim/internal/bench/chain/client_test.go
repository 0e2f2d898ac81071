package chain

import (
	"bufio"
	"io"
	"net"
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
		return (&client1{Conn: deaf{}, in: bufio.NewReader(from)}).Get(0, 300_000)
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

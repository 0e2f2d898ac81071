package httpmsg

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net/http/httputil"
	"strings"
	"testing"
)

func TestFieldsKeepTheirSpellingAndOrder(t *testing.T) {
	h, err := ParseFields(nil, "SOAPAction: a\r\ncontent-LENGTH: 7\r\nConnection: x-hop, close\r\nX-MyAPP-ID:\t1 \r\nX-Hop: b\nTE: trailers\r\nx-myapp-id: 2\r\nA: b\r\n c\r\n\r\n", Strict)
	if err != nil {
		t.Fatal(err)
	}
	h.StripHopByHop()
	h.Set("X-MYAPP-ID", "3")
	if got, want := string(AppendFields(nil, h, 5)), "SOAPAction: a\r\ncontent-LENGTH: 5\r\nX-MyAPP-ID: 3\r\nA: b c\r\n"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestLenienceNeverReachesTheFraming(t *testing.T) {
	for block, want := range map[string]string{
		"A : b\n\n":                       "[{A b}]",
		"no colon\nA: b\n\n":              "[{A b}]",
		"A(: b\n\n":                       "[]",
		"A: b\rC: d\n\n":                  "",
		"Content-Length: 1\n 2\n\n":       "",
		" Transfer-Encoding: chunked\n\n": "",
		"Content-Length: 1\x01\n\n":       "",
	} {
		if _, err := ParseFields(nil, block, Strict); err == nil {
			t.Errorf("Strict takes %q", block)
		}
		if h, err := ParseFields(nil, block, Lenient); (err != nil) != (want == "") || err == nil && fmt.Sprint(h) != want {
			t.Errorf("Lenient reads %q as %v, %v", block, h, err)
		}
	}
}

// FuzzFields checks that what was parsed reads the same once it has been written again.
func FuzzFields(f *testing.F) {
	f.Add("A: b\r\n c\nD : e\r\nnonsense\r\n\r\n", true)
	f.Add("Host: a\r\nX:\r\n\r\n", false)
	f.Fuzz(func(t *testing.T, block string, lenient bool) {
		h, err := ParseFields(nil, block, Syntax(lenient))
		if err != nil {
			return
		}
		var text []byte
		for _, f := range h {
			text = AppendField(text, f.Name, f.Value)
		}
		text = append(text, "\r\n"...)
		again, err := ParseFields(nil, string(text), Strict)
		if err != nil || fmt.Sprintf("%q", again) != fmt.Sprintf("%q", h) || HeadEnd(text, 0) != len(text) {
			t.Fatalf("%q became %q, %v", h, again, err)
		}
	})
}

// dechunk feeds a Dechunker pieces of the given size, and returns the data and what follows the last chunk.
func dechunk(text string, piece int, syntax Syntax) (data, rest string, err error) {
	d := Dechunker{Syntax: syntax}
	for text != "" {
		buf := text[:min(piece, len(text))]
		used, err := d.Skip([]byte(buf))
		if errors.Is(err, io.EOF) {
			return data, text[used:], nil
		} else if err != nil {
			return "", "", err
		}
		n := int(min(d.Left, int64(len(buf)-used)))
		d.Left -= int64(n)
		data, text = data+buf[used:used+n], text[used+n:]
	}
	return "", "", io.ErrUnexpectedEOF
}

func TestChunksThatTwoReadersCouldTakeDifferently(t *testing.T) {
	for text, lenient := range map[string]bool{
		"2\nok\n0\n":                              true,
		"2;a\nb\r\n0\r\n":                         false,
		"2 ;a\r\nok\r\n0\r\n":                     true,
		"00000000000000002\r\nok\r\n0\r\n":        true,
		"2\r\nokay\r\n0\r\n":                      false,
		"2;a\rb\r\nok\r\n0\r\n":                   false,
		"+2\r\nok\r\n0\r\n":                       false,
		"0x2\r\nok\r\n0\r\n":                      false,
		"\r\n0\r\n":                               false,
		"8000000000000002\r\nok\r\n0\r\n":         false,
		"10000000000000002\r\nok\r\n0\r\n":        false,
		"0;" + strings.Repeat("a", 5000) + "\r\n": false,
	} {
		if _, _, err := dechunk(text, 1, Strict); !errors.Is(err, ErrBadChunk) {
			t.Errorf("Strict gives %v for %.40q", err, text)
		}
		if data, _, err := dechunk(text, 1, Lenient); (err == nil && data == "ok") != lenient {
			t.Errorf("Lenient gives %q, %v for %.40q", data, err, text)
		}
	}
}

// FuzzDechunker checks that chunks that are taken are the same for net/http, in whatever pieces they come.
func FuzzDechunker(f *testing.F) {
	f.Add("2;a=b\r\nok\r\nA \r\n0123456789\r\n0\r\nT: v\r\n\r\n", uint8(2))
	f.Fuzz(func(t *testing.T, text string, piece uint8) {
		data, rest, err := dechunk(text, 1+int(piece), Strict)
		if err != nil {
			return
		}
		in := bufio.NewReader(strings.NewReader(text))
		theirs, err := io.ReadAll(httputil.NewChunkedReader(in))
		if err != nil && strings.Contains(err.Error(), "too much non-data") {
			return
		}
		if theirRest, _ := io.ReadAll(in); err != nil || string(theirs) != data || string(theirRest) != rest {
			t.Fatalf("we read %q and then %q; net/http %q and then %q, %v", data, rest, theirs, theirRest, err)
		}
	})
}

type watcher []error

func (w *watcher) Cancel(cause error) { *w = append(*w, cause) }

func TestAClientsGoingIsToldOnceAndNotToTheNextRequest(t *testing.T) {
	var (
		r           Request
		early, late watcher
	)
	r.Watch(&early)
	ctx := r.Context()
	r.SetGone(ErrClientGone)
	r.SetGone(ErrAborted)
	r.Watch(&late)
	if len(early) != 1 || len(late) != 1 || ctx.Err() == nil || !errors.Is(r.Gone(), ErrClientGone) {
		t.Errorf("the watchers heard %v and %v, and the context %v", early, late, ctx.Err())
	}
	r.Reset()
	ctx = r.Context()
	if r.Gone() != nil || ctx.Err() != nil {
		t.Error("the next request's client has gone")
	}
	r.Reset()
	if ctx.Err() == nil {
		t.Error("the context outlives its request")
	}
}

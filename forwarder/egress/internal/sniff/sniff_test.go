package sniff

import (
	"bytes"
	"crypto/tls"
	"errors"
	"net"
	"slices"
	"strings"
	"testing"
)

// recorder keeps the first flight of a TLS client.
type recorder struct {
	net.Conn
	sent []byte
}

func (r *recorder) Write(p []byte) (int, error) {
	r.sent = append(r.sent, p...)
	return len(p), nil
}

func (r *recorder) Read([]byte) (int, error) { return 0, errors.New("no server") }

// hello has an ML-KEM key, as Go's has by default, and so needs two packets.
func hello(name string) []byte {
	r := new(recorder)
	_ = tls.Client(r, &tls.Config{ServerName: name, InsecureSkipVerify: true}).Handshake()
	return r.sent[:recordHeader+int(r.sent[3])<<8+int(r.sent[4])]
}

func inRecordsOf(size int, record []byte) (records []byte) {
	for part := range slices.Chunk(record[recordHeader:], size) {
		records = append(append(records, recordHandshake, 3, 1, byte(len(part)>>8), byte(len(part))), part...)
	}
	return records
}

func named(p Protocol, name string) Opening { return Opening{State: Complete, Protocol: p, Name: name} }

// twoNames turns the extension that follows the server name into a second one.
func twoNames() []byte {
	sent := hello("a.test")
	next := bytes.Index(sent, []byte("a.test")) + len("a.test")
	sent[next], sent[next+1] = 0, serverName
	return sent
}

var openings = map[string]struct {
	sent string
	want Opening
}{
	"a hello":                 {string(hello("a.test")), named(TLS, "a.test")},
	"a hello in tiny records": {string(inRecordsOf(3, hello("a.test"))), named(TLS, "a.test")},
	"a hello with no name":    {string(hello("")), named(TLS, "")},
	"a hello with a NUL":      {string(hello("b.test\x00.a.test")), named(TLS, "b.test\x00.a.test")},
	"a hello with two names":  {string(twoNames()), malformed(TLS)},
	"a hello after a warning": {"\x15\x03\x01\x00\x02\x01\x5a" + string(hello("a.test")), malformed(TLS)},
	"a hello that never ends": {strings.Repeat("\x16\x03\x01\x00\x00", MaxOpening/5+1)[:MaxOpening], malformed(TLS)},

	"a request":               {"GET / HTTP/1.1\r\nAccept: */*\r\nhOST:  a.test:8080 \r\n\r\n", named(HTTP, "a.test")},
	"a sloppy request":        {"\r\n\r\nget\t/  http/1.1\nHost : a.test\n\n", named(HTTP, "a.test")},
	"an unknown method":       {"PROPFIND / HTTP/1.1\r\nHost: a.test\r\n\r\n", named(HTTP, "a.test")},
	"no host":                 {"GET / HTTP/1.0\r\n\r\n", named(HTTP, "")},
	"an address":              {"GET / HTTP/1.1\r\nHost: [2001:db8::1]\r\n\r\n", named(HTTP, "")},
	"a URL in the query":      {"GET /?to=http://b.test/ HTTP/1.1\r\nHost: a.test\r\n\r\n", named(HTTP, "a.test")},
	"an absolute target":      {"GET http://a.test:80/x HTTP/1.1\r\nHost: a.test\r\n\r\n", named(HTTP, "a.test")},
	"a target of its own":     {"GET http://b.test/ HTTP/1.1\r\nHost: a.test\r\n\r\n", malformed(HTTP)},
	"a name as the user":      {"GET http://a.test:80@b.test/ HTTP/1.0\r\n\r\n", named(HTTP, "a.test:80@b.test")},
	"two hosts":               {"GET / HTTP/1.1\r\nHost: a.test\r\nHost: b.test\r\n\r\n", malformed(HTTP)},
	"a folded host":           {"GET / HTTP/1.1\r\nHost: a.test\r\n .b.test\r\n\r\n", malformed(HTTP)},
	"a host behind a bare CR": {"GET / HTTP/1.1\r\nX: y\rHost: b.test\r\n\r\n", malformed(HTTP)},
	"a padded head":           {("GET / HTTP/1.1\r\nX: " + strings.Repeat("y", MaxOpening))[:MaxOpening], malformed(HTTP)},
	"padding before the head": {strings.Repeat("\r\n", MaxOpening/2), malformed(HTTP)},

	"SSH":                    {"SSH-2.0-OpenSSH_9.2\r\n", other},
	"PostgreSQL":             {"\x00\x00\x00\x08\x04\xd2\x16\x2f", other},
	"Redis":                  {"GET key\r\n", other},
	"a word with no newline": {"ping", Opening{State: Undecided}},
}

func TestOpenings(t *testing.T) {
	for name, c := range openings {
		if got := Read([]byte(c.sent), false); got != c.want {
			t.Errorf("%s: got %+v, want %+v", name, got, c.want)
		}
	}
}

func TestNoByteOfAHelloOrARequestPassesBeforeItsName(t *testing.T) {
	for _, name := range []string{"a hello", "a request", "two hosts"} {
		sent := []byte(openings[name].sent)
		for n := range sent {
			if got := Read(sent[:n], false); got.State != Incomplete {
				t.Fatalf("%s: %d of %d bytes are %+v", name, n, len(sent), got)
			}
		}
		if got := Read(sent[:len(sent)-1], true); !got.Malformed {
			t.Errorf("%s, cut short: got %+v", name, got)
		}
	}
}

// However the bytes are split, the first complete result is the only one.
func FuzzRead(f *testing.F) {
	for _, c := range openings {
		f.Add([]byte(c.sent), uint(len(c.sent)/2))
	}
	f.Fuzz(func(t *testing.T, sent []byte, split uint) {
		sent = sent[:min(len(sent), MaxOpening)]
		part, whole := Read(sent[:split%uint(len(sent)+1)], false), Read(sent, true)
		if whole.State != Complete || part.State == Complete && part != whole {
			t.Errorf("a part is %+v, and the whole %+v", part, whole)
		}
	})
}

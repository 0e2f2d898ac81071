package edge_test

import (
	"bufio"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http/httputil"
	"slices"
	"strconv"
	"strings"
	"testing"
)

// A message is an HTTP/1.1 request or response as one side reads it off the wire.
type message struct {
	line    string
	fields  []string // "Name: value", in their order and spelling
	body    string
	trailer []string
}

// readMessage parses by itself, because net/http would hide spelling and order.
func readMessage(in *bufio.Reader, bodiless bool) (m message, err error) {
	if m.line, err = in.ReadString('\n'); err != nil {
		return m, err
	}
	m.fields = readFields(in)
	var body io.Reader = strings.NewReader("")
	var chunked bool
	for _, field := range m.fields {
		switch name, value, _ := strings.Cut(strings.ToLower(field), ": "); {
		case bodiless:
		case name == "content-length":
			body = io.LimitReader(in, must(strconv.ParseInt(value, 10, 64)))
		case name == "transfer-encoding":
			body, chunked = httputil.NewChunkedReader(in), true
		}
	}
	all, err := io.ReadAll(body)
	m.body = string(all)
	if chunked {
		m.trailer = readFields(in)
	}
	return m, err
}

func readFields(in *bufio.Reader) (fields []string) {
	for {
		line, _ := in.ReadString('\n') // a line that is cut short shows in the comparison
		name, value, ok := strings.Cut(line, ":")
		if !ok {
			return fields
		}
		fields = append(fields, name+": "+strings.Trim(value, " \t\r\n"))
	}
}

// endToEnd spells a message without the changes that docs/reference/edge.md lists: the fields for one hop, and those that the edge adds.
func (m message) endToEnd() string {
	fields := slices.DeleteFunc(slices.Clone(m.fields), func(field string) bool {
		name, _, _ := strings.Cut(strings.ToLower(field), ":")
		return slices.Contains([]string{
			"connection", "keep-alive", "transfer-encoding",
			"x-forwarded-for", "x-forwarded-proto", "x-forwarded-host", "x-request-id", "x-sandmesh-edge",
		}, name)
	})
	return fmt.Sprintf("%q\n%q\n%q\n%q", m.line, fields, m.body, m.trailer)
}

// An oddity makes messages that are unusual, but that clients and servers take.
type oddity struct{ *rand.Rand }

func (o oddity) oneOf(choices ...string) string { return choices[o.IntN(len(choices))] }

func (o oddity) text(alphabet string, most int) string {
	text := make([]byte, o.IntN(most+1))
	for i := range text {
		text[i] = alphabet[o.IntN(len(alphabet))]
	}
	return string(text)
}

func (o oddity) respell(name string) string {
	return o.oneOf(name, strings.ToLower(name), strings.ToUpper(name))
}

func (o oddity) fields(known ...string) (fields []string) {
	for range o.IntN(8) {
		name := o.respell(o.oneOf(known...))
		if o.IntN(2) == 0 {
			name = "Q" + o.text("aZ09-_.!#$%&'*+^`|~", 12)
		}
		value := o.text("aZ0 \t,=\"\\:/%<(\x80\xe9\xff", []int{0, 10, 60, 3000}[o.IntN(4)])
		fields = append(fields, name+":"+o.oneOf("", " ", "\t ")+value+o.oneOf("", " "))
	}
	return fields
}

// spell adds a body in either framing, unless there must be none, and shuffles the fields.
func (o oddity) spell(line string, fields []string, withBody bool) string {
	var body string
	if withBody && o.IntN(2) == 0 {
		body = o.text("ab\r\n0\x00", []int{0, 100, 40000}[o.IntN(3)])
		fields = append(fields, fmt.Sprintf("%s: %d", o.respell("Content-Length"), len(body)))
	} else if withBody {
		fields = append(fields, o.respell("Transfer-Encoding: chunked"))
		for range o.IntN(4) {
			chunk := "c" + o.text("ab\r\n0\x00", []int{10, 20000}[o.IntN(2)])
			body += fmt.Sprintf("%x%s\r\n%s\r\n", len(chunk), o.oneOf("", ";a=b"), chunk)
		}
		body += "0\r\n" + o.oneOf("", "x-SUM: 1\r\n", "B: 1\r\nA: 2\r\nB: 3\r\n") + "\r\n"
	}
	fields = append(fields, o.oneOf("Connection: keep-alive", "Keep-Alive: timeout=30", "Date: whenever"))
	o.Shuffle(len(fields), func(i, j int) { fields[i], fields[j] = fields[j], fields[i] })
	return line + "\r\n" + strings.Join(fields, "\r\n") + "\r\n\r\n" + body
}

func (o oddity) exchange() (request, response string, bodiless bool) {
	method := o.oneOf("GET", "HEAD", "POST", "PUT", "DELETE", "OPTIONS", "PROPFIND", "m-search")
	target := "/" + o.text("aZ/.%2F?&=;+|{}\\\xc3\xbc", 30)
	fields := append(o.fields("SOAPAction", "X-MyAPP-ID", "Cookie", "Accept", "Authorization", "Referer", "User-Agent", "Range"), o.respell("Host")+": "+hostOf("web"))
	request = o.spell(method+" "+target+" HTTP/1.1", fields, method == "POST" || method == "PUT" || o.IntN(4) == 0)

	status := o.oneOf("200 OK", "200 Fine, thanks", "201 created", "204 No Content", "304 Not Modified", "302 Found", "418 \xe9", "599 Odd")
	bodiless = method == "HEAD" || status[:3] == "204" || status[:3] == "304"
	fields = o.fields("ETag", "WWW-Authenticate", "Set-Cookie", "Content-Type", "Vary", "Server", "Content-Disposition")
	if bodiless && status[:3] != "204" {
		fields = append(fields, "content-LENGTH: 12")
	}
	return request, o.spell("HTTP/1.1 "+status, fields, !bodiless), bodiless
}

func TestBothSidesSeeWhatTheyWouldWithoutTheEdge(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		seen, answers := make(chan message, 1), make(chan string, 1)
		port := m.worker.serveConns(func(conn net.Conn) {
			for in := bufio.NewReader(conn); ; {
				request, err := readMessage(in, false)
				if err != nil {
					return
				}
				seen <- request
				_, _ = io.WriteString(conn, <-answers)
			}
		})
		m.publish("web", port)
		direct := must(m.worker.net.DialContext(t.Context(), "tcp", fmt.Sprint(loopback, ":", port)))
		defer direct.Close()
		ways := []net.Conn{direct, m.dialTLS(hostOf("web"))}

		for seed := range uint64(400) {
			request, response, bodiless := oddity{rand.New(rand.NewPCG(seed, 0))}.exchange()
			var atApp, atClient [2]string
			for i, conn := range ways {
				answers <- response
				must(io.WriteString(conn, request))
				got, err := readMessage(bufio.NewReader(conn), bodiless)
				if err != nil || len(seen) == 0 {
					t.Fatalf("seed %d: %.500q got %.500s, %v", seed, request, got.endToEnd(), err)
				}
				atApp[i], atClient[i] = (<-seen).endToEnd(), got.endToEnd()
			}
			for _, saw := range [][2]string{atApp, atClient} {
				if saw[0] != saw[1] {
					t.Fatalf("seed %d: directly\n%.3000s\nand through the edge\n%.3000s", seed, saw[0], saw[1])
				}
			}
		}
	})
}

package upstream

import (
	"bytes"
	"errors"
	"fmt"
	"net/http"
	"net/textproto"
	"strconv"
	"strings"
	"time"

	"golang.org/x/net/http/httpguts"
)

// maxHead bounds a response's status line and headers, and likewise its trailers.
const maxHead = 64 << 10

var errMalformed = errors.New("its response is not valid HTTP/1.1")

// The lengths of bodies that declare none.
const (
	chunked    = -1
	untilClose = -2
)

// A head is what a response's first lines say about the rest.
type head struct {
	status    int
	length    int64 // of the body, or chunked, or untilClose
	keepAlive bool
	idleLimit time.Duration // how long the connection may then lie idle
}

// readHead parses a status line and headers. The end-to-end headers go into h.
func (r *reader) readHead(method string, h http.Header) (head, error) {
	// Another protocol's greeting may never be followed by an empty line.
	const protocol = "HTTP/1."
	for {
		got := r.buffered()
		if !strings.HasPrefix(protocol, string(got[:min(len(got), len(protocol))])) {
			return head{}, fmt.Errorf("%w: it does not begin with a status line", errMalformed)
		}
		if len(got) >= len(protocol) {
			break
		}
		if err := r.more(); err != nil {
			return head{}, err
		}
	}
	block, err := r.readBlock()
	if err != nil {
		return head{}, err
	}
	line, fields := cutLine(block)
	status, ok := parseStatusLine(line)
	if !ok {
		return head{}, fmt.Errorf("%w: bad status line", errMalformed)
	}
	if err := parseFields(fields, h); err != nil {
		return head{}, err
	}
	return frame(status, line[len(protocol)] == '0', method, h)
}

// readBlock takes the lines up to and including an empty one.
func (r *reader) readBlock() (string, error) {
	for end := 0; ; {
		got := r.buffered()
		got = got[:min(len(got), maxHead)]
		for {
			n := bytes.IndexByte(got[end:], '\n')
			if n < 0 {
				break
			}
			empty := n == 0 || (n == 1 && got[end] == '\r')
			if end += n + 1; empty {
				r.start += end
				return string(got[:end]), nil
			}
		}
		if len(got) == maxHead {
			return "", fmt.Errorf("%w: its headers exceed %d KiB", errMalformed, maxHead>>10)
		}
		if err := r.more(); err != nil {
			return "", err
		}
	}
}

func cutLine(s string) (line, rest string) {
	line, rest, _ = strings.Cut(s, "\n")
	return strings.TrimSuffix(line, "\r"), rest
}

func parseStatusLine(line string) (status int, ok bool) {
	version, rest, _ := strings.Cut(line, " ")
	code, _, _ := strings.Cut(rest, " ")
	status, err := strconv.Atoi(code)
	return status, err == nil && len(code) == 3 && status >= http.StatusContinue && (version == "HTTP/1.1" || version == "HTTP/1.0")
}

// parseFields adds the lines of a block to h. Names and values are slices of the block.
func parseFields(block string, h http.Header) error {
	values := make([]string, 0, strings.Count(block, "\n"))
	for {
		var line string
		if line, block = cutLine(block); line == "" {
			return nil
		}
		name, value, ok := strings.Cut(line, ":")
		value = strings.Trim(value, " \t")
		if !ok || !httpguts.ValidHeaderFieldName(name) || !httpguts.ValidHeaderFieldValue(value) {
			return fmt.Errorf("%w: bad header line", errMalformed)
		}
		name = textproto.CanonicalMIMEHeaderKey(name)
		if earlier := h[name]; earlier != nil {
			h[name] = append(earlier, value)
			continue
		}
		values = append(values, value)
		h[name] = values[len(values)-1 : len(values) : len(values)]
	}
}

// frame decides where a response ends. Anything that two readers could take differently is refused.
func frame(status int, http10 bool, method string, h http.Header) (head, error) {
	connection := h["Connection"]
	hd := head{status: status, length: untilClose, idleLimit: idleLimit(h["Keep-Alive"])}
	hd.keepAlive = !httpguts.HeaderValuesContainsToken(connection, "close") &&
		(!http10 || httpguts.HeaderValuesContainsToken(connection, "keep-alive"))

	lengths, codings := h["Content-Length"], h["Transfer-Encoding"]
	switch {
	case len(codings) > 0:
		if len(lengths) > 0 || http10 || len(codings) > 1 || !strings.EqualFold(codings[0], "chunked") {
			return head{}, fmt.Errorf("%w: ambiguous Transfer-Encoding", errMalformed)
		}
		hd.length = chunked
	case len(lengths) > 0:
		n, err := strconv.ParseUint(lengths[0], 10, 63)
		for _, other := range lengths[1:] {
			if other != lengths[0] {
				err = strconv.ErrSyntax
			}
		}
		if err != nil {
			return head{}, fmt.Errorf("%w: bad Content-Length", errMalformed)
		}
		hd.length = int64(n)
		if len(lengths) > 1 {
			h["Content-Length"] = lengths[:1]
		}
	}
	if method == http.MethodHead || status < http.StatusOK || status == http.StatusNoContent || status == http.StatusNotModified {
		// Some apps send the body that they declare even here, and it could arrive late.
		hd.keepAlive = hd.keepAlive && (status != http.StatusNoContent || hd.length == 0 || hd.length == untilClose)
		hd.length = 0
	}
	if status < http.StatusOK || status == http.StatusNoContent {
		delete(h, "Content-Length")
	}
	hd.keepAlive = hd.keepAlive && hd.length != untilClose

	upgrade := h["Upgrade"]
	StripHopByHop(h)
	if status == http.StatusSwitchingProtocols && upgrade != nil {
		h["Connection"], h["Upgrade"] = []string{"Upgrade"}, upgrade
	}
	return hd, nil
}

// idleLimit stays a second short of what an app announces in Keep-Alive.
func idleLimit(keepAlive []string) time.Duration {
	for _, value := range keepAlive {
		for param := range strings.SplitSeq(value, ",") {
			if text, ok := strings.CutPrefix(strings.TrimSpace(param), "timeout="); ok {
				if seconds, err := strconv.ParseUint(text, 10, 16); err == nil {
					return min(idleTimeout, max(surelyOpen, time.Duration(seconds)*time.Second-time.Second))
				}
			}
		}
	}
	return idleTimeout
}

// StripHopByHop removes the headers that concern one connection only.
func StripHopByHop(h http.Header) {
	for _, value := range h["Connection"] {
		for name := range strings.SplitSeq(value, ",") {
			if name = strings.TrimSpace(name); !strings.EqualFold(name, "keep-alive") {
				h.Del(name)
			}
		}
	}
	for name := range h {
		switch name {
		case "Connection", "Keep-Alive", "Proxy-Connection", "Te", "Transfer-Encoding", "Upgrade", "Http2-Settings":
			delete(h, name)
		}
	}
}

// validTrailers returns the fields that may follow a body. The mesh's own and
// those of forwarding may not, as some readers merge trailers into the headers.
func validTrailers(h http.Header) http.Header {
	var valid http.Header
	for name, values := range h {
		ours := strings.HasPrefix(name, "X-Sandmesh-") || strings.HasPrefix(name, "X-Forwarded-")
		if !ours && len(values) > 0 && httpguts.ValidHeaderFieldName(name) && httpguts.ValidTrailerHeader(name) {
			if valid == nil {
				valid = make(http.Header, len(h))
			}
			valid[name] = values
		}
	}
	return valid
}

package upstream

import (
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
)

// The lengths of bodies that declare none.
const (
	chunked    = -1
	untilClose = -2
)

// maxBlank bounds the line ends that may come before a status line, left over from the response before.
const maxBlank = 4

// A framing is what a response's head says about the rest of it, and about its connection.
type framing struct {
	length    int64 // of the body, or chunked, or untilClose
	keepAlive bool
	announced time.Duration // how long the app says that the connection may lie idle, or 0
}

// readHead parses a status line and headers into res.
//
// It takes what a browser would take from the app directly, and refuses only what two readers could
// frame differently. The client always gets a well-formed response, since the edge frames that anew.
// After anything irregular the reader is odd, and its tunnel is not used again.
func (r *reader) readHead(method string, res *httpmsg.Response) (framing, error) {
	if err := r.awaitStatusLine(); err != nil {
		return framing{}, err
	}
	block, err := r.readBlock()
	if err != nil {
		return framing{}, err
	}
	line, fields := httpmsg.CutLine(block)
	status, ok := parseStatusLine(line)
	if !ok {
		return framing{}, fmt.Errorf("%w: bad status line", errMalformed)
	}
	r.odd = r.odd || status.odd
	res.Status, res.Reason = status.code, status.reason
	res.Header.Reset()
	if res.Header, err = r.parseFields(res.Header, fields); err != nil {
		return framing{}, err
	}
	return r.frame(method, status.http10, res)
}

// awaitStatusLine fails early for another protocol's greeting, which may never be followed by an empty line.
func (r *reader) awaitStatusLine() error {
	const protocol = "HTTP/"
	for blank := 0; ; {
		got := r.buffered()
		got = got[:min(len(got), len(protocol))]
		switch {
		case len(got) > 0 && (got[0] == '\r' || got[0] == '\n') && blank < maxBlank:
			r.start, blank, r.odd = r.start+1, blank+1, true
		case !httpmsg.HasPrefixFold(protocol, string(got)):
			return fmt.Errorf("%w: it does not begin with a status line", errMalformed)
		case len(got) == len(protocol):
			return nil
		default:
			if err := r.more(); err != nil {
				return err
			}
		}
	}
}

type statusLine struct {
	code   int
	reason string
	http10 bool
	odd    bool
}

func parseStatusLine(line string) (s statusLine, ok bool) {
	end := strings.IndexAny(line, " \t")
	if end < 0 {
		return s, false
	}
	version, rest := line[:end], httpmsg.TrimSpace(line[end:])
	digits := len(rest) - len(strings.TrimLeft(rest, "0123456789"))
	if digits != len("200") || rest[0] == '0' {
		return s, false
	}
	s.code, _ = strconv.Atoi(rest[:digits]) // three digits always parse
	s.http10 = version[len("HTTP/"):] < "1.1"
	s.odd = version != "HTTP/1.1" && version != "HTTP/1.0" || line[end+1] != rest[0]
	if reason := httpmsg.TrimSpace(rest[digits:]); httpmsg.ValidValue(reason) {
		s.reason = reason
	}
	return s, true
}

func (r *reader) parseFields(empty httpmsg.Header, block string) (httpmsg.Header, error) {
	h, err := httpmsg.ParseFields(empty, block, httpmsg.Strict)
	if err != nil {
		r.odd = true
		h, err = httpmsg.ParseFields(h[:0], block, httpmsg.Lenient)
	}
	if err != nil {
		return h, fmt.Errorf("%w: %w", errMalformed, err)
	}
	return h, nil
}

// frame decides where a response ends, and leaves its head as the client is to get it.
func (r *reader) frame(method string, http10 bool, res *httpmsg.Response) (framing, error) {
	h := &res.Header
	f := framing{announced: announcedTimeout(h.Get("Keep-Alive"))}
	f.keepAlive = !h.HasToken("Connection", "close") && (!http10 || h.HasToken("Connection", "keep-alive"))
	var err error
	if f.length, err = r.declaredLength(*h, http10); err != nil {
		return framing{}, err
	}
	res.Length = max(f.length, httpmsg.UnknownLength)
	if res.Status < http.StatusOK || res.Status == http.StatusNoContent {
		// Some apps send the body that they declare even here, and it could arrive late.
		r.odd = r.odd || f.length != 0 && f.length != untilClose
		res.Length = httpmsg.UnknownLength
	}
	if !httpmsg.HasBody(method, res.Status) {
		f.length = 0
	}
	f.keepAlive = f.keepAlive && f.length != untilClose

	upgrade := ""
	if res.Status == http.StatusSwitchingProtocols {
		upgrade = h.Get("Upgrade")
	}
	h.StripHopByHop()
	if upgrade != "" {
		h.Add("Connection", "Upgrade")
		h.Add("Upgrade", upgrade)
	}
	return f, nil
}

// declaredLength reads Transfer-Encoding and Content-Length. As in RFC 9112, chunks win over a length.
func (r *reader) declaredLength(h httpmsg.Header, http10 bool) (int64, error) {
	var codings, lengths int
	var isChunked bool
	for value := range h.Values("Transfer-Encoding") {
		for coding := range strings.SplitSeq(value, ",") {
			coding = httpmsg.TrimSpace(coding)
			chunks := httpmsg.EqualFold(coding, "chunked")
			// Browsers pass chunks on as text in HTTP/1.0, and curl does not. No reader would undo another coding.
			if chunks && http10 || !chunks && !httpmsg.EqualFold(coding, "identity") {
				return 0, fmt.Errorf("%w: ambiguous Transfer-Encoding", errMalformed)
			}
			codings, isChunked = codings+1, isChunked || chunks
		}
	}
	if isChunked {
		r.odd = r.odd || codings > 1 || h.Has("Content-Length")
		return chunked, nil
	}
	r.odd = r.odd || codings > 0
	length := int64(untilClose)
	for value := range h.Values("Content-Length") {
		for item := range strings.SplitSeq(value, ",") {
			n, err := strconv.ParseUint(httpmsg.TrimSpace(item), 10, 63)
			if err != nil || lengths > 0 && int64(n) != length {
				return 0, fmt.Errorf("%w: %w", errMalformed, httpmsg.ErrBadLength)
			}
			length, lengths = int64(n), lengths+1
		}
	}
	return length, nil
}

// announcedTimeout reads a Keep-Alive header, and returns 0 if that names no timeout.
func announcedTimeout(keepAlive string) time.Duration {
	for param := range strings.SplitSeq(keepAlive, ",") {
		if text, ok := strings.CutPrefix(httpmsg.TrimSpace(param), "timeout="); ok {
			if seconds, err := strconv.ParseUint(text, 10, 16); err == nil {
				return time.Duration(seconds) * time.Second
			}
		}
	}
	return 0
}

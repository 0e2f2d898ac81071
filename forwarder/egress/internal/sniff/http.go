package sniff

import (
	"bytes"
	"net"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/net/http/httpguts"
)

// methods are those for whose sake a first line is held back until it is whole.
var methods = []string{"GET ", "HEAD ", "POST ", "PUT ", "DELETE ", "CONNECT ", "OPTIONS ", "TRACE ", "PATCH "}

func readHTTP(sent []byte) Opening {
	text := bytes.TrimLeft(sent, "\r\n \t") // servers skip these
	line, headers, whole := bytes.Cut(text, []byte("\n"))
	method := line
	if end := bytes.IndexAny(line, " \t\r"); end >= 0 {
		method = line[:end]
	}
	if bytes.ContainsFunc(method, func(r rune) bool { return !httpguts.IsTokenRune(r) }) {
		return other
	}
	if !whole {
		return readPartialLine(line, len(sent))
	}
	words := bytes.Fields(line)
	if len(words) < 3 || !hasPrefixFold(words[len(words)-1], "HTTP/") {
		return other
	}
	return readHeaders(headers, words[1])
}

func readPartialLine(line []byte, sent int) Opening {
	begins := func(method string) bool { return bytes.HasPrefix(line, []byte(method)) }
	mayBegin := func(method string) bool { return len(line) < len(method) && strings.HasPrefix(method, string(line)) }
	switch {
	case slices.ContainsFunc(methods, begins):
		return Opening{Protocol: HTTP}
	case len(line) > 0 && slices.ContainsFunc(methods, mayBegin):
		return Opening{}
	case sent >= MaxOpening && (len(line) == 0 || bytes.Contains(line, []byte(" /"))):
		return malformed(HTTP) // padded, so that the name would come too late
	}
	return Opening{State: Undecided}
}

// readHeaders reads to the end of the head, as a second Host might be the one that counts.
func readHeaders(headers, target []byte) Opening {
	var hosts []string
	if _, url, absolute := bytes.Cut(target, []byte("://")); absolute && target[0] != '/' { // which overrides Host
		if end := bytes.IndexAny(url, "/?#"); end >= 0 {
			url = url[:end]
		}
		hosts = append(hosts, withoutPort(string(url)))
	}
	for afterHost := false; ; {
		line, rest, whole := bytes.Cut(headers, []byte("\n"))
		if !whole {
			return Opening{Protocol: HTTP}
		}
		headers, line = rest, bytes.TrimSuffix(line, []byte("\r"))
		if len(line) == 0 {
			break
		}
		if folded := line[0] == ' ' || line[0] == '\t'; folded && afterHost || bytes.IndexByte(line, '\r') >= 0 {
			return malformed(HTTP)
		}
		name, value, _ := bytes.Cut(line, []byte(":"))
		afterHost = bytes.EqualFold(bytes.Trim(name, " \t"), []byte("Host"))
		if afterHost {
			hosts = append(hosts, withoutPort(string(bytes.Trim(value, " \t"))))
		}
	}
	o := Opening{State: Complete, Protocol: HTTP}
	if len(hosts) == 0 {
		return o
	}
	if slices.ContainsFunc(hosts, func(host string) bool { return !strings.EqualFold(host, hosts[0]) }) {
		return malformed(HTTP)
	}
	o.Name = unlessAddress(hosts[0])
	return o
}

// withoutPort leaves whole what does not end in a port, so that "allowed:x@other" is no allowed name.
func withoutPort(authority string) string {
	if strings.HasSuffix(authority, "]") {
		authority += ":0"
	}
	host, port, err := net.SplitHostPort(authority)
	if _, errPort := strconv.ParseUint(port, 10, 16); err != nil || errPort != nil {
		return authority
	}
	return host
}

func hasPrefixFold(text []byte, prefix string) bool {
	return len(text) >= len(prefix) && bytes.EqualFold(text[:len(prefix)], []byte(prefix))
}

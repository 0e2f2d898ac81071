package httpmsg

import "slices"

// AppendRequestHead appends a request's head as an app gets it over HTTP/1.1. It declares length, unless that is
// negative, and asks for the upgrade, unless that is empty. If r.Length is unknown, the body must follow in chunks.
func AppendRequestHead(dst []byte, r *Request, length int64, upgrade string) []byte {
	dst = append(append(append(dst, r.Method...), ' '), r.Target...)
	dst = append(dst, " HTTP/1.1\r\n"...)
	if i := slices.IndexFunc(r.Header, func(f Field) bool { return f.Is("Host") }); i >= 0 {
		r.Header[i].Value = r.Host
	} else {
		dst = AppendField(dst, "Host", r.Host)
	}
	fields := len(dst)
	dst = AppendFields(dst, r.Header, length)
	if r.Proto == HTTP2 {
		capitalize(dst[fields:])
	}
	if upgrade != "" {
		dst = AppendField(AppendField(dst, "Connection", "Upgrade"), "Upgrade", upgrade)
	}
	if r.Length < 0 {
		dst = append(dst, "Transfer-Encoding: chunked\r\n"...)
	}
	return append(dst, "\r\n"...)
}

// capitalize respells the names in header lines as HTTP/1.1's clients usually do. HTTP/2 has
// only lower case, and an app that has never met that may look for "Content-Type" alone.
func capitalize(lines []byte) {
	for i := 0; i < len(lines); i++ {
		for first := true; lines[i] != ':'; i++ {
			if first && 'a' <= lines[i] && lines[i] <= 'z' {
				lines[i] -= 'a' - 'A'
			}
			first = lines[i] == '-'
		}
		i += slices.Index(lines[i:], '\n')
	}
}

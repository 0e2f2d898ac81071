package policy

import "strings"

const (
	maxName  = 253
	maxLabel = 63
)

// Name returns a host name in its one spelling: lower case, with no final dot.
//
// It reports false for anything but letters, digits, hyphens and underscores between
// single dots. A name such as "evil.example\x00.github.com" would pass a test of its
// suffix, and mean another host to a reader that stops at the NUL. It also reports
// false if the last label is a number, which many clients take for an IPv4 address.
func Name(s string) (string, bool) {
	s = strings.TrimSuffix(s, ".")
	if len(s) > maxName {
		return "", false
	}
	last := ""
	for label := range strings.SplitSeq(s, ".") {
		if label == "" || len(label) > maxLabel {
			return "", false
		}
		for i := range len(label) {
			if c := label[i]; !isNameByte(c) && (c < 'A' || c > 'Z') {
				return "", false
			}
		}
		last = label
	}
	if strings.Trim(last, "0123456789") == "" {
		return "", false
	}
	return strings.ToLower(s), true
}

func isNameByte(c byte) bool {
	return 'a' <= c && c <= 'z' || '0' <= c && c <= '9' || c == '-' || c == '_'
}

// PrivateName returns the id or app that a name such as db.internal stands for.
func PrivateName(name string) (idOrApp string, ok bool) {
	name, _ = Name(name)
	idOrApp, ok = strings.CutSuffix(name, ".internal")
	if !ok || strings.Contains(idOrApp, ".") {
		return "", false
	}
	return idOrApp, true
}

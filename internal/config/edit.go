package config

import (
	"bytes"
	"fmt"
	"net/netip"
	"regexp"
	"slices"

	"github.com/sandmesh/sandmesh/internal/typed"
)

var (
	firstSection = regexp.MustCompile(`(?m)^\s*\[`)
	addressLine  = regexp.MustCompile(`(?mi)^[ \t]*["']?(advertise|outbound[_-]only)["']?[ \t]*=.*\n?`)
)

// Readdress returns a file that differs only in how the node is reached: at the
// address, or not at all if that is zero. The operator's other edits and comments stay.
func Readdress(file []byte, advertise netip.Addr) []byte {
	line := []byte("outbound_only = true\n")
	if advertise.IsValid() {
		line = fmt.Appendf(nil, "advertise = %q\n", advertise)
	}
	top, sections := plainSpaces(typed.Text(file)), []byte(nil)
	if at := firstSection.FindIndex(top); at != nil {
		top, sections = top[:at[0]], top[at[0]:]
	}
	if bytes.Contains(top, []byte("\r\n")) {
		line = bytes.Replace(line, []byte("\n"), []byte("\r\n"), 1)
	}
	at := 0
	if old := addressLine.FindIndex(top); old != nil {
		at = old[0]
	}
	return slices.Concat(top[:at], line, addressLine.ReplaceAll(top[at:], nil), sections)
}

package config

import (
	"errors"
	"fmt"
	"math"
	"net"
	"net/mail"
	"net/netip"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"
)

// A shape is how a value is written in TOML.
type shape int

const (
	textShape shape = iota
	numberShape
	listShape
	flagShape
)

// A value parses text into a field. The file, --set and the environment all
// come down to text, so they cannot disagree about what is valid.
type value struct {
	shape shape
	set   func(string) error
}

func text[T any](field *T, parse func(string) (T, error)) value {
	return value{textShape, func(s string) error {
		v, err := parse(strings.TrimSpace(s))
		if err == nil {
			*field = v
		}
		return err
	}}
}

func number[T any](field *T, parse func(string) (T, error)) value {
	return value{numberShape, text(field, parse).set}
}

func flag(field *bool) value {
	return value{flagShape, text(field, func(s string) (bool, error) {
		word, err := oneOf("true", "false")(s)
		return word == "true", err
	}).set}
}

func list[T any](field *[]T, parse func(string) (T, error)) value {
	return value{listShape, func(s string) error {
		*field = nil
		for _, item := range splitList(s) {
			v, err := parse(item)
			if err != nil {
				return err
			}
			*field = append(*field, v)
		}
		return nil
	}}
}

func splitList(s string) []string {
	return strings.FieldsFunc(s, func(r rune) bool { return r == ',' || unicode.IsSpace(r) })
}

func oneOf(choices ...string) func(string) (string, error) {
	return func(s string) (string, error) {
		if choice := strings.ToLower(s); slices.Contains(choices, choice) {
			return choice, nil
		}
		return "", fmt.Errorf("%q is not one of %s; did you mean %q?", s, strings.Join(choices, ", "), nearest(s, choices))
	}
}

var label = regexp.MustCompile(`^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$`)

// ParseLabel reads the name of a node or a region. Case does not matter.
func ParseLabel(s string) (string, error) {
	if lower := strings.ToLower(strings.TrimSpace(s)); label.MatchString(lower) {
		return lower, nil
	}
	return "", fmt.Errorf("%q is not a name: use 1 to 63 of a-z, 0-9 and inner hyphens", s)
}

func parseOptionalAddr(s string) (netip.Addr, error) {
	if s == "" {
		return netip.Addr{}, nil
	}
	addr, err := netip.ParseAddr(strings.TrimSuffix(strings.TrimPrefix(s, "["), "]"))
	if err != nil || addr.Zone() != "" {
		return netip.Addr{}, fmt.Errorf("%q is not an IP address, such as 192.0.2.1 or 2001:db8::1", s)
	}
	return addr.Unmap(), nil
}

// parseReachable reads an address that others are told to connect to.
func parseReachable(s string) (netip.Addr, error) {
	addr, err := parseOptionalAddr(s)
	if err == nil && (!addr.IsValid() || addr.IsUnspecified() || addr.IsMulticast()) {
		err = fmt.Errorf("%q is not an address that others can connect to", s)
	}
	return addr, err
}

func parseAddrPort(s string) (netip.AddrPort, error) {
	addr, err := netip.ParseAddrPort(s)
	if err != nil || addr.Port() == 0 {
		return addr, fmt.Errorf("%q is not an IP address with a port, such as 192.0.2.1:7947 or [2001:db8::1]:7947", s)
	}
	return addr, nil
}

// parseResolver reads the address of a DNS server, whose port is 53 unless it has one.
func parseResolver(s string) (netip.AddrPort, error) {
	if addr, err := parseReachable(s); err == nil {
		return netip.AddrPortFrom(addr, 53), nil
	}
	addr, err := parseAddrPort(s)
	if err != nil {
		return addr, fmt.Errorf("%q is not a resolver's address, such as 192.0.2.53 or [2001:db8::53]:5353", s)
	}
	return addr, nil
}

// parseNetwork takes a bare address for the network of that one address.
func parseNetwork(s string) (netip.Prefix, error) {
	if addr, err := parseOptionalAddr(s); err == nil {
		return netip.PrefixFrom(addr, addr.BitLen()), nil
	}
	prefix, err := netip.ParsePrefix(s)
	if err != nil {
		return prefix, fmt.Errorf("%q is not a network, such as 10.8.0.0/16", s)
	}
	if prefix != prefix.Masked() {
		return prefix, fmt.Errorf("%q is ambiguous: write %s for the network or %s for the one address", s, prefix.Masked(), prefix.Addr())
	}
	return prefix, nil
}

func parsePort(s string) (uint16, error) {
	port, err := strconv.ParseUint(s, 10, 16)
	if err != nil {
		return 0, fmt.Errorf("%q is not a port: use a number up to 65535", s)
	}
	return uint16(port), nil
}

func parseCount(s string) (int, error) {
	n, err := strconv.ParseUint(s, 10, 31)
	if err != nil || n == 0 {
		return 0, fmt.Errorf("%q is not a whole number above zero", s)
	}
	return int(n), nil
}

// minMemory is the least in which an edge can hold its caches and still serve.
const minMemory = 64 << 20

var size = regexp.MustCompile(`^(\d{1,6}(?:\.\d+)?) *([kmgt])(i?)b?$`)

// parseMemory reads a size with a unit. The empty string is 0.
func parseMemory(s string) (int64, error) {
	if s == "" {
		return 0, nil
	}
	var bytes float64
	if parts := size.FindStringSubmatch(strings.ToLower(s)); parts != nil {
		step := 1000.0
		if parts[3] != "" {
			step = 1024
		}
		bytes, _ = strconv.ParseFloat(parts[1], 64) // the pattern admits only numbers
		bytes *= math.Pow(step, float64(1+strings.Index("kmgt", parts[2])))
	}
	if bytes < minMemory {
		return 0, fmt.Errorf(`%q is not a size of at least 64MiB, such as "512MiB" or "2GiB"`, s)
	}
	return int64(bytes), nil
}

const (
	minMTU = 1280 // the overlay is IPv6
	maxMTU = 65000
)

func parseMTU(s string) (int, error) {
	mtu, err := strconv.Atoi(s)
	if err != nil || mtu != 0 && (mtu < minMTU || mtu > maxMTU) {
		return 0, fmt.Errorf("%q is not an MTU: use %d to %d, or 0 for the default", s, minMTU, maxMTU)
	}
	return mtu, nil
}

func parseListen(s string) (string, error) {
	if isOff(s) {
		return "", nil
	}
	host, port, err := net.SplitHostPort(s)
	if strings.EqualFold(host, "localhost") {
		host = "127.0.0.1"
	}
	_, errHost := parseOptionalAddr(host)
	_, errPort := parsePort(port)
	if errors.Join(err, errHost, errPort) != nil {
		return "", fmt.Errorf(`%q is not a listen address: write ":443", "192.0.2.1:443" or "[2001:db8::1]:443", or "" for off`, s)
	}
	return net.JoinHostPort(host, port), nil
}

func parseDuration(s string) (time.Duration, error) {
	d, err := time.ParseDuration(strings.ToLower(strings.ReplaceAll(s, " ", "")))
	if err != nil || d <= 0 {
		return 0, fmt.Errorf(`%q is not a length of time above zero, such as "30s", "5m" or "24h"`, s)
	}
	return d, nil
}

func parsePath(s string) (string, error) {
	if !utf8.ValidString(s) || strings.ContainsFunc(s, unicode.IsControl) {
		return "", fmt.Errorf("%q holds a character that is not text", s)
	}
	if isOff(s) {
		return "", nil
	}
	return s, nil
}

func parseHTTPSURL(s string) (string, error) {
	if isOff(s) {
		return "", nil
	}
	if u, err := url.Parse(s); err != nil || u.Scheme != "https" || u.Host == "" {
		return "", fmt.Errorf("%q is not an https:// URL", s)
	}
	return s, nil
}

func parseWebURL(s string) (string, error) {
	if isOff(s) {
		return "", nil
	}
	if u, err := url.Parse(s); err != nil || u.Scheme != "https" && u.Scheme != "http" || u.Host == "" || !utf8.ValidString(s) {
		return "", fmt.Errorf("%q is not an https:// or http:// URL", s)
	}
	return s, nil
}

// parseRetention is [parseDuration] for a setting that may be "0s", or be left out.
func parseRetention(s string) (*time.Duration, error) {
	switch s {
	case "":
		return nil, nil
	case "0s":
		return new(time.Duration), nil
	}
	d, err := parseDuration(s)
	return &d, err
}

func parseEmail(s string) (string, error) {
	if isOff(s) {
		return "", nil
	}
	addr, err := mail.ParseAddress(s)
	if err != nil {
		return "", fmt.Errorf("%q is not an email address", s)
	}
	return addr.Address, nil
}

func isOff(s string) bool { return s == "" || strings.EqualFold(s, "off") }

package policy

import (
	"errors"
	"fmt"
	"net/netip"
	"strconv"
	"strings"
)

// A Rule is one entry of allow or deny. It has a Name or a Network.
type Rule struct {
	Name     string // as [Name] spells it
	Wildcard bool   // every name under Name, and not Name itself
	Network  netip.Prefix

	// With neither of these, the rule is for ports 80 and 443.
	Port     uint16
	AllPorts bool

	text string // as written
}

func (r Rule) String() string { return r.text }

func parseRule(text string, denies bool) (Rule, error) {
	r := Rule{text: strings.TrimSpace(text)}
	if strings.Contains(text, "://") {
		return r, errors.New("is a URL; give its host alone, with a port unless that is 80 or 443")
	}
	host, port, hasPort := cutPort(r.text)
	if err := r.setHost(host); err != nil {
		return r, err
	}
	switch number, err := strconv.ParseUint(port, 10, 16); {
	case !hasPort:
		r.AllPorts = denies || r.Network.IsValid()
	case port == "*":
		r.AllPorts = true
	case err != nil || number == 0:
		return r, errors.New("must end in one port from 1 to 65535, or in :* for all")
	default:
		r.Port = uint16(number)
	}
	return r, nil
}

// cutPort splits off a port. An IPv6 address has one only after its brackets or its prefix length.
func cutPort(s string) (host, port string, found bool) {
	host = s
	if i := strings.LastIndexByte(s, ':'); i >= 0 && (strings.Count(s, ":") == 1 || strings.ContainsAny(s[:i], "]/")) {
		host, port, found = s[:i], s[i+1:], true
	}
	if strings.HasPrefix(host, "[") && strings.HasSuffix(host, "]") {
		host = host[1 : len(host)-1]
	}
	return host, port, found
}

func (r *Rule) setHost(host string) error {
	if addr, err := netip.ParseAddr(host); err == nil && addr.Zone() == "" {
		host += "/" + strconv.Itoa(addr.BitLen())
	}
	network, err := netip.ParsePrefix(host)
	switch {
	case err != nil:
		return r.setName(host)
	case network != network.Masked():
		return fmt.Errorf("is ambiguous; write %s for the network, or %s for the one address", network.Masked(), network.Addr())
	case plain(network.Addr()) != network.Addr():
		return errors.New("spells IPv4 addresses in IPv6; write them as IPv4, which covers both")
	}
	r.Network = network
	return nil
}

func (r *Rule) setName(host string) error {
	host, r.Wildcard = strings.CutPrefix(host, "*.")
	var ok bool
	switch r.Name, ok = Name(host); {
	case ok:
		return nil
	case host == "*":
		return errors.New("would match every host; that is what default is for")
	case strings.Contains(host, "*"):
		return errors.New("may have a * only as its first label, as in *.github.com")
	case strings.ContainsFunc(host, func(c rune) bool { return c > '~' }):
		return errors.New("must be ASCII; write an international name in its xn-- form")
	}
	return errors.New("must be a name, an address or a network, such as pypi.org, github.com:22 or 198.51.100.0/24:5432")
}

// ParseHost reads a name that may begin with "*.", as a secret's hosts do.
func ParseHost(text string) (Rule, error) {
	r, err := parseRule(text, false)
	if err == nil && (r.Name == "" || r.Port != 0 || r.AllPorts) {
		err = errors.New("must be a name such as api.openai.com, with no port")
	}
	return r, err
}

// HasName reports whether the rule is for a name, which must be spelled as by [Name].
func (r Rule) HasName(name string) bool {
	if r.Name == "" {
		return false
	}
	if !r.Wildcard {
		return name == r.Name
	}
	front, ok := strings.CutSuffix(name, r.Name)
	return ok && strings.HasSuffix(front, ".")
}

// HasPort reports whether the rule is for a port.
func (r Rule) HasPort(port uint16) bool {
	if r.Port == 0 && !r.AllPorts {
		return port == 80 || port == 443
	}
	return r.AllPorts || r.Port == port
}

// A destination is what a policy is asked about. It may lack a name or an address.
type destination struct {
	name string
	odd  bool // it has a name that [Name] does not take
	addr netip.Addr
	port uint16
}

func (r Rule) matches(d destination) bool {
	return r.HasPort(d.port) && (r.HasName(d.name) || r.Network.Contains(d.addr))
}

// rule spells the narrowest rule that would allow the destination.
func (d destination) rule() string {
	switch {
	case d.name == "":
		return netip.AddrPortFrom(d.addr, d.port).String()
	case d.port == 80 || d.port == 443:
		return d.name
	}
	return d.name + ":" + strconv.Itoa(int(d.port))
}

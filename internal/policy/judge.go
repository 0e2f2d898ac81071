package policy

import (
	"net/netip"
	"slices"
)

// A Judge holds all that decides what one sandbox may reach.
//
// The row's policy and the project's must each allow a thing. Either may be in report
// mode, which lifts its own rules and nothing else: not the other's, and not the rule
// for internal addresses.
type Judge struct {
	Row     *Policy // nil leaves it to the worker's default
	Ceiling *Policy // the project's; nil allows all that is public
	Tenant  bool    // the project is not the default one, so only its policy can open an internal address
	Worker  Worker
	Members Members
}

// A Conn is a TCP connection that a sandbox opens.
type Conn struct {
	To netip.AddrPort
	// Names are those that are known to resolve to the address. Never take them from the sandbox.
	Names []string
	// Hello is the server name or the Host, less its port, with which the client opened. It can only veto.
	Hello string
}

// Connect judges a connection. It is allowed if any of its names is, since hosts share
// addresses, and its Hello must then be allowed too. With no names, its address decides.
func (j Judge) Connect(c Conn) Verdict {
	d := destination{addr: plain(c.To.Addr()), port: c.To.Port()}
	v := j.judge(d)
	for i, name := range c.Names {
		if next := j.judge(d.named(name)); i == 0 || next.rank() > v.rank() {
			v = next
		}
	}
	if c.Hello == "" {
		return v
	}
	// Of equal verdicts, that on the name which the client asked for is the more telling.
	if hello := j.judge(d.named(c.Hello)); hello.rank() <= v.rank() {
		return hello
	}
	return v
}

// rank orders verdicts from refused to allowed.
func (v Verdict) rank() int {
	switch {
	case !v.Allowed:
		return 0
	case v.Reported:
		return 1
	}
	return 2
}

// named adds a name as a client or a resolver spelled it. An address in its place is no name.
func (d destination) named(name string) destination {
	var ok bool
	if d.name, ok = Name(name); !ok {
		host, _, _ := cutPort(name)
		_, err := netip.ParseAddr(host)
		d.odd = err != nil
	}
	return d
}

// Host judges a name and a port before any address is known. Each address must then pass [Judge.Connect].
func (j Judge) Host(name string, port uint16) Verdict {
	name, ok := Name(name)
	if !ok {
		return Verdict{By: ByRow, Rule: OddNameRule}
	}
	return j.both(func(p *Policy) Verdict { return p.judge(destination{name: name, port: port}) })
}

// Query judges a DNS query, which may leave if its name is allowed on some port.
func (j Judge) Query(name string) Verdict {
	name, ok := Name(name)
	if !ok {
		return Verdict{By: ByRow, Rule: OddNameRule}
	}
	return j.both(func(p *Policy) Verdict { return p.query(name) })
}

// AllTypes reports whether queries of every type are answered, and not only A and AAAA.
func (j Judge) AllTypes() bool { return j.own().open() && j.Ceiling.open() }

// Answer reports whether an address may stay in an answer: it is public, or the sandbox may reach some port of it.
func (j Judge) Answer(addr netip.Addr) bool {
	addr = plain(addr)
	if !j.internalAddr(addr) {
		return true
	}
	opens := func(r Rule) bool { return r.Network.Contains(addr) && j.isInternalRule(r) }
	return contains(j.Worker.Private, addr) && slices.ContainsFunc(j.own().Allow, opens) &&
		(!j.Tenant || j.Ceiling != nil && slices.ContainsFunc(j.Ceiling.Allow, opens))
}

// Candidates lists the exact names that a rule allows on a port. A sandbox that has
// moved may hold an address from one of them, which its new worker never gave it.
func (j Judge) Candidates(port uint16) (names []string) {
	for _, p := range []*Policy{j.Row, j.Ceiling} {
		if p == nil {
			continue
		}
		for _, r := range p.Allow {
			if r.Name != "" && !r.Wildcard && r.HasPort(port) && !slices.Contains(names, r.Name) && j.Host(r.Name, port).Allowed {
				names = append(names, r.Name)
			}
		}
	}
	return names
}

// Datagram judges UDP, and ping with port 0. No entry of allow bears on it.
func (j Judge) Datagram(to netip.AddrPort) Verdict {
	d := destination{addr: plain(to.Addr()), port: to.Port()}
	if _, member := j.Members[d.addr]; member || j.internalAddr(d.addr) {
		return Verdict{By: ByInternal, Rule: InternalRule}
	}
	return j.both(func(p *Policy) Verdict {
		v := (&Policy{DenyByDefault: p.DenyByDefault, Deny: p.Deny}).judge(d)
		v.Add = ""
		return v
	})
}

// UDP is [Judge.Datagram] for a packet filter: whether datagrams may go to public addresses, and the rules by address that say where not.
func (j Judge) UDP() (open bool, except []Rule) {
	if !j.own().open() || !j.Ceiling.open() {
		return false, nil
	}
	for _, p := range []*Policy{j.Row, j.Ceiling} {
		if p == nil || p.Report {
			continue
		}
		for _, r := range p.Deny {
			if r.Network.IsValid() {
				except = append(except, r)
			}
		}
	}
	return true, except
}

var allowAll, denyAll = &Policy{}, &Policy{DenyByDefault: true}

// own returns the row's policy, or what stands for it.
func (j Judge) own() *Policy {
	switch {
	case j.Row != nil:
		return j.Row
	case j.Worker.DenyByDefault:
		return denyAll
	}
	return allowAll
}

// both puts one question to the row's policy and to the project's. The stricter verdict stands.
func (j Judge) both(ask func(*Policy) Verdict) Verdict {
	verdict := func(p *Policy, by Source) Verdict {
		v := ask(p)
		v.By, v.Reported = by, !v.Allowed && p.Report
		v.Allowed = v.Allowed || p.Report
		return v
	}
	v := verdict(j.own(), ByRow)
	if j.Row == nil {
		v.By = ByWorker
	}
	if j.Ceiling == nil {
		return v
	}
	if ceiling := verdict(j.Ceiling, ByProject); ceiling.rank() < v.rank() {
		return ceiling
	}
	return v
}

func (j Judge) judge(d destination) Verdict {
	public, member := j.Members[d.addr]
	if j.internalAddr(d.addr) || member && !slices.Contains(public, d.port) {
		if v := j.opens(d); !v.Allowed {
			return v
		}
	}
	return j.both(func(p *Policy) Verdict { return p.judge(d) })
}

func (j Judge) internalAddr(addr netip.Addr) bool { return Internal(addr) || j.Worker.Governs(addr) }

// opens judges an internal destination. Only a rule by address opens one, since whoever owns a name can point it anywhere.
func (j Judge) opens(d destination) Verdict {
	names := func(p *Policy) bool {
		return p != nil && slices.ContainsFunc(p.Allow, func(r Rule) bool { return j.isInternalRule(r) && r.matches(d) })
	}
	add := netip.AddrPortFrom(d.addr, d.port).String()
	switch {
	case !contains(j.Worker.Private, d.addr):
		return Verdict{By: ByInternal, Rule: InternalRule}
	case !names(j.Row):
		return Verdict{By: ByRow, Rule: InternalRule, Add: add}
	case j.Tenant && !names(j.Ceiling):
		return Verdict{By: ByProject, Rule: InternalRule, Add: add}
	}
	return Verdict{Allowed: true}
}

// isInternalRule reports whether a rule is about internal addresses alone. Who writes 0.0.0.0/0 means the internet.
func (j Judge) isInternalRule(r Rule) bool {
	return r.Network.IsValid() && (covers(internalRanges, r.Network) || r.Network.Bits() > 0 && covers(j.Worker.Private, r.Network))
}

// open reports whether a policy, which may be nil, lets through what no rule mentions.
func (p *Policy) open() bool { return p == nil || !p.DenyByDefault || p.Report }

// judge applies the rules, whatever the mode.
func (p *Policy) judge(d destination) Verdict {
	for _, r := range p.Deny {
		if r.matches(d) {
			return Verdict{Rule: r.text}
		}
		if d.odd && r.Name != "" && r.HasPort(d.port) { // a server might read it as this name
			return Verdict{Rule: OddNameRule}
		}
	}
	for _, r := range p.Allow {
		if r.matches(d) {
			return Verdict{Allowed: true, Rule: r.text}
		}
	}
	switch {
	case !p.DenyByDefault:
		return Verdict{Allowed: true, Rule: DefaultRule}
	case d.odd:
		return Verdict{Rule: OddNameRule}
	}
	return Verdict{Rule: DefaultRule, Add: d.rule()}
}

func (p *Policy) query(name string) Verdict {
	for _, r := range p.Deny {
		if r.AllPorts && r.HasName(name) {
			return Verdict{Rule: r.text}
		}
	}
	for _, r := range p.Allow {
		if r.HasName(name) {
			return Verdict{Allowed: true, Rule: r.text}
		}
	}
	if p.DenyByDefault {
		return Verdict{Rule: DefaultRule, Add: name}
	}
	return Verdict{Allowed: true, Rule: DefaultRule}
}

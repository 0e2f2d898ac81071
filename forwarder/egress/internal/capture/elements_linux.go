package capture

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
)

// maxElements in one message keeps their list within the 64 KiB of a netlink attribute.
const maxElements = 500

// An element is one entry of one set.
type element struct {
	table *nftables.Table
	set   string
	key   string
	chain string // in a verdict map, where it jumps to
	value string // in any other map
}

func addressElement(table *nftables.Table, set string, addr netip.Addr) element {
	return element{table: table, set: set + familyOf(addr).suffix, key: string(addr.AsSlice())}
}

func deviceElement(index int) element {
	return element{table: inetTable, set: devices, key: string(native(uint32(index)))}
}

func portElement(index int) element {
	return element{table: bridgeTable, set: ports, key: string(native(uint32(index)))}
}

func memberElements(addrs []netip.Addr) (list []element) {
	for _, addr := range addrs {
		list = append(list, addressElement(inetTable, members, addr))
	}
	return list
}

// elements returns all that the sets hold for a sandbox, which may be nil.
func (s *Sandbox) elements(addr netip.Addr) (list []element) {
	if s == nil {
		return nil
	}
	if s.Device == "" {
		list = append(list, addressElement(inetTable, unbound, addr))
	} else {
		tables := []*nftables.Table{bridgeTable}
		if !s.Paused {
			tables = append(tables, inetTable)
		}
		for _, table := range tables {
			binding := addressElement(table, bindings, addr)
			binding.key = string(ifname(s.Device)) + binding.key
			list = append(list, binding, addressElement(table, bound, addr))
		}
	}
	if s.MAC != nil {
		sender := addressElement(bridgeTable, senders, addr)
		sender.key = string(s.MAC) + "\x00\x00" + sender.key // the parts of a key are padded to four bytes
		list = append(list, sender, addressElement(bridgeTable, hasSender, addr))
	}
	if s.UDP {
		mark, pair := addressElement(inetTable, flowMarks, addr), addressElement(inetTable, ownFlows, addr)
		mark.value = string(native(s.flowMark()))
		pair.key += mark.value
		list = append(list, addressElement(inetTable, datagrams, addr), mark, pair)
	}
	if name := s.chain(); name != "" {
		jump := addressElement(inetTable, exceptions, addr)
		jump.chain = name
		list = append(list, jump)
	}
	return list
}

// flowMark is the connection mark of the sandbox's UDP and ping. It is never 0, which unmarked
// flows have, and lacks [aliveMark], since some firewalls copy a connection's mark to its packets.
func (s *Sandbox) flowMark() uint32 {
	sum := sha256.Sum256([]byte(s.Tenant))
	return binary.BigEndian.Uint32(sum[:])&^aliveMark | 1
}

// samePort reports whether two sandboxes, which may be nil, are at one place on a bridge.
func (s *Sandbox) samePort(other *Sandbox) bool {
	return s != nil && other != nil && s.Device == other.Device && bytes.Equal(s.MAC, other.MAC)
}

// chain names the sandbox's exceptions by their content, so that all with the same ones share a chain.
func (s *Sandbox) chain() string {
	if s == nil || len(s.Except) == 0 {
		return ""
	}
	sum := sha256.Sum256(fmt.Append(nil, s.Except))
	return fmt.Sprintf("except_%x", sum[:16])
}

// chains counts the sandboxes that use each chain of exceptions, and the rules in them all.
type chains struct {
	users map[string]int
	rules int
}

// use reports whether the sandbox's exceptions, if it has any, have room.
func (c *chains) use(s *Sandbox, d *delta) bool {
	name := s.chain()
	if name == "" {
		return true
	}
	if c.users[name] == 0 {
		if len(s.Except) > maxSandboxExceptions || c.rules+len(s.Except) > maxExceptions {
			return false
		}
		c.rules += len(s.Except)
		d.newChains[name] = s.Except
	}
	c.users[name]++
	return true
}

func (c *chains) leave(s *Sandbox, d *delta) {
	name := s.chain()
	if name == "" {
		return
	}
	c.users[name]--
	if c.users[name] == 0 {
		delete(c.users, name)
		c.rules -= len(s.Except)
		d.oldChains = append(d.oldChains, name)
	}
}

// A delta is the difference between what the tables hold and what they should.
type delta struct {
	remove, add []element
	newChains   map[string][]Exception
	oldChains   []string
}

func (d *delta) replace(old, now []element) {
	gone := make(map[element]bool, len(old))
	for _, e := range old {
		gone[e] = true
	}
	for _, e := range now {
		if _, had := gone[e]; !had {
			d.add = append(d.add, e)
		}
		gone[e] = false
	}
	for e, isGone := range gone {
		if isGone {
			d.remove = append(d.remove, e)
		}
	}
}

func (d *delta) empty() bool { return len(d.remove)+len(d.add) == 0 }

func (b *batch) addDelta(d delta) {
	for name, list := range d.newChains {
		b.addExceptions(name, list)
	}
	b.eachSet(d.remove, b.SetDeleteElements, false)
	b.eachSet(d.add, b.SetAddElements, true)
	for _, name := range d.oldChains {
		b.DelChain(&nftables.Chain{Table: inetTable, Name: name})
	}
}

func (b *batch) eachSet(list []element, send func(*nftables.Set, []nftables.SetElement) error, withData bool) {
	bySet := map[element][]nftables.SetElement{}
	for _, e := range list {
		entry := nftables.SetElement{Key: []byte(e.key)}
		if e.value != "" && withData {
			entry.Val = []byte(e.value)
		}
		if e.chain != "" && withData {
			entry.VerdictData = &expr.Verdict{Kind: expr.VerdictJump, Chain: e.chain}
		}
		set := element{table: e.table, set: e.set}
		bySet[set] = append(bySet[set], entry)
	}
	for set, entries := range bySet {
		for chunk := range slices.Chunk(entries, maxElements) {
			b.err = errors.Join(b.err, send(&nftables.Set{Table: set.table, Name: set.set}, chunk))
		}
	}
}

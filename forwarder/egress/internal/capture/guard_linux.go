package capture

import (
	"errors"
	"fmt"
	"math/rand/v2"

	"github.com/google/nftables"
)

// aliveMark is a bit of a datagram's mark. The guard sets it, and the lasting table, in the very next steps, requires and clears it.
const aliveMark = 1 << 27

// A guard is a pair of tables that the process owns: the kernel deletes them with the socket that made
// them, and lets nobody else do so. They and the lasting tables each keep sandboxes in when the other is gone.
//
// Datagrams go through the kernel alone, so they would go on leaving, under a policy that nobody updates,
// once the service had died. Without a guard they lack [aliveMark], and the lasting table rejects them.
//
// A firewall's reload deletes the lasting tables. Until they are back, the guard drops what they
// would have redirected or rejected, and the datagrams whose mark they have not cleared.
type guard struct {
	*conn
	inet, bridge *nftables.Table
}

func newGuard(config Config, l links) (_ *guard, err error) {
	name := fmt.Sprintf("%s_owner_%016x", tableName, rand.Uint64())
	g := &guard{inet: &nftables.Table{Family: inetTable.Family, Name: name}, bridge: &nftables.Table{Family: bridgeTable.Family, Name: name}}
	if g.conn, err = dial(); err != nil {
		return nil, err
	}
	g.extendDeadline()
	if err := errors.Join(g.addOwnedTable(g.inet), g.addOwnedTable(g.bridge)); err != nil {
		g.close()
		return nil, fmt.Errorf("add a table that ends with the process, which needs Linux 5.13: %w", firstCause(err))
	}
	b := &batch{Conn: g.Conn, networks: config.Networks}
	g.addRules(b, config.Port)
	if err := g.send(b, delta{add: l.elements()}); err != nil {
		g.close()
		return nil, err
	}
	return g, nil
}

func (g *guard) addRules(b *batch, port uint16) {
	const beforeLasting, afterLasting = -1, 1 // whose rules tell the sender, and count
	b.addSet(deviceSet(g.inet, devices))
	b.hook(g.inet, "alive", nftables.ChainTypeFilter, nftables.ChainHookPrerouting, markPriority).fromNetworks(notTCP, setMark(aliveMark, aliveMark))

	input := b.chain(g.inet, "governed_input")
	input.acceptOnWorker(port)
	input.rule(drop)
	b.hook(g.inet, "input", nftables.ChainTypeFilter, nftables.ChainHookInput, afterLasting).sendGoverned(input)

	forward := b.chain(g.inet, "governed_forward")
	forward.rule(tcp, isReply, isTranslated, accept)
	forward.fromNetworks(notTCP, lacksMark(aliveMark), accept)
	forward.rule(drop)
	c := b.hook(g.inet, "forward", nftables.ChainTypeFilter, nftables.ChainHookForward, afterLasting)
	c.sendGoverned(forward)
	c.rule(lacksMark(aliveMark), accept)
	c.repliesToNetworks(drop)

	// A reply is marked only here, as it has the worker's address until masquerading is undone.
	b.hook(g.inet, "alive_replies", nftables.ChainTypeFilter, nftables.ChainHookForward, beforeLasting).repliesToNetworks(setMark(aliveMark, aliveMark))

	b.addSet(deviceSet(g.bridge, ports))
	b.isolatePorts(g.bridge)
}

// follow takes a change of the host's devices. After an error the guard must be replaced.
func (g *guard) follow(d delta) error {
	if d.empty() {
		return nil
	}
	g.extendDeadline()
	return g.send(&batch{Conn: g.Conn}, d)
}

func (g *guard) send(b *batch, d delta) error {
	b.addDelta(delta{add: g.own(d.add), remove: g.own(d.remove)})
	if b.err == nil {
		b.err = b.Flush()
	}
	return firstCause(b.err)
}

// own returns the guard's counterparts of elements of the lasting tables.
func (g *guard) own(list []element) (own []element) {
	for _, e := range list {
		if e.table == inetTable {
			e.table = g.inet
		} else {
			e.table = g.bridge
		}
		own = append(own, e)
	}
	return own
}

package capture

import (
	"errors"
	"net/netip"
	"slices"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/sandmesh/sandmesh/internal/policy"
)

const tableName = "sandmesh"

var (
	inetTable   = &nftables.Table{Family: nftables.TableFamilyINet, Name: tableName}
	bridgeTable = &nftables.Table{Family: nftables.TableFamilyBridge, Name: tableName}
)

// The sets. One of addresses exists twice, with 4 and with 6 after its name.
const (
	devices    = "devices"    // that lead to the governed networks
	ports      = "ports"      // of the bridges among those
	bindings   = "bindings"   // a device's name, and the address that it alone may send from
	bound      = "bound"      // the addresses in bindings
	senders    = "senders"    // a hardware address, and the address that it alone may send from
	hasSender  = "has_sender" // the addresses in senders
	unbound    = "unbound"    // the addresses of rows that name no device
	datagrams  = "datagrams"  // sources that may send UDP and ping
	exceptions = "exceptions" // for some of those, the chain that says where not
	flowMarks  = "flow_marks" // for each of those, the mark that it gives its flows
	ownFlows   = "own_flows"  // the same pairs as keys, since a rule cannot compare with a map's value
	members    = "members"

	// The kernel fills these, with a limit or a counter for each address.
	flowLimits  = "flow_limits"
	queryLimits = "query_limits"
	noteLimits  = "note_limits"
	sent        = "sent"
	received    = "received"
)

const (
	// A sandbox may open flows and send queries at these rates. What exceeds them is dropped before it takes
	// room in the connection tracker or the service's sockets, which all sandboxes share.
	flowsPerSecond, flowBurst    = 250, 4096
	queriesPerSecond, queryBurst = 500, 1024

	// maxAddresses bounds each set that the kernel fills, and forgetAfter is how long an unused entry stays.
	maxAddresses = 1 << 17
	forgetAfter  = time.Minute
)

// Priorities in the prerouting hook. All come after connection tracking, at -200, and before
// the -100 at which Docker, Podman and CNI plugins translate addresses.
const (
	markPriority     = -146
	screenPriority   = -145
	unmarkPriority   = -144
	redirectPriority = -140
)

// bridgePriority is that family's "filter", ahead of br_netfilter.
const bridgePriority = -200

// A batch gathers one transaction.
type batch struct {
	*nftables.Conn
	networks []netip.Prefix
	err      error
}

// A chain takes rules.
type chain struct {
	*batch
	nft *nftables.Chain
}

func (b *batch) chain(table *nftables.Table, name string) chain {
	return chain{b, b.AddChain(&nftables.Chain{Table: table, Name: name})}
}

// hook adds a base chain. Its policy is to accept, which only means that other tables decide.
func (b *batch) hook(table *nftables.Table, name string, kind nftables.ChainType, at *nftables.ChainHook, priority nftables.ChainPriority) chain {
	return chain{b, b.AddChain(&nftables.Chain{Table: table, Name: name, Type: kind, Hooknum: at, Priority: &priority})}
}

func (c chain) rule(terms ...term) {
	c.AddRule(&nftables.Rule{Table: c.nft.Table, Chain: c.nft, Exprs: slices.Concat(terms...)})
}

// fromNetworks adds a rule for packets whose source is governed.
func (c chain) fromNetworks(terms ...term) {
	for _, network := range c.networks {
		c.rule(familyOf(network.Addr()).source().within(network), slices.Concat(terms...))
	}
}

// repliesToNetworks adds a rule for the datagrams that answer a governed address.
func (c chain) repliesToNetworks(terms ...term) {
	for _, network := range c.networks {
		c.rule(notTCP, isReply, familyOf(network.Addr()).destination().within(network), slices.Concat(terms...))
	}
}

// sendGoverned passes on what a sandbox may have sent. The device counts as well as the source, or a
// sandbox could leave by taking an address that is not governed, as its link-local IPv6 one is.
func (c chain) sendGoverned(to chain) {
	c.rule(fromLoopback, accept) // the host has addresses in the governed networks too
	c.rule(metaIn(expr.MetaKeyIIF, devices), goTo(to.nft.Name))
	c.fromNetworks(goTo(to.nft.Name))
}

func (c chain) acceptNeighbourDiscovery() {
	for _, kind := range []byte{routerSolicitation, neighbourSolicitation, neighbourAdvertisement} {
		c.rule(ipv6.is(), ipv6.icmpType(kind), accept)
	}
}

// acceptOnWorker passes all that a sandbox may send to the worker itself.
func (c chain) acceptOnWorker(port uint16) {
	c.rule(tcp, dport(port), isTranslated, accept)
	c.rule(isReply, accept) // to the forwarder's tunnels
	c.rule(udp, dport(port), isTranslated, accept)
	c.acceptNeighbourDiscovery()
}

func (b *batch) addSet(set *nftables.Set) {
	set.ID = 1 // no rule finds a set by its id, and for 0 the library would count in a global variable
	b.err = errors.Join(b.err, b.AddSet(set, nil))
}

// replace begins a table anew. Adding it first makes deleting it succeed.
func (b *batch) replace(table *nftables.Table) {
	b.AddTable(table)
	b.DelTable(table)
	b.AddTable(table)
	b.AddObj(&nftables.CounterObj{Table: table, Name: forged})
	b.AddObj(&nftables.CounterObj{Table: table, Name: notAllowed})
	for _, f := range families {
		b.addSet(&nftables.Set{Table: table, Name: bindings + f.suffix, KeyType: nftables.MustConcatSetType(nftables.TypeIFName, f.key)})
		b.addSet(&nftables.Set{Table: table, Name: bound + f.suffix, KeyType: f.key})
	}
}

// The chains that end a packet's way with an error to its sender, which would otherwise wait for a timeout.
const (
	refuseChain       = "refuse"
	unidentifiedChain = "refuse_unidentified"
)

func (b *batch) addInetTable(port uint16) {
	b.replace(inetTable)
	b.AddObj(&nftables.CounterObj{Table: inetTable, Name: unidentified})
	b.AddObj(&nftables.CounterObj{Table: inetTable, Name: flood})
	b.addSet(deviceSet(inetTable, devices))
	for _, f := range families {
		for _, name := range []string{unbound, datagrams, members} {
			b.addSet(&nftables.Set{Table: inetTable, Name: name + f.suffix, KeyType: f.key})
		}
		b.addSet(&nftables.Set{Table: inetTable, Name: exceptions + f.suffix, KeyType: f.key, IsMap: true, DataType: nftables.TypeVerdict})
		b.addSet(&nftables.Set{Table: inetTable, Name: flowMarks + f.suffix, KeyType: f.key, IsMap: true, DataType: nftables.TypeMark})
		b.addSet(&nftables.Set{Table: inetTable, Name: ownFlows + f.suffix, KeyType: nftables.MustConcatSetType(f.key, nftables.TypeMark)})
		b.addNoteSets(f)
		for _, name := range []string{flowLimits, queryLimits, noteLimits, sent, received} {
			b.addSet(&nftables.Set{Table: inetTable, Name: name + f.suffix, KeyType: f.key, Dynamic: true, HasTimeout: true, Timeout: forgetAfter, Size: maxAddresses})
		}
	}
	for name, reason := range map[string]string{refuseChain: notAllowed, unidentifiedChain: unidentified} {
		c := b.chain(inetTable, name)
		c.rule(count(reason))
		c.rule(tcp, sendReset)
		c.rule(sendUnreachable)
	}
	b.addScreen()
	b.addRedirect(port)
	b.addInput(port)
	b.addForward()
}

func deviceSet(table *nftables.Table, name string) *nftables.Set {
	return &nftables.Set{Table: table, Name: name, KeyType: nftables.TypeIFIndex, KeyByteOrder: binaryutil.NativeEndian}
}

// addScreen judges packets as they arrive, while they still have the destination that the sandbox gave them.
func (b *batch) addScreen() {
	refuse := goTo(refuseChain)

	toInternal := b.chain(inetTable, "to_internal")
	toInternal.rule(tcp, accept) // the service judges it
	toInternal.rule(refuse)

	tooFast := b.chain(inetTable, "too_fast")
	for _, f := range families {
		tooFast.rule(f.source().addTo(flooded))
	}
	tooFast.rule(count(flood), drop)

	identified := b.chain(inetTable, "identified")
	for _, f := range families {
		identified.rule(udp, dport(53), f.source().update(queryLimits, rateOver(queriesPerSecond, queryBurst)), goTo(tooFast.nft.Name))
	}
	identified.rule(udp, dport(53), accept)
	for _, f := range families {
		identified.rule(opensFlow, f.source().update(flowLimits, rateOver(flowsPerSecond, flowBurst)), goTo(tooFast.nft.Name))
		identified.rule(udp, opensFlow, f.source().update(noteLimits, rateWithin(notesPerSecond, noteBurst)), f.addFlowTo(flows))
		identified.rule(f.destination().in(members), goTo(toInternal.nft.Name))
	}
	identified.rule(tcp, dport(53), accept)
	for _, network := range slices.Concat(policy.InternalRanges(), b.networks) {
		identified.rule(familyOf(network.Addr()).destination().within(network), goTo(toInternal.nft.Name))
	}
	identified.rule(toThisHost, refuse) // a public address of the worker's that the catalog does not know
	identified.rule(tcp, accept)
	identified.rule(lacksMark(aliveMark), refuse)
	for _, f := range families {
		identified.rule(f.source().notIn(datagrams), refuse)
		identified.rule(f.source().vmap(exceptions))
		identified.rule(f.source().markFlow())
		identified.rule(f.is(), f.icmpType(f.echo), accept)
	}
	identified.rule(udp, accept)
	identified.rule(refuse)

	governed := b.chain(inetTable, "governed")
	governed.acceptNeighbourDiscovery()
	governed.rule(noReversePath, count(forged), drop)
	governed.rule(tcp, isTranslated, accept) // most packets: those of an open connection to the service
	// An ICMP error counts as a reply in whichever flow it quotes, even another's, and would carry any bytes to that flow's owner.
	governed.rule(notTCP, isRelated, drop)
	governed.rule(isReply, accept)
	governed.rule(isInvalid, drop) // a reset for a stray segment would end its connection
	for _, f := range families {
		known := goTo(identified.nft.Name)
		governed.rule(f.source().boundTo(expr.MetaKeyIIFNAME, true), known)
		governed.rule(iifkind("bridge"), f.source().in(bound), known) // the bridge's table has checked the port
		// The reverse path is proof enough on a device that only one sandbox can send on.
		governed.rule(iifkind("veth"), f.source().in(unbound), known)
		governed.rule(iifkind("tun"), f.source().in(unbound), known)
	}
	governed.rule(goTo(unidentifiedChain))

	b.hook(inetTable, "screen", nftables.ChainTypeFilter, nftables.ChainHookPrerouting, screenPriority).sendGoverned(governed)
	b.hook(inetTable, "unmark", nftables.ChainTypeFilter, nftables.ChainHookPrerouting, unmarkPriority).fromNetworks(notTCP, setMark(aliveMark, 0))
}

var notTCP = metaIsNot(expr.MetaKeyL4PROTO, []byte{unix.IPPROTO_TCP})

func (b *batch) addRedirect(port uint16) {
	c := b.hook(inetTable, "to_service", nftables.ChainTypeNAT, nftables.ChainHookPrerouting, redirectPriority)
	c.rule(fromLoopback, accept)
	c.fromNetworks(tcp, redirect(port))
	c.fromNetworks(udp, dport(53), redirect(port))
}

// addInput leaves a sandbox nothing on the worker but the service, and the service to nobody else.
func (b *batch) addInput(port uint16) {
	governed := b.chain(inetTable, "governed_input")
	governed.acceptOnWorker(port)
	governed.rule(goTo(refuseChain))

	c := b.hook(inetTable, "input", nftables.ChainTypeFilter, nftables.ChainHookInput, 0)
	c.sendGoverned(governed)
	c.rule(tcp, dport(port), opensFlow, goTo(refuseChain))
	c.rule(udp, dport(port), opensFlow, goTo(refuseChain))
}

// addForward stops what the screen had to let by: flows that are older than the tables,
// those whose destination another table has changed since, and replies to strangers.
func (b *batch) addForward() {
	refuse := goTo(refuseChain)
	governed := b.chain(inetTable, "governed_forward")
	governed.rule(isReply, isTranslated, accept) // through a port that the operator has published, as with docker run -p
	governed.rule(isReply, refuse)
	governed.rule(isTranslated, refuse)
	governed.rule(udp, dport(53), refuse)
	for _, f := range families {
		governed.rule(udp, f.source().update(sent, &expr.Counter{}), accept)
		governed.rule(f.is(), f.icmpType(f.echo), f.source().update(sent, &expr.Counter{}), accept)
	}
	governed.rule(udp, accept)
	governed.rule(refuse)

	replies := b.addReplies()
	c := b.hook(inetTable, "forward", nftables.ChainTypeFilter, nftables.ChainHookForward, 0)
	c.sendGoverned(governed)
	c.repliesToNetworks(goTo(replies.nft.Name))
}

// addReplies judges each datagram that comes back to a sandbox. The tracker keeps a flow for as long as the
// far end sends, past a tightened policy and into the address's next tenancy. Deleting flows would take a
// walk over those of all sandboxes. Instead each datagram that leaves marks its flow with its tenant, and a
// reply needs the present tenant's mark and policy. So the transaction that makes a change also ends
// the flows, and nothing has to be remembered over a restart.
func (b *batch) addReplies() chain {
	c := b.chain(inetTable, "replies")
	c.rule(lacksMark(aliveMark), count(notAllowed), drop) // with no service, the address may have changed hands unseen
	c.rule(setMark(aliveMark, 0))
	for _, f := range families {
		c.rule(f.destination().vmap(exceptions))
		c.rule(f.destination().ownsFlow(), f.destination().update(received, &expr.Counter{}), accept)
		c.rule(f.destination().ownsFlow(), accept) // the set of counters is full
	}
	c.rule(count(notAllowed), drop)
	return c
}

// addExceptions adds a chain that takes both directions of a flow.
func (b *batch) addExceptions(name string, list []Exception) {
	c := b.chain(inetTable, name)
	for _, e := range list {
		c.rule(isReply, e.matches(family.source, sport), count(notAllowed), drop)
	}
	c.rule(isReply, goBack)
	for _, e := range list {
		c.rule(e.matches(family.destination, dport), goTo(refuseChain))
	}
}

// matches takes the parts of a packet that name the far end.
func (e Exception) matches(address func(family) field, port func(uint16) term) (match term) {
	if e.Network.IsValid() {
		match = address(familyOf(e.Network.Addr())).within(e.Network)
	}
	if e.Port != 0 {
		match = slices.Concat(match, udp, port(e.Port))
	}
	return match
}

// addBridgeTable makes each port of a bridge as good as a cable of its own to the worker.
func (b *batch) addBridgeTable() {
	b.replace(bridgeTable)
	b.addSet(deviceSet(bridgeTable, ports))
	for _, f := range families {
		b.addSet(&nftables.Set{Table: bridgeTable, Name: senders + f.suffix, KeyType: nftables.MustConcatSetType(nftables.TypeEtherAddr, f.key)})
		b.addSet(&nftables.Set{Table: bridgeTable, Name: hasSender + f.suffix, KeyType: f.key})
	}

	in := b.hook(bridgeTable, "screen", nftables.ChainTypeFilter, nftables.ChainHookPrerouting, bridgePriority)
	for _, claim := range []field{ipv4.source().inFrame(), ipv6.source().inFrame(), arpSender(), advertisedTarget()} {
		in.rule(claim.in(bound), claim.boundTo(expr.MetaKeyIIFNAME, false), count(forged), drop)
		in.rule(claim.in(hasSender), claim.fromOtherMAC(), count(forged), drop) // the next sandbox may have the device's name too
	}
	for _, kind := range []uint16{unix.ETH_P_IP, unix.ETH_P_IPV6, unix.ETH_P_ARP} {
		in.rule(etherType(kind), accept)
	}
	// Nested VLAN tags would hide a forged source from the rules above, and the host would then strip them.
	in.rule(metaIn(expr.MetaKeyIIF, ports), count(notAllowed), drop)

	b.isolatePorts(bridgeTable)

	// A neighbour that takes a sandbox's hardware address still gets none of its packets.
	out := b.hook(bridgeTable, "output", nftables.ChainTypeFilter, nftables.ChainHookOutput, bridgePriority)
	for _, f := range families {
		to := f.destination().inFrame()
		out.rule(to.in(bound), to.boundTo(expr.MetaKeyOIFNAME, false), drop)
	}
}

func (b *batch) isolatePorts(table *nftables.Table) {
	across := b.hook(table, "forward", nftables.ChainTypeFilter, nftables.ChainHookForward, bridgePriority)
	across.rule(metaIn(expr.MetaKeyIIF, ports), drop)
	across.rule(metaIn(expr.MetaKeyOIF, ports), drop)
	for _, network := range b.networks { // for ports that were added while the service was not running
		across.rule(familyOf(network.Addr()).source().inFrame().within(network), drop)
	}
}

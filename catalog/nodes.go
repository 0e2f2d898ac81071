package catalog

import (
	"cmp"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/policy"
)

// A Node is a member, as it describes itself and as its certificate allows.
type Node struct {
	identity.Member
	NodeInfo
	Draining bool // set by any writer, with `sandmesh drain`
}

// NodeInfo is the part of its own row that a node is free to choose.
type NodeInfo struct {
	Region        string
	Advertise     netip.Addr // underlay address
	GossipPort    uint16
	PeerPort      uint16
	BackhaulMode  string // as configured; all but "direct" speak WireGuard
	BackhaulPort  uint16
	WireGuardKey  [32]byte
	ForwarderPort uint16
	PublicIPs     []netip.Addr  // an edge's addresses for DNS
	HTTPSPort     uint16        // an edge's public port, for URLs
	Serving       bool          // an edge that is synced, serving TLS and not cut off
	Version       string        // of its sandmesh binary
	Level         Level         // the lowest among its running services
	NoDNS         bool          // an edge that does not serve DNS
	SharedAddrs   []netip.Addr  // a worker's addresses, loopback aside, that sandboxes may share port by port
	EgressPort    uint16        // on which an edge takes workers' tunnels
	Egress        policy.Worker // what a worker's egress service governs
	OutboundOnly  bool          // a worker that accepts no connection, and has no Advertise
}

var (
	nodesTable = &descriptor{
		id:     Nodes,
		signed: &signing{mayWrite: describesItself},
		materialize: func(_ txn, r *row.Row) (engine.Index, error) {
			return engine.Index{Owner: sqlite.Nullable(nameIn(r))}, nil
		},
		changed: nodeChanged,
	}
	drainsTable = &descriptor{
		id:      drains,
		changed: func(t txn, name string, _, _ engine.Stored) { relistNode(t, name, false) },
	}
	removalsTable = &descriptor{id: removals, signed: &signing{}, changed: removalChanged}
)

// describesItself reports whether a node's row is its author's own, and claims just what the certificate grants.
func describesItself(author identity.Member, r *row.Row) bool {
	claimed, granted := r.Fields(0), encodeGrant(author)
	return r.Key == author.Key.String() && slices.Equal(claimed.At[:nodeEphemeral+1], granted.At[:nodeEphemeral+1])
}

// A node's row is keyed by its key in hex, so a name can be used again. Its
// first part repeats what its certificate grants, which spares readers the parsing.
const (
	nodeName = iota
	nodeKey
	nodeRoles
	nodeReadOnly
	nodeEphemeral
)

// Its second part is its NodeInfo.
const (
	infoRegion = iota
	infoAdvertise
	infoGossipPort
	infoPeerPort
	infoBackhaulMode
	infoBackhaulPort
	infoWireGuardKey
	infoForwarderPort
	infoPublicIPs
	infoHTTPSPort
	infoServing
	infoVersion
	infoLevel
	infoNoDNS
	infoSharedAddrs
	infoEgressPort
	infoOutboundOnly
)

func encodeGrant(m identity.Member) row.Fields {
	var f row.Fields
	f.At[nodeName], f.At[nodeKey] = m.Name, string(m.Key[:])
	f.SetInt(nodeRoles, int64(m.Roles))
	f.SetBool(nodeReadOnly, m.ReadOnly)
	f.SetInt(nodeEphemeral, int64(m.Ephemeral))
	return f
}

func encodeInfo(n NodeInfo) string {
	var f row.Fields
	f.At[infoRegion], f.At[infoBackhaulMode], f.At[infoVersion] = n.Region, n.BackhaulMode, n.Version
	f.At[infoAdvertise], f.At[infoWireGuardKey] = string(n.Advertise.AsSlice()), string(n.WireGuardKey[:])
	f.SetInt(infoGossipPort, int64(n.GossipPort))
	f.SetInt(infoPeerPort, int64(n.PeerPort))
	f.SetInt(infoBackhaulPort, int64(n.BackhaulPort))
	f.SetInt(infoForwarderPort, int64(n.ForwarderPort))
	f.SetInt(infoHTTPSPort, int64(n.HTTPSPort))
	f.SetBool(infoServing, n.Serving)
	f.SetInt(infoLevel, int64(n.Level))
	f.SetBool(infoNoDNS, n.NoDNS)
	f.SetBool(infoOutboundOnly, n.OutboundOnly)
	f.SetInt(infoEgressPort, int64(n.EgressPort))
	f.At[infoPublicIPs], f.At[infoSharedAddrs] = encodeAddrs(n.PublicIPs), encodeAddrs(n.SharedAddrs)
	return f.Encode()
}

func encodeAddrs(addrs []netip.Addr) string {
	var field []byte
	for _, addr := range addrs {
		field = row.AppendString(field, string(addr.AsSlice()))
	}
	return string(field)
}

func decodeAddrs(field string) (addrs []netip.Addr) {
	for d := (row.Decoder{Rest: field}); d.Rest != ""; {
		if addr, ok := netip.AddrFromSlice([]byte(d.Text())); ok {
			addrs = append(addrs, addr)
		}
	}
	return addrs
}

func nodeOf(r *row.Row) Node {
	grant, f := r.Fields(0), r.Fields(1)
	var n Node
	n.Name, n.Roles, n.ReadOnly = grant.At[nodeName], identity.Roles(grant.Int(nodeRoles)), grant.Bool(nodeReadOnly)
	n.Ephemeral, n.Cert = time.Duration(grant.Int(nodeEphemeral)), []byte(r.Cert)
	n.Confined = n.ReadOnly && identity.IsConfined(n.Cert) // the first release would refuse a grant part that said so
	copy(n.Key[:], grant.At[nodeKey])
	n.NodeInfo = NodeInfo{
		Region: f.At[infoRegion], BackhaulMode: f.At[infoBackhaulMode], Version: f.At[infoVersion],
		GossipPort: portOf(f.Int(infoGossipPort)), PeerPort: portOf(f.Int(infoPeerPort)),
		BackhaulPort: portOf(f.Int(infoBackhaulPort)), ForwarderPort: portOf(f.Int(infoForwarderPort)),
		HTTPSPort: portOf(f.Int(infoHTTPSPort)), Serving: f.Bool(infoServing),
		Level: max(Level(f.Int(infoLevel)), Level1), NoDNS: f.Bool(infoNoDNS), EgressPort: portOf(f.Int(infoEgressPort)),
	}
	n.OutboundOnly = f.Bool(infoOutboundOnly) && n.Roles == identity.Worker
	n.Advertise, _ = netip.AddrFromSlice([]byte(f.At[infoAdvertise]))
	copy(n.WireGuardKey[:], f.At[infoWireGuardKey])
	n.PublicIPs, n.SharedAddrs = decodeAddrs(f.At[infoPublicIPs]), decodeAddrs(f.At[infoSharedAddrs])
	n.Egress = decodeGoverned(r.Fields(2))
	return n
}

// readNode reads a member. If two control nodes gave one name to two keys, the lower key has it.
func readNode(v *engine.View, name string) (Node, error) {
	rows := v.Owned(Nodes, name)
	if len(rows) == 0 {
		return Node{}, cmp.Or(v.Err, ErrNotFound)
	}
	n := nodeOf(rows[0])
	n.Draining = v.Load(drains, name).Served()
	return n, nil
}

func readNodes(v *engine.View) []Node {
	nodes, draining := convert(v.All(Nodes), nodeOf), v.All(drains)
	slices.SortStableFunc(nodes, func(a, b Node) int { return strings.Compare(a.Name, b.Name) })
	nodes = slices.CompactFunc(nodes, func(a, b Node) bool { return a.Name == b.Name })
	for i := range nodes {
		nodes[i].Draining = slices.ContainsFunc(draining, func(r *row.Row) bool { return r.Key == nodes[i].Name })
	}
	return nodes
}

func isRemoved(v *engine.View, hexKey string) bool {
	return v.Number(`SELECT 1 FROM _rows WHERE tbl = ? AND key = ?`, int(removals), hexKey) != 0 || v.Withholds(removals, hexKey, nil)
}

// nameIn reads the name in a node's row or in a removal.
func nameIn(r *row.Row) string { return r.Fields(0).At[nodeName] }

func nodeChanged(t txn, hexKey string, was, now engine.Stored) {
	if hexKey == t.tables.self.Key.String() {
		closeFileToOldBuilds(t)
	}
	r := cmp.Or(now.LiveRow(), was.Row)
	grant := r.Fields(0)
	relistNode(t, nameIn(r), identity.Roles(grant.Int(nodeRoles)).Has(identity.Edge))
	before, after := was.LiveRow().Fields(1), now.LiveRow().Fields(1)
	if name := nameIn(r); name != "" && (before.At[infoLevel] != after.At[infoLevel] || before.At[infoSharedAddrs] != after.At[infoSharedAddrs]) {
		findContests(t, name)
	}
}

// removalChanged drops the row of the member that a removal names. If that is this node, its rows
// are out of date from here on, so the catalog stops being ready and the edge serves none of them.
func removalChanged(t txn, hexKey string, was, now engine.Stored) {
	if hexKey == t.tables.self.Key.String() {
		t.BecomeUnready()
	}
	name := nameIn(cmp.Or(now.LiveRow(), was.Row))
	node := t.Load(Nodes, hexKey)
	if node.Row == nil {
		relistNode(t, name, false)
		return
	}
	t.Drop(node)
	feed(t, Change{Table: Events, Key: name, Event: "node_removed"})
}

// relistNode brings the public row with that name in step with the member's row, its drain and its removal.
func relistNode(t txn, name string, edge bool) {
	n, err := readNode(&t.View, name)
	if err == nil {
		listNode(t, n)
	} else {
		t.Exec(`DELETE FROM nodes WHERE name = ?`, name)
	}
	if edge {
		chooseURLPort(t)
	}
	feed(t, Change{Table: Nodes, Key: name, Deleted: err != nil})
}

func listNode(t txn, n Node) {
	var address sqlite.Nullable
	if n.Advertise.IsValid() {
		address = sqlite.Nullable(n.Advertise.String())
	}
	if !n.Roles.Has(identity.Edge) {
		n.HTTPSPort = 0
	}
	t.Exec(`REPLACE INTO nodes (name, region, roles, read_only, draining, address, https_port, version) VALUES (?, ?, ?, ?, ?, ?, ?, ?)`,
		n.Name, n.Region, n.Roles.String(), n.ReadOnly, n.Draining, address, int(n.HTTPSPort), n.Version)
}

// chooseURLPort picks the port that URLs name: none if any edge is on 443, else the lowest.
func chooseURLPort(t txn) {
	urlPort := ""
	if port := t.Number(`SELECT https_port FROM nodes WHERE https_port > 0 ORDER BY https_port <> 443, https_port LIMIT 1`); port != 0 && port != 443 {
		urlPort = ":" + strconv.FormatInt(port, 10)
	}
	if urlPort != t.tables.naming.urlPort {
		t.Exec(`UPDATE _meta SET url_port = ?`, urlPort)
		setNaming(t, readNaming(&t.View))
	}
}

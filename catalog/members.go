package catalog

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sandmesh/sandmesh/catalog/internal/check"
	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
	"github.com/sandmesh/sandmesh/internal/identity"
)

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
	var ips []byte
	for _, ip := range n.PublicIPs {
		ips = row.AppendString(ips, string(ip.AsSlice()))
	}
	f.At[infoPublicIPs] = string(ips)
	return f.Encode()
}

func nodeOf(r *row.Row) Node {
	grant, f := r.Fields(0), r.Fields(1)
	var n Node
	n.Name, n.Roles, n.ReadOnly = grant.At[nodeName], identity.Roles(grant.Int(nodeRoles)), grant.Bool(nodeReadOnly)
	n.Ephemeral, n.Cert = time.Duration(grant.Int(nodeEphemeral)), []byte(r.Cert)
	copy(n.Key[:], grant.At[nodeKey])
	n.NodeInfo = NodeInfo{
		Region: f.At[infoRegion], BackhaulMode: f.At[infoBackhaulMode], Version: f.At[infoVersion],
		GossipPort: portOf(f.Int(infoGossipPort)), PeerPort: portOf(f.Int(infoPeerPort)),
		BackhaulPort: portOf(f.Int(infoBackhaulPort)), ForwarderPort: portOf(f.Int(infoForwarderPort)),
		HTTPSPort: portOf(f.Int(infoHTTPSPort)), Serving: f.Bool(infoServing),
	}
	n.Advertise, _ = netip.AddrFromSlice([]byte(f.At[infoAdvertise]))
	copy(n.WireGuardKey[:], f.At[infoWireGuardKey])
	for d := (row.Decoder{Rest: f.At[infoPublicIPs]}); d.Rest != ""; {
		if ip, ok := netip.AddrFromSlice([]byte(d.Text())); ok {
			n.PublicIPs = append(n.PublicIPs, ip)
		}
	}
	return n
}

// node reads a member. If two control nodes gave one name to two keys, the lower key has it.
func (v *view) node(name string) (Node, error) {
	rows := v.owned(Nodes, name)
	if len(rows) == 0 {
		return Node{}, cmp.Or(v.err, ErrNotFound)
	}
	n := nodeOf(rows[0])
	n.Draining = v.load(drains, name).served()
	return n, nil
}

func (v *view) nodes() []Node {
	nodes, draining := convert(v.all(Nodes), nodeOf), v.all(drains)
	slices.SortStableFunc(nodes, func(a, b Node) int { return strings.Compare(a.Name, b.Name) })
	nodes = slices.CompactFunc(nodes, func(a, b Node) bool { return a.Name == b.Name })
	for i := range nodes {
		nodes[i].Draining = slices.ContainsFunc(draining, func(r *row.Row) bool { return r.Key == nodes[i].Name })
	}
	return nodes
}

func (v *view) removed(hexKey string) bool {
	return v.number(`SELECT 1 FROM _rows WHERE tbl = ? AND key = ?`, int(removals), hexKey) != 0
}

// memberSaved follows a change of a node's row, of its drain or of its removal.
func (t *txn) memberSaved(table Table, key string, r *row.Row) {
	name := key
	if table != drains {
		name = r.Fields(0).At[nodeName]
	}
	if table == removals {
		if node := t.load(Nodes, key); node.Row != nil {
			t.drop(node)
			t.feed(Change{Table: Events, Key: name, Event: "node_removed"})
			return
		}
	}
	n, err := t.node(name)
	if err == nil {
		t.showNode(n)
	} else {
		t.exec(`DELETE FROM nodes WHERE name = ?`, name)
	}
	if grant := r.Fields(0); table == Nodes && identity.Roles(grant.Int(nodeRoles)).Has(identity.Edge) {
		t.chooseURLPort()
	}
	t.feed(Change{Table: Nodes, Key: name, Deleted: err != nil})
}

func (t *txn) showNode(n Node) {
	var address sqlite.Nullable
	if n.Advertise.IsValid() {
		address = sqlite.Nullable(n.Advertise.String())
	}
	if !n.Roles.Has(identity.Edge) {
		n.HTTPSPort = 0
	}
	t.exec(`REPLACE INTO nodes (name, region, roles, read_only, draining, address, https_port, version) VALUES (?, ?, ?, ?, ?, ?, ?, ?)`,
		n.Name, n.Region, n.Roles.String(), n.ReadOnly, n.Draining, address, int(n.HTTPSPort), n.Version)
}

// chooseURLPort picks the port that URLs name: none if any edge is on 443, else the lowest.
func (t *txn) chooseURLPort() {
	urlPort := ""
	if port := t.number(`SELECT https_port FROM nodes WHERE https_port > 0 ORDER BY https_port <> 443, https_port LIMIT 1`); port != 0 && port != 443 {
		urlPort = ":" + strconv.FormatInt(port, 10)
	}
	if urlPort != t.naming.urlPort {
		t.exec(`UPDATE _meta SET url_port = ?`, urlPort)
		t.rename()
	}
}

// SetNodeInfo writes this node's own row, if it differs. The store need not be ready.
func (s *Store) SetNodeInfo(ctx context.Context, info NodeInfo) error {
	info.PublicIPs = slices.Clone(info.PublicIPs)
	_, err := s.submit(ctx, &job{run: func(t *txn) error {
		s.info = &info
		return t.assertOwnRow()
	}})
	return err
}

// assertOwnRow also runs after a merge: a row from an earlier boot, whose clock was ahead, can beat this boot's.
func (t *txn) assertOwnRow() error {
	self := t.store.self
	if t.removed(self.Key.String()) {
		return ErrRemoved
	}
	grant := encodeGrant(self.Member)
	return t.putSigned(Nodes, self.Key.String(), grant.Encode(), encodeInfo(*t.store.info))
}

// SetDraining takes a member out of service, or puts it back. Any writer may.
func (s *Store) SetDraining(ctx context.Context, name string, draining bool) error {
	_, err := s.Update(ctx, func(tx *Tx) error {
		if _, err := tx.t.node(name); err != nil {
			return fmt.Errorf("node %s: %w", name, err)
		}
		return tx.t.setDraining(name, draining)
	})
	return err
}

func (t *txn) setDraining(name string, draining bool) error {
	if draining {
		return t.putFields(drains, name, func(*row.Fields) {})
	}
	if err := t.delete(drains, name); !errors.Is(err, ErrNotFound) {
		return err
	}
	return nil
}

// RemoveKey revokes a member's key for good, even if its row has never arrived, and pauses
// its sandboxes. Only a control node may.
func (s *Store) RemoveKey(ctx context.Context, name string, key identity.Key) error {
	switch {
	case s.self.Authority == nil:
		return errors.New("only a control node can remove a node; run this on one")
	case key == s.self.Key:
		return errors.New("a node cannot remove itself; run this on another control node")
	}
	_, err := s.Update(ctx, func(tx *Tx) error { return tx.t.removeNode(name, key) })
	return err
}

func (t *txn) removeNode(name string, key identity.Key) error {
	var value row.Fields
	value.At[nodeName] = name
	if err := t.putSigned(removals, key.String(), value.Encode()); err != nil {
		return err
	}
	if _, err := t.node(name); err == nil {
		return nil // another key has the name, and its sandboxes
	}
	for _, r := range t.onWorker(name) {
		c := columnsOf(r)
		c.State = "paused"
		ports, _ := check.Ports(c.Ports) // checked when the row was stored
		stamp := t.nextStamp(r)
		if _, err := t.write(Sandboxes, r.Key, held{Row: r}, stamp, c.parts(r, ports, stamp), make([]bool, sandboxParts)); err != nil {
			return err
		}
	}
	return t.setDraining(name, false)
}

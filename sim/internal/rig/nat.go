package rig

import (
	"context"
	"net/netip"
)

// masquerade lets nothing in that was not asked for, and gives each flow a port that nobody can guess.
const masquerade = `table inet nat {
	chain out { type nat hook postrouting priority srcnat; oifname "eth0" meta nfproto ipv4 masquerade fully-random; }
	chain in { type filter hook input priority 0; iifname "eth0" meta l4proto { tcp, udp } ct state != established drop; }
	chain through { type filter hook forward priority 0; iifname "eth0" ct state != { established, related } drop; }
}`

// Masquerade puts the host, and all that it routes for, behind a NAT of the least helpful kind.
func (h *Host) Masquerade(ctx context.Context) error { return h.Nft(ctx, masquerade) }

// A NAT is a router on the underlay with private machines behind it.
type NAT struct {
	*Host
	machines int
}

// AddNAT adds a router with nothing behind it yet.
func (r *Rig) AddNAT(ctx context.Context, name string) (*NAT, error) {
	router, err := r.AddHost(name)
	if err != nil {
		return nil, err
	}
	if err := router.Masquerade(ctx); err != nil { // which fails outside a namespace
		return nil, err
	}
	_, err = router.Run(ctx, "sh", "-c", "echo 1 >/proc/sys/net/ipv4/ip_forward")
	return &NAT{Host: router}, err
}

// AddMachine adds a host behind the router. Every router gives out the same addresses, in the same order.
func (n *NAT) AddMachine(ctx context.Context, name string) (*Host, error) {
	h, err := n.rig.AddIsland(name)
	if err != nil {
		return nil, err
	}
	gateway := netip.AddrFrom4([4]byte{192, 168, 1, byte(4*n.machines + 1)})
	n.machines++
	h.Addr = gateway.Next()
	if err := n.Link(h, []netip.Prefix{netip.PrefixFrom(gateway, 30)}, []netip.Prefix{netip.PrefixFrom(h.Addr, 30)}); err != nil {
		return nil, err
	}
	_, err = h.Run(ctx, "ip", "route", "add", "default", "via", gateway.String())
	return h, err
}

// Forget drops every mapping, as a router does when it restarts.
func (n *NAT) Forget(ctx context.Context) error {
	_, err := n.Run(ctx, "conntrack", "--flush")
	return err
}

// Readdress moves the host to another IPv4 address on the underlay.
func (h *Host) Readdress(ctx context.Context) error {
	if h.rig.hub == nil {
		return errNoNamespaces
	}
	next := h.Addr.As4()
	next[2]++ // no rig has enough hosts to use this byte
	for _, change := range [][2]string{{"delete", h.Addr.String()}, {"add", netip.AddrFrom4(next).String()}} {
		if _, err := h.Run(ctx, "ip", "address", change[0], change[1]+"/16", "dev", "eth0"); err != nil {
			return err
		}
	}
	h.Addr = netip.AddrFrom4(next)
	return nil
}

package rig

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"strings"
)

var errNoNamespaces = errors.New("this needs network namespaces, and so root on Linux")

// Faults drop packets as they arrive, so the sender learns nothing, as on a real link.
const faultChain = `
add table inet rig
add chain inet rig faults { type filter hook input priority -10; }
`

// Drop makes the host discard the arriving packets that match an nftables
// expression, such as "udp dport 51820", until [Rig.Heal].
func (h *Host) Drop(ctx context.Context, matches ...string) error {
	script := faultChain
	for _, match := range matches {
		script += "add rule inet rig faults " + match + " drop\n"
	}
	h.faulty = true
	return h.Nft(ctx, script)
}

// Nft runs an nftables script on the host.
func (h *Host) Nft(ctx context.Context, script string) error {
	if h.rig.hub == nil {
		return errNoNamespaces // it would change the real machine's firewall
	}
	cmd := exec.CommandContext(ctx, "nft", "-f", "-")
	cmd.Stdin = strings.NewReader(script)
	_, err := h.RunCommand(cmd)
	return err
}

// Cut drops all that the first hosts send to the second; the way back stays open.
func (r *Rig) Cut(ctx context.Context, from, to []*Host) error {
	var matches []string
	for _, h := range from {
		matches = append(matches, fmt.Sprintf("ip saddr %s", h.Addr), fmt.Sprintf("ip6 saddr %s", h.Addr6))
	}
	for _, h := range to {
		if err := h.Drop(ctx, matches...); err != nil {
			return err
		}
	}
	return nil
}

// Partition cuts every group off from every other. A host in no group still reaches all.
func (r *Rig) Partition(ctx context.Context, groups ...[]*Host) error {
	for i, from := range groups {
		for j, to := range groups {
			if i == j {
				continue
			}
			if err := r.Cut(ctx, from, to); err != nil {
				return err
			}
		}
	}
	return nil
}

// Heal ends every fault.
func (r *Rig) Heal(ctx context.Context) error {
	for _, h := range r.hosts {
		if !h.faulty {
			continue
		}
		if err := h.Nft(ctx, "flush chain inet rig faults\n"); err != nil {
			return err
		}
		h.faulty = false
	}
	return nil
}

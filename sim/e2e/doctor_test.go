package e2e

import (
	"errors"
	"testing"

	"github.com/sandmesh/sandmesh/internal/testenv"
	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

func TestDoctorFindsLostPacketsAndABlockedPort(t *testing.T) {
	testenv.Program(t, "nft")
	m := inNamespaces(t)
	edge := m.addSplit(rig.NodeSpec{Name: "edge", Region: "ams", Roles: "edge"})
	narrow := m.add(rig.NodeSpec{Name: "narrow", Region: "sjc", Roles: "worker"})
	eventually(t, func() error {
		out, err := edge.Sandmesh(t.Context(), "doctor")
		if err != nil {
			return err
		}
		return holds(out, "full packets reach")
	})

	check(t, narrow.Drop(t.Context(), "udp dport 51820 udp length > 1400"))
	blocked := m.setUp(rig.NodeSpec{Name: "blocked", Region: "sjc", Roles: "worker"})
	check(t, blocked.Drop(t.Context(), "udp dport 51820"))
	check(t, edge.Drop(t.Context(), "ip saddr "+blocked.Addr.String()+" udp dport 51820"))
	m.start(blocked, "")
	eventually(t, func() error {
		out, _ := edge.Sandmesh(t.Context(), "doctor") // it exits with 1
		return errors.Join(
			holds(out, "small packets reach narrow, but full ones are lost"),
			holds(out, "no WireGuard handshake with blocked"),
		)
	})
}

package catalog

import (
	"math"

	"github.com/sandmesh/sandmesh/catalog/internal/check"
	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/row"
)

// A Host is a custom host name for one port of a sandbox or an app.
type Host struct {
	Name    string
	Sandbox string // exactly one of Sandbox and App is set
	App     string
	Port    uint16
}

var hostCodec = newCodec("hosts", checkHostTarget,
	col("name", keySlot, text, check.Host, func(h *Host) *string { return &h.Name }),
	col("sandbox", slot{0, 0}, text, optional(check.ID), func(h *Host) *string { return &h.Sandbox }),
	col("app", slot{0, 1}, text, optional(check.ID), func(h *Host) *string { return &h.App }),
	col("port", slot{0, 2}, portNumber, between[uint16](1, math.MaxUint16), func(h *Host) *uint16 { return &h.Port }),
)

var hostsTable = &descriptor{
	id: Hosts,
	materialize: func(t txn, r *row.Row) (engine.Index, error) {
		return engine.Index{}, hostCodec.materialize(t, hostCodec.decode(r))
	},
	retract: hostCodec.deleteSQL,
	drain:   hostCodec.drainBy(putHost),
	bulk:    true,
}

func checkHostTarget(h *Host) error {
	if (h.Sandbox == "") == (h.App == "") {
		return &FieldError{"sandbox", "exactly one of sandbox and app must be set"}
	}
	return nil
}

func hostOf(r *row.Row) Host { return *hostCodec.decode(r) }

func putHost(t txn, h Host) error {
	if err := hostCodec.check(&h); err != nil {
		return err
	}
	return putChecked(t, Hosts, h.Name, hostCodec, &h)
}

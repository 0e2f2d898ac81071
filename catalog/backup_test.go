package catalog

import (
	"testing"

	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/internal/identity"
)

func TestASalvageTakesRoutesButNoForgeryAndForgetsNoRemoval(t *testing.T) {
	m := newMesh(t)
	home, gone := m.writer("home"), m.writer("gone")
	home.publish("web")
	for _, name := range []string{"kept", "forged"} {
		home.ok(home.PutRecord(t.Context(), Record{Kind: APIKeyRecord, Key: name, Value: []byte("hash")}))
	}
	worker := m.member(identity.Grant{Name: "w1", Roles: identity.Worker, ReadOnly: true, Confined: true})
	forged := must(read(worker.reader.pool, func(v *engine.View) (*row.Row, error) { return v.Load(Records, "apikey/forged").Row, nil }))
	forged.Parts[0].Value = "another hash"
	worker.ok(worker.outsider().Exec(`UPDATE _rows SET data = ? WHERE key = 'apikey/forged'`, forged.Append(nil)))
	backup := worker.backUp()

	home.ok(home.RemoveKey(t.Context(), "gone", gone.cfg.Self.Key))
	home.ok(home.Close())
	must(Salvage(t.Context(), home.cfg.Path, backup, home.cfg.Self))
	home.start()
	home.wantIDs("web")
	if keys := must(home.Reader().Records(APIKeyRecord, "")); len(keys) != 1 || keys[0].Key != "kept" {
		t.Errorf("got the keys %+v", keys)
	}
	if !must(read(home.reader.pool, func(v *engine.View) (bool, error) { return isRemoved(v, gone.cfg.Self.Key.String()), nil })) {
		t.Error("the removal that the worker lacked is forgotten")
	}
}

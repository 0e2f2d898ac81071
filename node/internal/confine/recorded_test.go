package confine

import (
	"encoding/json"
	"testing"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/fixture"
)

func TestARecordedExchangeStillReads(t *testing.T) {
	fixture.JSON(t, "testdata/redo-1.json", proposal{Redo: true, Edits: []edit{{
		Ref: catalog.Ref{Table: catalog.Sandboxes, Key: "web"}, Existed: true, Base: "v1",
		Sandbox: json.RawMessage(`{"Access":"private"}`), Named: []string{"access"}, Lost: []loss{{Port: 80, Rival: "db"}},
	}}})
	fixture.JSON(t, "testdata/outcomes-1.json", []outcome{
		{Rows: [][]byte{{1, 2}}, Stamps: []catalog.Stamp{{Clock: 1 << 56, Origin: catalog.Origin{7}, Number: 9}}, Versions: map[string]string{"web": "v2"}},
		{Stale: true, More: true},
		{Error: &client.Error{Code: client.CodeForbidden, Message: "it is placed on another worker"}},
	})
}

package lookup

import (
	"testing"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/fixture"
)

type exchange[Q, A any] struct {
	Questions []Q        `json:"questions"`
	Replies   []reply[A] `json:"replies"`
}

func TestRecordedExchangesStillRead(t *testing.T) {
	stamp := catalog.Stamp{Clock: 1 << 56, Origin: catalog.Origin{7}, Number: 9}
	fixture.JSON(t, "testdata/rows-1.json", exchange[catalog.Ref, rowsAnswer]{
		[]catalog.Ref{{Table: catalog.Sandboxes, Key: "web"}},
		[]reply[rowsAnswer]{{Answer: rowsAnswer{Rows: [][]byte{{1, 2}}, More: true}}, {Answer: rowsAnswer{Lives: lives{"web": stamp}}}, {Error: "not ready"}},
	})
	fixture.JSON(t, "testdata/targets-1.json", exchange[version, verdicts]{
		[]version{{ID: "web", Life: stamp, Placement: catalog.Version{Generation: 2, Stamp: stamp}, Access: stamp}},
		[]reply[verdicts]{{Answer: verdicts{"web": {Code: client.CodeInvalid, Message: "the target is not allowed"}}}},
	})
}

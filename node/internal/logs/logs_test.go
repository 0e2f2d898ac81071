package logs

import (
	"bytes"
	"encoding/json"
	"flag"
	"os"
	"reflect"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/logring"
)

var record = flag.Bool("record", false, "write the exchange to testdata, for a new topic")

func TestARecordedExchangeIsStillUnderstood(t *testing.T) {
	type exchange struct {
		Question question `json:"question"`
		Answer   answer   `json:"answer"`
	}
	want := exchange{
		question{logring.Query{Kind: "request", Project: "acme", Sandbox: "web", RequestID: "5d0c", Errors: true, Limit: 10}, map[string]uint64{"edge": 7}, 900},
		answer{Missing: "its egress service does not answer", Rings: map[string]ringAnswer{"edge": {
			logring.Page{More: true, Cursor: 1772445600000000009, Entries: []logring.Entry{{
				Time: time.Date(2026, 3, 2, 10, 15, 4, 0, time.UTC), Kind: "request", RequestID: "5d0c", Project: "acme", Sandbox: "web", Port: 80,
				Status: 502, Error: "port_closed", Hop: "app", DurationMillis: 1.5,
			}}},
			[]logring.Tally{{Sandbox: "web", Port: 80, Status: 502, Error: "port_closed", Hop: "app", Count: 2, AgoMillis: 40, Recovered: true}},
		}}},
	}
	const file = "testdata/logs-1.json"
	if *record {
		text, _ := json.Marshal(want) // a failure shows below
		_ = os.WriteFile(file, append(text, '\n'), 0o644)
	}
	text, err := os.ReadFile(file)
	if err != nil {
		t.Fatal(err)
	}
	var got exchange
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(&got); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, %v\nwant %+v", got, err, want)
	}
}

func TestAWorkerIsBelievedOnlyOfEgressInItsProject(t *testing.T) {
	worker := catalog.Node{Member: identity.Member{Grant: identity.Grant{Name: "w", Roles: identity.Worker, Project: "acme"}}}
	g := gathering{query: logring.Query{Sandbox: "web", Limit: 10}, next: cursor{}}
	g.take(worker, answer{Rings: map[string]ringAnswer{"edge": {Page: logring.Page{Entries: []logring.Entry{
		{Kind: logring.Request, Project: "acme", Sandbox: "web"},
		{Kind: logring.Egress, Project: "zed", Sandbox: "web"},
		{Kind: logring.Egress, Project: "acme", Sandbox: "not-asked-for"},
		{Kind: logring.Egress, Project: "acme", Sandbox: "web", Host: "true", Node: "another"},
	}}}}})
	if got := g.logs.Entries; len(got) != 1 || got[0].Host != "true" || got[0].Node != "w" {
		t.Errorf("got %+v", got)
	}
}

func FuzzCursor(f *testing.F) {
	for _, seed := range []string{"", "ams-1.edge.z9,a.b.egress.0", "a.edge", ",", "a.other.1"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if c, err := parseCursor(text); err == nil {
			if again, err := parseCursor(c.String()); err != nil || !reflect.DeepEqual(again, c) {
				t.Errorf("%q is %v, and then %v, %v", text, c, again, err)
			}
		}
	})
}

package logs

import (
	"bytes"
	"encoding/json"
	"flag"
	"os"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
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
		answer{Missing: "its egress service does not answer", Rings: rings{Edge: ringAnswer{
			More: true, Cursor: 1772445600000000009, Entries: []logring.Entry{{
				Time: time.Date(2026, 3, 2, 10, 15, 4, 0, time.UTC), Kind: "request", RequestID: "5d0c", Project: "acme", Sandbox: "web", Port: 80,
				Status: 502, Error: "port_closed", Hop: "app", DurationMillis: 1.5,
			}},
			Tallies: []logring.Tally{{Sandbox: "web", Port: 80, Status: 502, Error: "port_closed", Hop: "app", Count: 2, AgoMillis: 40, Recovered: true}},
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

// believed returns what is taken from an answer of the worker w, where "mine" is on it and "theirs" on another.
func believed(grant identity.Grant, a answer) []client.LogEntry {
	grant.Name, grant.Roles = "w", identity.Worker
	g := gathering{query: logring.Query{Limit: 10}, next: cursor{}, placed: func(id string) (string, string) {
		return map[string]string{"mine": "w", "theirs": "another"}[id], "acme"
	}}
	g.take(catalog.Node{Member: identity.Member{Grant: grant}}, a)
	return g.logs.Entries
}

func TestAWorkerIsBelievedOnlyOfItsOwnSandboxesEgress(t *testing.T) {
	writer, confined, zeds := identity.Grant{}, identity.Grant{ReadOnly: true}, identity.Grant{ReadOnly: true, Project: "zed"}
	for _, test := range []struct {
		grant                 identity.Grant
		kind, sandbox, worker string
		want                  int
	}{
		{confined, logring.Egress, "mine", "w", 1},
		{confined, logring.Egress, "deleted", "w", 1},
		{confined, logring.Egress, "theirs", "w", 0},
		{confined, logring.Egress, "mine", "another", 0},
		{confined, logring.Request, "mine", "w", 0},
		{zeds, logring.Egress, "mine", "w", 1}, // an operator has placed it there
		{zeds, logring.Egress, "deleted", "w", 0},
		{writer, logring.Egress, "theirs", "w", 1}, // it has moved
		{writer, logring.Request, "mine", "w", 0},
	} {
		e := logring.Entry{Kind: test.kind, Project: "acme", Sandbox: test.sandbox, Worker: test.worker, Node: "another"}
		got := believed(test.grant, answer{Rings: rings{Egress: ringAnswer{Entries: []logring.Entry{e}}}})
		if len(got) != test.want || len(got) > 0 && got[0].Node != "w" {
			t.Errorf("%+v: got %+v", test, got)
		}
	}
}

func TestAWorkersAnswerCanNeitherSwellNorSpoilTheResult(t *testing.T) {
	for _, flood := range []string{
		`"entries": [` + strings.Repeat("{},", logring.MaxLimit) + `{}]`,
		`"tallies": [` + strings.Repeat("null,", logring.MaxLimit) + `null]`,
		strings.Repeat(`"entries": [{}],`, logring.MaxLimit+1) + `"more": true`,
	} {
		if err := json.Unmarshal([]byte(`{"rings": {"egress": {`+flood+`}}}`), new(answer)); err == nil {
			t.Errorf("%.30s… is accepted", flood)
		}
	}

	// Go reads this time, but will not write it.
	var a answer
	err := json.Unmarshal([]byte(`{"rings": {"egress": {"entries": [{"time": "2026-03-02T10:00:00+24:00",
		"kind": "egress", "sandbox": "mine", "worker": "w", "message": "`+strings.Repeat("x", 1<<20)+`"}]}}}`), &a)
	if err != nil {
		t.Fatal(err)
	}
	if text, err := json.Marshal(believed(identity.Grant{}, a)); err != nil || len(text) > 1000 || !bytes.Contains(text, []byte("xxx…")) {
		t.Errorf("got %.1000s, %v", text, err)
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

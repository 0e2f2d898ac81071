package api

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/sandmesh/sandmesh/catalog/client"
)

func statements(texts ...string) string {
	var list []client.Statement
	for _, text := range texts {
		list = append(list, client.Statement{SQL: text})
	}
	body, _ := json.Marshal(map[string]any{"statements": list})
	return string(body)
}

func TestSQLBindsAndReturnsValuesExactly(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		got := n.want(200, "POST /v1/sql", `{"statements": [
			{"sql": "INSERT INTO sandboxes (id, state, ports, wake, labels) VALUES (?, 'paused', ?, ?, ?)", "args": ["web", [80, 81], true, {"a": "b"}]},
			{"sql": "SELECT ports, wake, ? AS big, ? AS half, ? AS none, 1e999 AS inf, x'00ff' AS blob FROM sandboxes", "args": [9007199254740993, 0.5, null]}]}`)
		equal(t, got.at("results"), `[{"columns":[],"rows":[],"rows_affected":1},`+
			`{"columns":["ports","wake","big","half","none","inf","blob"],"rows":[["[80,81]",1,9007199254740993,0.5,null,"+Inf","AP8="]],"rows_affected":0}]`)
		equal(t, n.want(200, "GET /v1/sandboxes/web", "").at("labels"), `{"a":"b"}`)
	})
}

func TestSQLIsAllOrNothing(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		n.want(200, "PUT /v1/sandboxes/web", `{"state": "paused", "generation": 5}`)
		const insert = "INSERT INTO sandboxes (id, state) VALUES ('new', 'paused')"
		for _, tc := range []struct {
			status      int
			sql, blamed string
		}{
			{400, "SELEKT 1", client.CodeBadSQL},
			{400, "SELECT ?", client.CodeBadSQL},
			{400, "DROP TABLE links", client.CodeBadSQL},
			{400, "COMMIT", client.CodeBadSQL},
			{400, "UPDATE sandboxes SET target = '10.8.0.256'", "target"},
			{400, "UPDATE sandboxes SET ports = '[80,'", "ports"},
			{400, "INSERT INTO sandboxes (id, state) VALUES ('No', 'paused')", "id"},
			{400, " ", "statements[1].sql"},
			{409, "UPDATE sandboxes SET generation = 2 WHERE id = 'web'", client.CodeConflict},
		} {
			got := n.want(tc.status, "POST /v1/sql", statements(insert, tc.sql))
			if got.text("error.code") != tc.blamed && got.text("error.field") != tc.blamed {
				t.Errorf("%s: %v, want %s", tc.sql, got, tc.blamed)
			}
			n.want(404, "GET /v1/sandboxes/new", "")
		}
	})
}

func TestMalformedSQLRequestsAreRefusedByField(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		for body, field := range map[string]string{
			`{}`:                           "statements",
			`{"sql": "SELECT 1"}`:          "sql",
			`{"statements": ["SELECT 1"]}`: "statements",
			`{"statements": [{"sql": "SELECT 1", "args": 1}]}`: "statements.args",
			statements("SELECT 1") + "x":                       "body",
			"SELECT 1":                                         "body",
		} {
			equal(t, n.want(400, "POST /v1/sql", body).text("error.field"), field)
		}
		n.want(200, "POST /v1/sql", "\uFEFF"+statements("SELECT 1")+"\r\n")
		n.want(413, "POST /v1/sql", strings.Repeat(" ", maxSQLBody+1))
	})
}

func TestWhateverSQLStoresTheClientCanList(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		n.sql(`INSERT INTO sandboxes (id, state, ports, labels) VALUES
			('a', 'paused', json_array(80, json_object('port', 1, 'wake', true, 'keeps_awake', false)), '{}'),
			('b', 'paused', ' [ {"port" : "*", "wak\u0065" : 0} ] ', '{"n": 1e999, "m": -0, "": "\ud800", "deep": [[[{}]]]}'),
			('c', 'paused', '[]', ' { "huge" : 1e999 } ')`)
		equal(t, n.want(200, "GET /v1/sandboxes/a", "").at("ports"), `[80,{"keeps_awake":false,"port":1,"wake":true}]`)
		n.want(200, "GET /v1/sandboxes", "")
		page, err := n.List(n.ctx, client.Filter{})
		check(t, err)
		equal(t, len(page.Sandboxes), 3)
	})
}

package main

import (
	"encoding/json"
	"reflect"
	"strings"
	"testing"
	"unicode"

	"github.com/spf13/cobra"

	"github.com/sandmesh/sandmesh/catalog/client"
)

func TestNoEntrySteersTheTerminal(t *testing.T) {
	const hostile = "\x1b[2J\u009b2J\r\x7f"
	var e client.LogEntry
	for _, value := range reflect.ValueOf(&e).Elem().Fields() {
		if value.Kind() == reflect.String {
			value.SetString(hostile)
		}
	}
	var out strings.Builder
	cmd := new(cobra.Command)
	cmd.SetOut(&out)
	cmd.SetErr(&out)
	for _, kind := range []string{client.LogRequest, client.LogEgress} {
		e.Kind = kind
		logs, table := client.Logs{Entries: []client.LogEntry{e}, Reasons: map[string]string{hostile: hostile}}, newTable(cmd)
		describeRequest(table, e)
		for _, err := range []error{table.flush(), printJSON(cmd, logs), (&logPrinter{cmd: cmd}).print(logs), (&logPrinter{cmd: cmd, asJSON: true}).print(logs)} {
			if err != nil {
				t.Fatal(err)
			}
		}
	}
	if strings.ContainsFunc(out.String(), func(r rune) bool { return unicode.IsControl(r) && r != '\n' }) {
		t.Errorf("it printed %q", out.String())
	}

	out.Reset()
	var back client.LogEntry
	if err := writeJSON(&out, e, ""); err != nil || json.Unmarshal([]byte(out.String()), &back) != nil || back != e {
		t.Errorf("%s is read as %+v, %v", out.String(), back, err)
	}
}

func TestARequestWithASecretShowsWhatWasAskedOfWhom(t *testing.T) {
	e := client.LogEntry{Kind: client.LogEgress, Sandbox: "agent", Protocol: "HTTP/1.1", Method: "POST", Path: "/v1/chat", Host: "api.test", Port: 443, Status: 503}
	var out strings.Builder
	cmd := new(cobra.Command)
	cmd.SetOut(&out)
	table := newTable(cmd)
	describeRequest(table, e)
	if err := table.flush(); err != nil {
		t.Fatal(err)
	}
	for _, want := range []string{"api.test:443  POST /v1/chat 503", "api.test, port 443", "503 from the host itself"} {
		if all := logLine(e) + "\n" + out.String(); !strings.Contains(all, want) {
			t.Errorf("want %q in:\n%s", want, all)
		}
	}
}

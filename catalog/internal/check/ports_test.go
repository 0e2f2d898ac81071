package check

import (
	"encoding/json"
	"strings"
	"testing"
)

func FuzzPorts(f *testing.F) {
	for _, seed := range []string{
		`[]`, `[80,443]`, `[080]`, `[80,]`, `[+1]`,
		`[{"port":"*","host":"localhost:{port}"},{"port":22,"target_port":2222,"protocol":"ssh","wake":0}]`,
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		ports, reason := Ports(text)
		if reason != "" {
			return
		}
		var entries []json.RawMessage
		if err := json.Unmarshal([]byte(text), &entries); err != nil || len(entries) != len(ports) {
			t.Fatalf("%q was read as %+v, and encoding/json says %v", text, ports, err)
		}
		for _, p := range ports {
			if strings.ContainsAny(p.Host+p.User, " \r\n\x00") {
				t.Fatalf("%+v could break a header line", p)
			}
		}
	})
}

package catalog

import (
	"reflect"
	"testing"
)

func TestALostPolicyIsMadeAgainButGainsNoSecretOrNetwork(t *testing.T) {
	const deny, withKey = `{"default":"deny"}`, `{"default":"deny","secrets":["key"]}`
	for name, tt := range map[string]struct{ theirs, lost, want SandboxRow }{
		"a first policy":   {SandboxRow{}, SandboxRow{Egress: deny}, SandboxRow{Egress: deny}},
		"a new secret":     {SandboxRow{Egress: withKey}, SandboxRow{Egress: `{"default":"deny","secrets":["other","key"]}`}, SandboxRow{Egress: withKey}},
		"a secret less":    {SandboxRow{Egress: withKey}, SandboxRow{Egress: deny}, SandboxRow{Egress: deny}},
		"a lifted policy":  {SandboxRow{Egress: deny}, SandboxRow{}, SandboxRow{Egress: deny}},
		"only a report":    {SandboxRow{Egress: deny}, SandboxRow{Egress: `{"default":"deny","mode":"report"}`}, SandboxRow{Egress: deny}},
		"allow, no secret": {SandboxRow{Egress: withKey}, SandboxRow{Egress: `{"default":"allow"}`}, SandboxRow{Egress: `{"default":"deny","secrets":[]}`}},
		"a first network":  {SandboxRow{}, SandboxRow{Network: "db"}, SandboxRow{}},
		"another network":  {SandboxRow{Network: "web"}, SandboxRow{Network: "db"}, SandboxRow{}},
		"the same":         {SandboxRow{Network: "web"}, SandboxRow{Network: "web"}, SandboxRow{Network: "web"}},
	} {
		got := tt.theirs
		for range 2 { // the second time, on the row that the first has made
			addLostEgress(&got, &tt.lost, false)
			if got.Egress != tt.want.Egress || got.Network != tt.want.Network {
				t.Errorf("%s: got %q in %q, want %q in %q", name, got.Egress, got.Network, tt.want.Egress, tt.want.Network)
			}
		}
	}
}

func TestALostChangeOfAccessIsMadeAgainButOpensNoPort(t *testing.T) {
	const private, internal = `[{"port":80,"access":"private"}]`, `[{"port":80,"access":"internal"}]`
	for name, tt := range map[string]struct {
		access             string
		allPorts           bool
		theirs, lost, want string
	}{
		"a port made private":   {"public", false, `[80]`, private, private},
		"a port less":           {"public", false, `[80,81]`, `[81]`, `[81]`},
		"a new target port":     {"public", false, `[80]`, `[80,81]`, `[80]`},
		"a port made public":    {"private", false, `[80]`, `[{"port":80,"access":"public"}]`, private},
		"no longer private":     {"public", false, private, `[80]`, private},
		"no longer internal":    {"private", false, internal, `[80]`, internal},
		"under another number":  {"public", false, private, `[{"port":81,"target_port":80}]`, `[{"port":81,"target_port":80,"access":"private"}]`},
		"left to all_ports":     {"public", true, private, `[]`, private},
		"the rest, made public": {"public", true, `[{"port":"*","access":"private"}]`, `[]`, `[{"port":"*","access":"private"}]`},
		"no longer led away":    {"public", true, `[{"port":80,"target_port":81}]`, `[]`, `[{"port":80,"target_port":81}]`},
	} {
		theirs := SandboxRow{Access: tt.access, AllPorts: tt.allPorts, Ports: tt.theirs, AllowFrom: `["192.0.2.0/24"]`}
		for range 2 { // the second time, on the row that the first has made
			got := SandboxRow{Access: "public", AllPorts: tt.allPorts, Ports: tt.lost, AllowFrom: anyNetwork}
			limitAccess(&got, &theirs)
			if !reflect.DeepEqual(got.ports(), (&SandboxRow{Ports: tt.want}).ports()) || got.Access != tt.access || got.AllowFrom != theirs.AllowFrom {
				t.Errorf("%s: got %s, %s, from %s; want %s", name, got.Ports, got.Access, got.AllowFrom, tt.want)
			}
			theirs = got
		}
	}
}

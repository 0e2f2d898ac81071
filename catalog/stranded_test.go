package catalog

import "testing"

func TestALostPolicyIsMadeAgainButGainsNoSecretOrNetwork(t *testing.T) {
	const deny, withKey = `{"default":"deny"}`, `{"default":"deny","secrets":["key"]}`
	for name, tt := range map[string]struct{ theirs, lost, want SandboxRow }{
		"a first policy":  {SandboxRow{}, SandboxRow{Egress: deny}, SandboxRow{Egress: deny}},
		"a new secret":    {SandboxRow{Egress: withKey}, SandboxRow{Egress: `{"default":"deny","secrets":["other","key"]}`}, SandboxRow{Egress: withKey}},
		"a secret less":   {SandboxRow{Egress: withKey}, SandboxRow{Egress: deny}, SandboxRow{Egress: deny}},
		"a first network": {SandboxRow{}, SandboxRow{Network: "db"}, SandboxRow{}},
		"another network": {SandboxRow{Network: "web"}, SandboxRow{Network: "db"}, SandboxRow{}},
		"the same":        {SandboxRow{Network: "web"}, SandboxRow{Network: "web"}, SandboxRow{Network: "web"}},
	} {
		got := tt.theirs
		for range 2 { // the second time, on the row that the first has made
			if addLostEgress(&got, &tt.lost); got.Egress != tt.want.Egress || got.Network != tt.want.Network {
				t.Errorf("%s: got %q in %q, want %q in %q", name, got.Egress, got.Network, tt.want.Egress, tt.want.Network)
			}
		}
	}
}

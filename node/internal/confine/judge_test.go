package confine

import (
	"strings"
	"testing"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
)

type row = catalog.SandboxRow

func wantVerdict(t *testing.T, what string, err error, refusal string) {
	t.Helper()
	if refusal == "" && err != nil || refusal != "" && (!client.HasCode(err, client.CodeForbidden) || !strings.Contains(err.Error(), refusal)) {
		t.Errorf("%s: got %v, want %q", what, err, refusal)
	}
}

func TestAWorkerWritesOnlyItsOwnSandboxes(t *testing.T) {
	with := func(base *row, change func(*row)) *row {
		r := *base
		change(&r)
		return &r
	}
	fresh := &row{ID: "web", Worker: "w1", Generation: 1, Domain: "a.test"}
	replica := &row{ID: "web", Worker: "w1", Generation: 3, App: "shop", Domain: "a.test"}
	theirs := with(fresh, func(r *row) { r.Worker = "w2" })
	nowhere := with(fresh, func(r *row) { r.Worker, r.State = "", "paused" })
	keyed := with(fresh, func(r *row) { r.Egress = `{"default":"deny","secrets":["a"]}` })
	networked := with(fresh, func(r *row) { r.Network = "n" })
	paused := with(replica, func(r *row) { r.State = "paused" })

	for what, tc := range map[string]struct {
		write   sandboxWrite
		refusal string
	}{
		"a new row":             {sandboxWrite{next: fresh}, ""},
		"a pause":               {sandboxWrite{old: replica, next: paused}, ""},
		"new access and target": {sandboxWrite{old: replica, next: with(replica, func(r *row) { r.Access, r.Target = "public", "10.8.0.9" })}, ""},
		"a delete":              {sandboxWrite{old: replica}, ""},

		"a change of another's":  {sandboxWrite{old: theirs, next: theirs}, "not placed on it"},
		"a move to itself":       {sandboxWrite{old: theirs, next: fresh}, "not placed on it"},
		"a delete of another's":  {sandboxWrite{old: theirs}, "not placed on it"},
		"a row that is unplaced": {sandboxWrite{old: nowhere, next: fresh}, "not placed on it"},

		"a new row elsewhere": {sandboxWrite{next: theirs}, "anywhere but on itself"},
		"a move away":         {sandboxWrite{old: fresh, next: theirs}, "anywhere but on itself"},
		"clearing the worker": {sandboxWrite{old: fresh, next: nowhere}, "anywhere but on itself"},

		"a high first generation": {sandboxWrite{next: with(fresh, func(r *row) { r.Generation = 9 })}, "generation"},
		"a raised generation":     {sandboxWrite{old: replica, next: with(replica, func(r *row) { r.Generation++ })}, "generation"},
		"a new replica":           {sandboxWrite{next: with(fresh, func(r *row) { r.App = "shop" })}, "the app"},
		"its namesake elsewhere":  {sandboxWrite{old: replica, next: with(replica, func(r *row) { r.Domain = "b.test" })}, "join the app shop"},
		"leaving an app":          {sandboxWrite{old: replica, next: with(replica, func(r *row) { r.App = "" })}, "the app"},

		"a policy":                  {sandboxWrite{next: with(fresh, func(r *row) { r.Egress = `{"default":"deny"}` })}, ""},
		"a network":                 {sandboxWrite{next: with(fresh, func(r *row) { r.Network = "n" })}, "the network"},
		"a secret":                  {sandboxWrite{next: keyed}, "the secrets"},
		"new rules beside a secret": {sandboxWrite{old: keyed, next: with(fresh, func(r *row) { r.Egress = `{"default":"allow","secrets":["a"]}` })}, ""},
		"its project's secret":      {sandboxWrite{project: "default", next: keyed}, ""},

		"a secret less":            {sandboxWrite{old: keyed, next: fresh}, "the secrets"},
		"the same, in a redo":      {sandboxWrite{old: keyed, next: fresh, redo: true}, ""},
		"a secret more, in a redo": {sandboxWrite{old: fresh, next: keyed, redo: true}, "the secrets"},
		"leaving a network":        {sandboxWrite{old: networked, next: fresh}, "the network"},
		"leaving it in a redo":     {sandboxWrite{old: networked, next: fresh, redo: true}, ""},
		"joining it in a redo":     {sandboxWrite{old: fresh, next: networked, redo: true}, "the network"},

		"an app's name":             {sandboxWrite{next: fresh, rivals: rivals{shadowed: "the app web"}}, "visitors of the app web"},
		"the same, by a new domain": {sandboxWrite{old: fresh, next: with(fresh, func(r *row) { r.Domain = "b.test" }), rivals: rivals{shadowed: "the app web"}}, "visitors of the app web"},
		"a host's old sandbox":      {sandboxWrite{next: fresh, rivals: rivals{inherited: "the custom host x"}}, "visitors of the custom host x"},
		"another's SSH token":       {sandboxWrite{old: fresh, next: with(fresh, func(r *row) { r.TokenSHA256 = "ab" }), rivals: rivals{tokenOwner: "box"}}, "SSH visitors of box"},
		"a new SSH port for it":     {sandboxWrite{old: fresh, next: with(fresh, func(r *row) { r.Ports = "[…]" }), rivals: rivals{tokenOwner: "box"}}, "SSH visitors of box"},
		"what a writer allowed":     {sandboxWrite{old: replica, next: paused, rivals: rivals{shadowed: "a", inherited: "b", tokenOwner: "c"}}, ""},
	} {
		wantVerdict(t, what, judgeSandbox("w1", tc.write), tc.refusal)
	}
}

func TestAWorkerWritesOnlyItsOwnLinks(t *testing.T) {
	own, theirs := row{ID: "web", Worker: "w1"}, row{ID: "db", Worker: "w2"}
	for what, tc := range map[string]struct {
		write   linkWrite
		refusal string
	}{
		"its own":             {linkWrite{sandboxes: []row{own}}, ""},
		"another's":           {linkWrite{sandboxes: []row{theirs}}, `"db"`},
		"turned to its own":   {linkWrite{sandboxes: []row{theirs, own}}, `"db"`},
		"turned to another's": {linkWrite{sandboxes: []row{own, theirs}}, `"db"`},
		"named like a host":   {linkWrite{sandboxes: []row{own}, shadowed: "the custom host x"}, "custom host x"},
	} {
		wantVerdict(t, what, judgeLink("w1", tc.write), tc.refusal)
	}
}

func TestHostsUnderABaseDomainReserveTheirNames(t *testing.T) {
	names := namesOf([]catalog.Host{
		{Name: "www.mesh.test", Sandbox: "web"}, {Name: "80-my-shop.mesh.test", App: "store"}, {Name: "blog.example.com", Sandbox: "wp"},
	}, []catalog.Domain{{Name: "mesh.test"}})
	for name, want := range map[string]bool{"www": true, "my-shop": true, "my": true, "80-my-shop": true, "shop": false, "blog": false, "web": false} {
		if got := names.shadowing[hash(name)] != ""; got != want {
			t.Errorf("%s shadows a host: %v, want %v", name, got, want)
		}
	}
	if len(names.targets) != 3 || names.targets["store"] != "the custom host 80-my-shop.mesh.test" {
		t.Errorf("the hosts lead to %v", names.targets)
	}
}

package dialect

import (
	"net/url"
	"path"
	"strings"
	"testing"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
	"github.com/sandmesh/sandmesh/edge/internal/routes"
)

// The dialects' behaviour is tested through a real edge, in package edge. These are the parsers' own checks.

func FuzzLocate(f *testing.F) {
	var rows []catalog.Domain
	for _, name := range []string{"native", "e2b", "daytona", "tensorlake", "fly", "agent-sandbox"} {
		rows = append(rows, catalog.Domain{Name: name + ".test", Dialect: name})
		f.Add("3000-web."+name+".test", "/", "web", "3000")
		f.Add(name+".test", "/toolbox/web/files?path=/", "web-1", "03000")
		f.Add("web."+name+".test", "/api/v1/tunnels/tcp?port=22", "", "")
	}
	f.Add("[::1]", "/", "web", "49983")
	table := routes.NewDomains(rows)
	f.Fuzz(func(t *testing.T, host, target, id, port string) {
		r := &httpmsg.Request{Target: target}
		r.Header.Add("E2b-Sandbox-Id", id)
		r.Header.Add("E2b-Sandbox-Port", port)
		r.Header.Add("X-Tensorlake-Sandbox-Id", id)
		r.Header.Add("X-Sandbox-ID", id)
		r.Header.Add("X-Sandbox-Port", port)
		a, ok := locate(table, host, r)
		if a.Domain.Dialect == nil {
			t.Fatal("no domain to spell an error with")
		}
		if ok && (!isName(a.Name) || (a.Target != "" && a.Target[0] != '/')) {
			t.Fatalf("located %+v", a)
		}
		if ok && !a.Shared && !strings.Contains(host, a.Name) {
			t.Fatalf("%s leads to %s, which it does not name", host, a.Name)
		}
	})
}

func FuzzBlocks(f *testing.F) {
	for _, target := range []string{"/init", "/%69nit", "//./x/../freeze/", "/files/..%2Finit", "/files?path=/init", "/%2569nit"} {
		f.Add(target)
	}
	f.Fuzz(func(t *testing.T, target string) {
		u, err := url.ParseRequestURI(target)
		if err != nil || target[0] != '/' { // the codecs have split an absolute URL
			return
		}
		blocked := e2b{}.Blocks(e2bDaemonPort, &httpmsg.Request{Target: target})
		if seen := path.Clean(u.Path); (seen == "/init" || seen == "/freeze") && !blocked {
			t.Fatalf("%q passes, and a Go server reads it as %s", target, seen)
		}
	})
}

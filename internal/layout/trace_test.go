package layout

import (
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// outsideTheEdge gives the folder of each traced package that does not lie under edge/internal.
var outsideTheEdge = map[string]string{
	"forwarder": "forwarder",
	"egress":    "forwarder/egress",
	"answers":   "forwarder/egress/internal/answers",
	"capture":   "forwarder/egress/internal/capture",
	"sniff":     "forwarder/egress/internal/sniff",
	"viaedge":   "forwarder/egress/viaedge",
	"policy":    "internal/policy",
}

func TestTheTracesNameFunctionsThatExist(t *testing.T) {
	page := read(t, root+"/docs/internals/architecture.md")
	for _, heading := range []string{"A request", "An outbound connection"} {
		_, trace, _ := strings.Cut(page, "## "+heading+"\n")
		trace, _, _ = strings.Cut(trace, "\n## ")
		names := regexp.MustCompile("`(\\w+)\\.(?:(\\w+)\\.)?(\\w+)`").FindAllStringSubmatch(trace, -1)
		if len(names) == 0 {
			t.Errorf("docs/internals/architecture.md has no trace under %q", heading)
		}
		for _, name := range names {
			if !declares(t, name[1], name[2], name[3]) {
				t.Errorf("docs/internals/architecture.md names %s, which does not exist", name[0])
			}
		}
	}
}

// declares reports whether a package has a method of that name, or without a receiver a function or a type.
func declares(t *testing.T, pkg, receiver, name string) bool {
	folder, ok := outsideTheEdge[pkg]
	if !ok {
		folder = "edge/internal/" + pkg
	}
	declaration := `(?m)^(func|type) ` + name + `\b`
	if receiver != "" {
		declaration = `(?m)^func \(\w+ \*?` + receiver + `\) ` + name + `\(`
	}
	files, _ := filepath.Glob(root + "/" + folder + "/*.go") // the pattern is valid
	return slices.ContainsFunc(files, func(file string) bool { return regexp.MustCompile(declaration).MatchString(read(t, file)) })
}

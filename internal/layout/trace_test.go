package layout

import (
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

func TestTheTraceOfARequestNamesFunctionsThatExist(t *testing.T) {
	_, trace, _ := strings.Cut(read(t, root+"/docs/internals/architecture.md"), "## A request\n")
	trace, _, _ = strings.Cut(trace, "\n## ")
	names := regexp.MustCompile("`(\\w+)\\.(?:(\\w+)\\.)?(\\w+)`").FindAllStringSubmatch(trace, -1)
	if len(names) == 0 {
		t.Fatal("docs/internals/architecture.md traces no request")
	}
	for _, name := range names {
		folder, declaration := root+"/edge/internal/"+name[1], `(?m)^(func|type) `+name[3]+`\b`
		if name[1] == "forwarder" {
			folder = root + "/forwarder"
		}
		if name[2] != "" {
			declaration = `(?m)^func \(\w+ \*?` + name[2] + `\) ` + name[3] + `\(`
		}
		files, _ := filepath.Glob(folder + "/*.go") // the pattern is valid
		if !slices.ContainsFunc(files, func(file string) bool { return regexp.MustCompile(declaration).MatchString(read(t, file)) }) {
			t.Errorf("docs/internals/architecture.md names %s, which does not exist", name[0])
		}
	}
}

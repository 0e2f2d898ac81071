package layout

import (
	"maps"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"testing"
)

// The edge's codes are in internal packages, so this reads their source.
func TestManualListsEveryErrorOfTheEdgeWithItsStatus(t *testing.T) {
	page := read(t, root+"/docs/reference/errors.md")
	listed, defined := map[string]string{}, map[string]string{}
	for _, row := range regexp.MustCompile("(?m)^\\| `(\\w+)` \\| (\\d{3}) ").FindAllStringSubmatch(page, -1) {
		status, _ := strconv.Atoi(row[2]) // three digits
		listed[row[1]] = strings.ReplaceAll(http.StatusText(status), " ", "")
	}
	names := map[string]string{}
	for _, code := range regexp.MustCompile(`(\w+) +Code = "(\w+)"`).FindAllStringSubmatch(read(t, root+"/edge/internal/gate/errors.go"), -1) {
		names[code[1]] = code[2]
	}
	statuses := regexp.MustCompile(`gate\.(\w+): +(?:http\.Status)?(\w+),`).FindAllStringSubmatch(read(t, root+"/edge/internal/httpproxy/status.go"), -1)
	if len(statuses) != len(names) {
		t.Errorf("the gate has %d codes, and %d have a status", len(names), len(statuses))
	}
	for _, code := range statuses {
		if name := names[code[1]]; listed[name] != "" || !strings.Contains(page, "`"+name+"`") { // else it is described below the table
			defined[name] = code[2]
		}
	}
	if len(listed) == 0 || !maps.Equal(listed, defined) {
		t.Errorf("docs/reference/errors.md has\n%v\nand the edge\n%v", listed, defined)
	}
}

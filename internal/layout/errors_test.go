package layout

import (
	"maps"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"testing"
)

// The edge's codes are variables and in no list, so this reads their source.
func TestManualListsEveryErrorOfTheEdgeWithItsStatus(t *testing.T) {
	page := read(t, root+"/docs/errors.md")
	listed, defined := map[string]string{}, map[string]string{}
	for _, row := range regexp.MustCompile("(?m)^\\| `(\\w+)` \\| (\\d{3}) ").FindAllStringSubmatch(page, -1) {
		status, _ := strconv.Atoi(row[2]) // three digits
		listed[row[1]] = strings.ReplaceAll(http.StatusText(status), " ", "")
	}
	for _, code := range regexp.MustCompile(`= code\{"(\w+)", (?:http\.Status)?(\w+)\}`).FindAllStringSubmatch(read(t, root+"/edge/fault.go"), -1) {
		if name := code[1]; listed[name] != "" || !strings.Contains(page, "`"+name+"`") { // else it is described below the table
			defined[name] = code[2]
		}
	}
	if len(listed) == 0 || !maps.Equal(listed, defined) {
		t.Errorf("docs/errors.md has\n%v\nand edge/fault.go\n%v", listed, defined)
	}
}

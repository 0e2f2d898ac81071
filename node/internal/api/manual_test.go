package api

import (
	"maps"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
)

// manualRows returns the first two cells of the rows of docs/reference/api.md whose first cell matches.
func manualRows(t *testing.T, first string) (rows [][]string) {
	page, err := os.ReadFile("../../../docs/reference/api.md")
	check(t, err)
	for _, row := range regexp.MustCompile(`(?m)^\| (`+first+`) \| ([^|]+) \|`).FindAllStringSubmatch(strings.ReplaceAll(string(page), "`", ""), -1) {
		rows = append(rows, row[1:])
	}
	return rows
}

// nth returns the i-th of a cell's parts, or the only one if it stands for all.
func nth(cell, separator string, i int) string {
	parts := strings.Split(cell, separator)
	return parts[min(i, len(parts)-1)]
}

func TestManualListsEveryRoute(t *testing.T) {
	var listed, served []string
	for _, row := range manualRows(t, `/v1/[^|]+`) {
		for i, path := range strings.Split(row[0], ", ") {
			for method := range strings.SplitSeq(nth(row[1], "; ", i), ", ") {
				listed = append(listed, method+" "+path)
			}
		}
	}
	for path := range spec().get("paths") {
		for method := range spec().get("paths", path) {
			if method != "parameters" && path != "/v1/openapi.json" { // which the page names above its table
				served = append(served, strings.ToUpper(method)+" "+path)
			}
		}
	}
	slices.Sort(listed)
	slices.Sort(served)
	if !slices.Equal(listed, served) {
		t.Errorf("docs/reference/api.md has\n%q\nand openapi.json\n%q", listed, served)
	}
}

func TestManualListsEveryErrorWithItsStatus(t *testing.T) {
	listed := map[string]int{}
	for _, row := range manualRows(t, `[45]\d\d[\d, ]*`) {
		for i, code := range strings.Split(row[1], ", ") {
			listed[code], _ = strconv.Atoi(nth(row[0], ", ", i)) // a bad one differs below
		}
	}
	if !maps.Equal(listed, statusOf) {
		t.Errorf("docs/reference/api.md has\n%v\nand the code\n%v", listed, statusOf)
	}
}

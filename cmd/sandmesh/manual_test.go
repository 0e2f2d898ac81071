package main

import (
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"
)

func TestManualListsEveryCommandWithItsFlags(t *testing.T) {
	page, err := os.ReadFile("../../docs/reference/cli.md")
	must(t, err)
	flag := regexp.MustCompile("(?m)(?:^ +(?:-\\w, )?|`)(--[a-z-]+)")
	flagsIn := func(text string) (flags []string) {
		for _, match := range flag.FindAllStringSubmatch(text, -1) {
			flags = append(flags, match[1])
		}
		slices.Sort(flags)
		return flags
	}
	listed := map[string][]string{}
	for _, row := range regexp.MustCompile("(?m)^\\| `([a-z -]*[a-z])[^`]*` \\|([^|]*)\\|").FindAllStringSubmatch(string(page), -1) {
		listed[row[1]] = flagsIn(row[2])
	}
	delete(listed, "completion") // cobra's own

	walk(newRoot(), func(cmd *cobra.Command) {
		if !cmd.Runnable() || cmd.HasSubCommands() && !cmd.HasAvailableLocalFlags() {
			return
		}
		name, want := strings.TrimPrefix(cmd.CommandPath(), "sandmesh "), flagsIn(cmd.LocalFlags().FlagUsages())
		if got, ok := listed[name]; !ok || !slices.Equal(got, want) {
			t.Errorf("docs/reference/cli.md needs a row for `%s` with the flags %v, and has %v", name, want, got)
		}
		delete(listed, name)
	})
	if len(listed) > 0 {
		t.Errorf("docs/reference/cli.md lists commands that do not exist: %v", slices.Sorted(maps.Keys(listed)))
	}
}

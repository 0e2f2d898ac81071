package main

import (
	"encoding/json"
	"fmt"
	"regexp"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"
)

// jsonFlag gives a command that prints records its --json flag.
func jsonFlag(cmd *cobra.Command) *bool {
	return cmd.Flags().Bool("json", false, "print JSON")
}

// printJSON writes a result to stdout.
func printJSON(cmd *cobra.Command, result any) error {
	out := json.NewEncoder(cmd.OutOrStdout())
	out.SetEscapeHTML(false)
	out.SetIndent("", "  ")
	return out.Encode(result)
}

// A table writes aligned columns to stdout, once it is flushed.
type table struct{ out *tabwriter.Writer }

func newTable(cmd *cobra.Command, headings ...string) table {
	t := table{tabwriter.NewWriter(cmd.OutOrStdout(), 0, 0, 2, ' ', 0)}
	if len(headings) > 0 {
		t.row(headings...)
	}
	return t
}

func (t table) row(cells ...string) { fmt.Fprintln(t.out, strings.Join(cells, "\t")) }

func (t table) flush() error { return t.out.Flush() }

var plainWord = regexp.MustCompile(`^[\w./:@%+=,-]+$`)

// shellWord quotes text, if need be, for a command line that the user will paste.
func shellWord(text string) string {
	if plainWord.MatchString(text) {
		return text
	}
	return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'"
}

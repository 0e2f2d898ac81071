package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"regexp"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"

	"github.com/spf13/cobra"
)

// An output is stdout, and remembers its first failure. No command exits 0 after
// one, since what was lost may be a secret that is printed only once.
type output struct {
	io.WriteCloser
	err error
}

func (o *output) Write(p []byte) (int, error) {
	n, err := o.WriteCloser.Write(p)
	o.err = cmp.Or(o.err, err)
	return n, err
}

// printSecret prints what is shown only once: the line, or the result as JSON.
// If that fails nobody holds the secret, so it is revoked.
func printSecret[T any](cmd *cobra.Command, line string, result T, asJSON bool, revoke func() error) (err error) {
	if asJSON {
		err = printJSON(cmd, result)
	} else {
		_, err = fmt.Fprintln(cmd.OutOrStdout(), line)
	}
	if err == nil {
		return nil
	}
	if errRevoke := revoke(); errRevoke != nil {
		return fmt.Errorf("it was made, but could be neither printed (%w) nor revoked (%w)", err, errRevoke)
	}
	return fmt.Errorf("it could not be printed, so it is revoked: %w", err)
}

// jsonFlag gives a command that prints records its --json flag.
func jsonFlag(cmd *cobra.Command) *bool {
	return cmd.Flags().Bool("json", false, "print JSON")
}

// printJSON writes a result to stdout.
func printJSON(cmd *cobra.Command, result any) error {
	return writeJSON(cmd.OutOrStdout(), result, "  ")
}

// writeJSON also escapes the control characters that JSON permits. A terminal may take U+009B for "ESC [".
func writeJSON[T any](w io.Writer, value T, indent string) error {
	var text strings.Builder
	out := json.NewEncoder(&text)
	out.SetEscapeHTML(false)
	out.SetIndent("", indent)
	if err := out.Encode(value); err != nil {
		return err
	}
	_, err := io.WriteString(w, lateControl.ReplaceAllStringFunc(text.String(), func(c string) string { return fmt.Sprintf(`\u%04x`, []rune(c)[0]) }))
	return err
}

var lateControl = regexp.MustCompile(`[\x7f-\x9f]`)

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

// printable keeps other people's text from breaking a table or steering the terminal.
func printable(s string) string {
	if strings.ContainsFunc(s, func(r rune) bool { return !unicode.IsPrint(r) }) {
		return strconv.Quote(s)
	}
	return s
}

func formatMillis(unixMillis int64) string { return time.UnixMilli(unixMillis).Format(time.RFC3339) }

func formatBytes(n uint64) string {
	if n < 1024 {
		return fmt.Sprintf("%d B", n)
	}
	size, unit := float64(n)/1024, 0
	for ; size >= 1024; unit++ {
		size /= 1024
	}
	return fmt.Sprintf("%.1f %ciB", size, "KMGTPE"[unit])
}

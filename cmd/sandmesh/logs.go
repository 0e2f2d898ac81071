package main

import (
	"cmp"
	"fmt"
	"maps"
	"net"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/logring"
	"github.com/sandmesh/sandmesh/internal/wait"
)

// followEvery is how often `logs -f` asks the mesh.
const followEvery = time.Second

func (c *cli) logsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "logs [ID]",
		Short: "Show recent requests or outbound connections, from the whole mesh",
		Long: "Asks every edge for the requests that it remembers, and prints them oldest first. ID is a sandbox or an app.\n" +
			"Nodes that do not answer are named on stderr.",
		Args: cobra.MaximumNArgs(1),
	}
	var q client.LogQuery
	flags := cmd.Flags()
	flags.StringVar(&q.RequestID, "request", "", "only the request with this `id`, or those of this trace")
	flags.StringVar(&q.Project, "project", "", "only this project's")
	flags.BoolVar(&q.Errors, "errors", false, "only failures and refusals")
	flags.IntVarP(&q.Limit, "limit", "n", 100, "how many of the newest to print, up to 1000")
	egress := flags.Bool("egress", false, "outbound connections, in place of requests")
	follow := flags.BoolP("follow", "f", false, "go on printing new entries until interrupted")
	asJSON := flags.Bool("json", false, "print a line of JSON for each entry")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		q.Kind = client.LogRequest
		if *egress {
			q.Kind = client.LogEgress
		}
		if len(args) > 0 {
			q.Sandbox = args[0]
		}
		api, out := c.client(), logPrinter{cmd: cmd, asJSON: *asJSON}
		logs, err := api.Logs(cmd.Context(), q)
		if err == nil {
			err = out.print(logs)
		}
		switch {
		case err != nil:
			return err
		case *follow:
			q.After = logs.Cursor
			return out.follow(api, q)
		case logs.More:
			cmd.PrintErrf("These are the newest %d; --limit shows more.\n", len(logs.Entries))
		case len(logs.Entries) == 0:
			cmd.PrintErrln("No recent entry matches.")
		}
		return nil
	}
	return cmd
}

// A logPrinter prints entries to stdout, and to stderr each change in who does not answer.
type logPrinter struct {
	cmd    *cobra.Command
	asJSON bool
	silent map[string]string
}

func (p *logPrinter) print(logs client.Logs) (err error) {
	for _, e := range slices.Backward(logs.Entries) {
		if p.asJSON {
			err = writeJSON(p.cmd.OutOrStdout(), e, "")
		} else {
			_, err = fmt.Fprintln(p.cmd.OutOrStdout(), logLine(e))
		}
		if err != nil {
			return err
		}
	}
	p.warn(logs.Reasons)
	return nil
}

func (p *logPrinter) warn(silent map[string]string) {
	for _, node := range slices.Sorted(maps.Keys(silent)) {
		if p.silent[node] != silent[node] {
			p.cmd.PrintErrf("warning: entries of %s are missing: %s\n", printable(node), printable(silent[node]))
		}
	}
	p.silent = silent
}

// follow outlasts a restart of the node, as the cursor does.
func (p *logPrinter) follow(api *client.Client, q client.LogQuery) error {
	ctx := p.cmd.Context()
	for q.Limit = logring.MaxLimit; wait.Sleep(ctx, followEvery); {
		logs, err := api.Logs(ctx, q)
		switch {
		case ctx.Err() != nil:
		case err != nil:
			p.warn(map[string]string{"all nodes": err.Error()})
		default:
			if logs.More {
				p.cmd.PrintErrln("warning: entries are skipped here, as they come too fast: name a sandbox, or add --errors")
			}
			if err := p.print(logs); err != nil {
				return err
			}
			q.After = logs.Cursor
		}
	}
	return nil
}

// logLine has widths of its own, and no table's, so that lines which are printed later still align.
func logLine(e client.LogEntry) string {
	line := fmt.Sprintf("%s  %-10s  %-12s  ", e.Time.Local().Format("Jan 02 15:04:05.000"), printable(e.Node), printable(cmp.Or(e.Sandbox, e.App, "-")))
	if e.Kind == client.LogEgress {
		line += fmt.Sprintf("%-8s  %9s  %s", printable(e.Verdict), formatTook(e.DurationMillis), destinationOf(e))
		if e.Method != "" { // an edge has added a secret to it
			line += "  " + askedIn(e) + " " + statusOf(e)
		}
		if e.Rule != "" {
			line += "  by " + printable(e.Rule)
		}
	} else {
		line += fmt.Sprintf("%s  %-3s  %9s  %s", printable(e.RequestID), statusOf(e), formatTook(e.DurationMillis), askedIn(e))
	}
	if e.Error != "" {
		line += "  " + printable(e.Error)
	}
	return line
}

func statusOf(e client.LogEntry) string {
	if e.Status == 0 {
		return "-"
	}
	return strconv.Itoa(e.Status)
}

func askedIn(e client.LogEntry) string {
	if e.Method == "" {
		return printable(cmp.Or(e.Protocol, "-"))
	}
	return strings.TrimSpace(printable(e.Method) + " " + printable(e.Path))
}

func destinationOf(e client.LogEntry) string {
	to := cmp.Or(e.Host, e.Address)
	if e.Port != 0 {
		to = net.JoinHostPort(to, strconv.Itoa(int(e.Port)))
	}
	return printable(e.Protocol + " " + to)
}

func formatTook(millis float64) string {
	if millis < 10_000 {
		return fmt.Sprintf("%.1f ms", millis)
	}
	return time.Duration(millis * float64(time.Millisecond)).Round(time.Second).String()
}

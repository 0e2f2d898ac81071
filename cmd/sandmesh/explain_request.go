package main

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/logring"
)

// isRequestID tells an id from a URL, or from a bare host name.
func isRequestID(arg string) bool { return !strings.ContainsAny(arg, "./") }

// explainRequest tells what became of a request, or of each request of a trace. It fails if one of them did.
func (c *cli) explainRequest(cmd *cobra.Command, id string, asJSON bool) error {
	id = strings.TrimSpace(id)
	if id == "" {
		return errors.New("give a URL or a request id")
	}
	logs, err := c.client().Logs(cmd.Context(), client.LogQuery{RequestID: id})
	if err != nil {
		return err
	}
	(&logPrinter{cmd: cmd}).warn(logs.Reasons)
	if len(logs.Entries) == 0 {
		return fmt.Errorf("no edge that answered remembers a request %q: it is still open, is too old, or came before the edge's last restart; to explain a sandbox, give its URL", id)
	}
	if asJSON {
		err = printJSON(cmd, logs)
	} else {
		t := newTable(cmd)
		for i, e := range slices.Backward(logs.Entries) {
			describeRequest(t, e)
			if i > 0 {
				t.row()
			}
		}
		err = t.flush()
	}
	for _, e := range logs.Entries {
		if new(logring.Entry(e)).Failed() {
			return errors.Join(err, fmt.Errorf("failed at the %s hop with %s", printable(cmp.Or(e.Hop, "app")), printable(cmp.Or(e.Error, strconv.Itoa(e.Status)))))
		}
	}
	return err
}

func describeRequest(t table, e client.LogEntry) {
	// row leaves out the parts that do not apply, and itself if none does.
	row := func(name string, parts ...string) {
		parts = slices.DeleteFunc(parts, func(part string) bool { return part == "" })
		if len(parts) > 0 {
			t.row(name, strings.Join(parts, ", "))
		}
	}
	text := func(format, value string) string {
		if value == "" || value == "0" {
			return ""
		}
		return fmt.Sprintf(format, printable(value))
	}
	took := func(format string, millis float64) string {
		if millis == 0 {
			return ""
		}
		return fmt.Sprintf(format, formatTook(millis))
	}
	row("request", printable(e.RequestID), text("trace %s", e.TraceID))
	row("ended", e.Time.Local().Format("2006-01-02 15:04:05.000 MST"))
	port, answerer := text("port %s", strconv.Itoa(int(e.Port))), "app"
	if e.Kind == client.LogEgress { // a sandbox's own request, to which an edge has added a secret
		row("to", printable(e.Host), port, text("by the rule %s", e.Rule))
		port, answerer = "", "host"
	}
	row("visitor", printable(e.Client), text("user %s", e.User), text("by the link %s", e.Link))
	row("asked", strings.TrimSpace(printable(e.Method)+" "+printable(e.Path)), printable(e.Protocol))
	row("edge", printable(e.Node))
	row("sandbox", printable(e.Sandbox), text("app %s", e.App), port, text("project %s", e.Project))
	row("worker", printable(e.Worker))
	row("timings", took("%s to wake", e.WakeMillis), took("%s to the first byte", e.FirstByteMillis), took("%s in all", e.DurationMillis),
		text("retries: %s", strconv.Itoa(e.Retries)))
	row("bytes", formatBytes(uint64(e.BytesIn))+" in", formatBytes(uint64(e.BytesOut))+" out")
	status := text("%s ", strconv.Itoa(e.Status))
	switch {
	case e.Error != "":
		row("outcome", fmt.Sprintf("%s%s, at the %s hop", status, printable(e.Error), printable(e.Hop)))
		row("", printable(e.Message))
	case e.Status >= 500:
		row("outcome", status+"from the "+answerer+" itself: the mesh delivered the request")
	default:
		row("outcome", status+"served")
	}
}

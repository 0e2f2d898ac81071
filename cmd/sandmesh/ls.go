package main

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/sandmesh/sandmesh/catalog/client"
)

func (c *cli) lsCommand() *cobra.Command {
	var filter client.Filter
	cmd := &cobra.Command{Use: "ls", Short: "List sandboxes, with their activity", Args: cobra.NoArgs}
	cmd.Flags().StringVar(&filter.Worker, "worker", "", "only those on this worker")
	cmd.Flags().StringVar(&filter.Label, "label", "", "only those with this label, as `KEY[=VALUE]`")
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if *asJSON {
			return listAsJSON(cmd, c.client(), filter)
		}
		t, rows := newTable(cmd, "ID", "STATE", "ACCESS", "WORKER", "TARGET", "IN", "OUT", "ACTIVE", "URL"), 0
		_, err := c.client().Each(cmd.Context(), filter, func(s client.Sandbox) error {
			t.row(sandboxCells(s, time.Now())...)
			rows++
			if rows%maxAligned == 0 {
				return t.flush()
			}
			return nil
		})
		if err != nil {
			return err
		}
		return t.flush()
	}
	return cmd
}

// maxAligned is how many rows ls holds back in order to align their columns.
const maxAligned = 5000

// listAsJSON prints one array, a row at a time. A listing that fails leaves it open, so no part passes for the whole.
func listAsJSON(cmd *cobra.Command, api *client.Client, filter client.Filter) error {
	var text bytes.Buffer
	enc := json.NewEncoder(&text)
	enc.SetEscapeHTML(false)
	enc.SetIndent("  ", "  ")
	before, end := "[\n  ", "[]\n"
	_, err := api.Each(cmd.Context(), filter, func(s client.Sandbox) error {
		text.Reset()
		text.WriteString(before)
		if err := enc.Encode(recordOf(s)); err != nil {
			return err
		}
		before, end = ",\n  ", "\n]\n"
		_, err := cmd.OutOrStdout().Write(bytes.TrimSuffix(text.Bytes(), []byte("\n")))
		return err
	})
	if err == nil {
		_, err = fmt.Fprint(cmd.OutOrStdout(), end)
	}
	return err
}

// A sandboxRecord is a sandbox as the API sends it, so that a script finds every
// column in every row. The client's type leaves out the empty ones, as a write must.
type sandboxRecord struct {
	client.Sandbox
	Worker      *string         `json:"worker"`
	Target      *string         `json:"target"`
	TokenSHA256 *string         `json:"token_sha256"`
	Domain      *string         `json:"domain"`
	App         *string         `json:"app"`
	Activity    client.Activity `json:"activity"`
}

func recordOf(s client.Sandbox) sandboxRecord {
	orNull := func(text string) *string {
		if text == "" {
			return nil
		}
		return &text
	}
	return sandboxRecord{s, orNull(s.Worker), orNull(s.Target), orNull(s.TokenSHA256), orNull(s.Domain), orNull(s.App), s.Activity}
}

func sandboxCells(s client.Sandbox, now time.Time) []string {
	activity := s.Activity
	state := s.State
	switch {
	case state == client.Paused && activity.WakeSince != 0:
		state += " (waking)"
	case state == client.Running && activity.IdleSince != 0:
		state += " (idle)"
	}
	active := "never"
	if activity.LastActive != 0 {
		active = max(0, now.Sub(time.UnixMilli(activity.LastActive))).Round(time.Second).String() + " ago"
	}
	url := "-"
	if ports := slices.Sorted(maps.Keys(s.URLs)); len(ports) > 0 {
		url = s.URLs[ports[0]]
		if len(ports) > 1 {
			url += fmt.Sprintf(" (and %d more)", len(ports)-1)
		}
	} else if s.AllPorts {
		url = "<port>-" + s.ID + "." + s.Domain
	}
	return []string{
		s.ID, state, s.Access, cmp.Or(s.Worker, "-"), cmp.Or(s.Target, "-"),
		formatBytes(activity.BytesIn), formatBytes(activity.BytesOut), active, url,
	}
}

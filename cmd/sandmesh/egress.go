package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/policy"
	"github.com/sandmesh/sandmesh/internal/typed"
)

// maxPolicyFile leaves room for a policy's indentation, and for UTF-16.
const maxPolicyFile = 16 * policy.MaxSize

// readPolicy reads the value of --egress: JSON, the name of a file that holds it, or "" for no policy.
func readPolicy(value string) (*client.Egress, error) {
	value = typed.Word(value)
	text := []byte(value)
	switch {
	case value == "":
		return new(client.Egress), nil
	case !strings.HasPrefix(value, "{"):
		file, err := os.Open(value)
		if err != nil {
			return nil, fmt.Errorf(`give a file, or JSON such as {"default": "deny"}: %w`, err)
		}
		defer file.Close()
		if text, err = io.ReadAll(io.LimitReader(file, maxPolicyFile)); err != nil {
			return nil, err
		}
		text = typed.Text(text)
	}
	var compact bytes.Buffer
	if err := json.Compact(&compact, text); err != nil {
		return nil, fmt.Errorf("is not JSON: %w", err)
	}
	if _, err := policy.Parse(compact.String()); err != nil {
		return nil, err
	}
	return client.ParseEgress(text)
}

// explainEgress is `explain ID --to HOST:PORT`.
func (c *cli) explainEgress(cmd *cobra.Command, id, to string, asJSON bool) error {
	verdict, err := c.client().ExplainEgress(cmd.Context(), id, typed.Word(to))
	switch {
	case err != nil:
		return err
	case asJSON:
		err = printJSON(cmd, verdict)
	default:
		_, err = fmt.Fprintln(cmd.OutOrStdout(), printable(verdict.Detail))
	}
	if err == nil && !verdict.Allowed {
		return fmt.Errorf("%s cannot reach %s", printable(id), printable(to))
	}
	return err
}

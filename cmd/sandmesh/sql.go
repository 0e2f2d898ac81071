package main

import (
	"encoding/json"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/typed"
)

// maxSQLFile is far above what a request may hold, even in UTF-16, and stops a wrong file from being read whole.
const maxSQLFile = 32 << 20

func (c *cli) sqlCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "sql STATEMENT [VALUE]...",
		Short: "Read or write the catalog",
		Long: "Runs SQL on this node's catalog, all or nothing. Each VALUE fills a ? as text.\n" +
			"With - for STATEMENT, the SQL is read from stdin.",
		Example: "  sandmesh sql 'SELECT url, worker FROM routes'\n" +
			"  sandmesh sql \"UPDATE sandboxes SET state = 'paused' WHERE id = ?\" web",
		Args: cobra.MinimumNArgs(1),
	}
	wait, asJSON := waitFlag(cmd), jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		statement := client.Statement{SQL: args[0]}
		if args[0] == "-" {
			text, err := io.ReadAll(io.LimitReader(cmd.InOrStdin(), maxSQLFile+1))
			if err != nil {
				return fmt.Errorf("read SQL from stdin: %w", err)
			}
			if len(text) > maxSQLFile {
				return fmt.Errorf("stdin holds over %d MiB, too much for one request: split it", maxSQLFile>>20)
			}
			statement.SQL = string(typed.Text(text))
		}
		if strings.TrimSpace(statement.SQL) == "" {
			return usagef("the statement is empty")
		}
		if err := typed.CheckUTF8(statement.SQL); err != nil {
			return fmt.Errorf("the statement: %w", err)
		}
		for i, value := range args[1:] {
			if err := typed.CheckUTF8(value); err != nil {
				return fmt.Errorf("value %d: %w", i+1, err)
			}
			statement.Args = append(statement.Args, value)
		}
		result, err := c.client().SQL(cmd.Context(), []client.Statement{statement}, wait()...)
		if err != nil {
			return err
		}
		warnOfSpread(cmd, result.Spread)
		if *asJSON {
			return printJSON(cmd, sqlObjects(result.Results))
		}
		for _, rows := range result.Results {
			if err := printRows(cmd, rows); err != nil {
				return err
			}
		}
		return nil
	}
	return cmd
}

func printRows(cmd *cobra.Command, rows client.Rows) error {
	if len(rows.Columns) == 0 {
		cmd.PrintErrln("rows changed:", rows.RowsAffected)
		return nil
	}
	cells := make([]string, len(rows.Columns))
	for i, name := range rows.Columns {
		cells[i] = printable(name)
	}
	t := newTable(cmd, cells...)
	for _, row := range rows.Rows {
		for i, value := range row {
			if value == nil {
				value = "NULL"
			}
			cells[i] = printable(fmt.Sprint(value))
		}
		t.row(cells...)
	}
	return t.flush()
}

// An sqlObject is a row as a JSON object, with its columns in their order.
type sqlObject struct {
	columns []string
	values  []any
}

func sqlObjects(results []client.Rows) []sqlObject {
	objects := []sqlObject{}
	for _, rows := range results {
		for _, values := range rows.Rows {
			objects = append(objects, sqlObject{rows.Columns, values})
		}
	}
	return objects
}

func (o sqlObject) MarshalJSON() ([]byte, error) {
	fields := make([]string, len(o.columns))
	for i, column := range o.columns {
		name, _ := json.Marshal(column) // a string always marshals
		value, err := json.Marshal(o.values[i])
		if err != nil {
			return nil, err
		}
		fields[i] = string(name) + ":" + string(value)
	}
	return []byte("{" + strings.Join(fields, ",") + "}"), nil
}

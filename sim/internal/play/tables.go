package play

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
)

// pageSize keeps each query of a table well within the API's limits.
const pageSize = 200

// agree requires that all running nodes are ready and hold the same rows: both
// what their edges route by, what SQL shows their users, and the mesh's keys.
func (p *player) agree(ctx context.Context) error {
	members := p.members()
	if len(members) == 0 {
		return errors.New("no node is running")
	}
	for _, m := range members {
		if !m.ready() {
			return fmt.Errorf("%s has not finished its first sync", m.name)
		}
	}
	if wrong := p.ledger.Disagreement(indexes(members)); wrong != nil {
		return errors.New(wrong.Text)
	}
	for _, t := range [][2]string{{"sandboxes", "id"}, {"links", "token_sha256"}, {"hosts", "name"}, {"domains", "name"}} {
		if err := alike(members, t[0], func(m *member) (map[string][]string, error) { return m.table(ctx, t[0], t[1], "*") }); err != nil {
			return err
		}
	}
	return alike(members, "the signed records", (*member).records)
}

// alike requires that read gives the same rows, by key, on all the members.
func alike(members []*member, what string, read func(*member) (map[string][]string, error)) error {
	var want map[string][]string
	for _, m := range members {
		got, err := read(m)
		if err != nil {
			return err
		}
		if want == nil {
			want = got
		}
		if key, differs := firstDifference(want, got); differs {
			return fmt.Errorf("in %s, %s is %.200v on %s but %.200v on %s", what, key, want[key], members[0].name, got[key], m.name)
		}
	}
	return nil
}

// records returns the version of each of the mesh's keys.
func (m *member) records() (map[string][]string, error) {
	all := map[string][]string{}
	for _, kind := range []catalog.RecordKind{catalog.SecretRecord, catalog.APIKeyRecord, catalog.VaultRecord} {
		records, err := m.Reader.Records(kind, "")
		if err != nil {
			return nil, fmt.Errorf("on %s: %w", m.name, err)
		}
		for _, r := range records {
			all[string(kind)+"/"+r.Key] = []string{fmt.Sprint("the write at clock ", r.Stamp.Clock)}
		}
	}
	return all, nil
}

func firstDifference(a, b map[string][]string) (key string, differs bool) {
	if maps.EqualFunc(a, b, slices.Equal) {
		return "", false
	}
	keys := slices.Sorted(slices.Values(slices.AppendSeq(slices.Collect(maps.Keys(a)), maps.Keys(b))))
	return keys[slices.IndexFunc(keys, func(key string) bool { return !slices.Equal(a[key], b[key]) })], true
}

// table reads some columns of a whole table, by its key.
func (m *member) table(ctx context.Context, name, key, columns string) (map[string][]string, error) {
	all := map[string][]string{}
	query := fmt.Sprintf("SELECT %[1]s, %[2]s FROM %[3]s WHERE %[1]s > ? ORDER BY %[1]s LIMIT %[4]d", key, columns, name, pageSize)
	for after := ""; ; {
		rows, err := m.query(ctx, query, after)
		if err != nil {
			return nil, err
		}
		for _, row := range rows {
			after, all[row[0]] = row[0], row[1:]
		}
		if len(rows) < pageSize {
			return all, nil
		}
	}
}

// query runs one statement, and returns its rows as text.
func (m *member) query(ctx context.Context, sql string, args ...any) ([][]string, error) {
	result, err := m.API.SQL(ctx, []client.Statement{{SQL: sql, Args: args}})
	if err != nil {
		return nil, fmt.Errorf("on %s: %w", m.name, err)
	}
	rows := [][]string{}
	for _, statement := range result.Results {
		for _, values := range statement.Rows {
			row := make([]string, len(values))
			for i, value := range values {
				row[i] = fmt.Sprint(value)
				if value == nil {
					row[i] = "NULL"
				}
			}
			rows = append(rows, row)
		}
	}
	return rows, nil
}

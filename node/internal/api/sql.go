package api

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"net/http"
	"strconv"
	"strings"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
)

const sqlPath = "/v1/sql"

// readStatements decodes one statement and one argument at a time. A value takes many times
// more memory than its text, so a request with too many is refused before they all exist.
func readStatements(w http.ResponseWriter, r *http.Request) (statements []catalog.Statement, err error) {
	var req struct {
		Statements json.RawMessage `json:"statements"`
	}
	if err := readStruct(w, r, &req, maxSQLBody); err != nil {
		return nil, err
	}
	type statement struct {
		SQL  string          `json:"sql"`
		Args json.RawMessage `json:"args"`
	}
	arguments := 0
	err = eachElement("statements", req.Statements, func(given statement) error {
		switch {
		case len(statements) == maxStatements:
			return refuse(client.CodeTooLarge, "one request may have %d statements: send fewer at once", maxStatements)
		case strings.TrimSpace(given.SQL) == "":
			return invalid(fmt.Sprintf("statements[%d].sql", len(statements)), "is empty")
		}
		next := catalog.Statement{SQL: given.SQL}
		err := eachElement("statements.args", given.Args, func(arg json.RawMessage) error {
			arguments++
			if arguments > maxArguments {
				return refuse(client.CodeTooLarge, "one request may have %d arguments: send fewer at once", maxArguments)
			}
			next.Args = append(next.Args, bindable(arg))
			return nil
		})
		statements = append(statements, next)
		return err
	})
	if err == nil && len(statements) == 0 {
		err = invalid("statements", `must hold at least one, such as {"sql": "SELECT * FROM routes"}`)
	}
	return statements, err
}

// eachElement visits the elements of a field's valid JSON, which must be an array, null or absent.
func eachElement[T any](field string, array json.RawMessage, visit func(T) error) error {
	if len(array) == 0 || string(array) == "null" {
		return nil
	}
	dec := json.NewDecoder(bytes.NewReader(array))
	dec.DisallowUnknownFields()
	if opening, _ := dec.Token(); opening != json.Delim('[') {
		return invalid(field, "must be an array")
	}
	for dec.More() {
		var element T
		if err := dec.Decode(&element); err != nil {
			return decodingError(field, err)
		}
		if err := visit(element); err != nil {
			return err
		}
	}
	return nil
}

// sqlRoute serves /v1/sql.
type sqlRoute struct {
	store     *catalog.Store
	publisher *publisher
	feed      *Feed
	large     turns // for bodies over maxBody, or of unknown length
}

func (s *sqlRoute) serve(w http.ResponseWriter, r *http.Request) error {
	result, err := s.execute(w, r)
	if err != nil {
		return err
	}
	answer := client.SQLResult{Results: []client.Rows{}, Cursor: s.feed.cursorAt(result.Cursor)}
	for _, a := range result.Answers {
		spellInfinities(a.Rows)
		answer.Results = append(answer.Results, client.Rows{Columns: orEmpty(a.Columns), Rows: orEmpty(a.Rows), RowsAffected: a.Changed})
	}
	var status int
	if status, answer.Spread, err = s.publisher.spreadSandboxes(r, result); err != nil {
		return err
	}
	writeInTime(w, status, answer)
	return nil
}

// execute reads and runs a request's statements. A large request holds its turn for that long, and not while it waits for other nodes.
func (s *sqlRoute) execute(w http.ResponseWriter, r *http.Request) (catalog.Result, error) {
	if r.ContentLength < 0 || r.ContentLength > maxBody {
		done, err := s.large.take(r)
		if err != nil {
			return catalog.Result{}, err
		}
		defer done()
	}
	statements, err := readStatements(w, r)
	if err != nil {
		return catalog.Result{}, err
	}
	audit(r, "sql", statements[0].SQL)
	audit(r, "statements", strconv.Itoa(len(statements)))
	key, remote := keyOf(r)
	if !remote || !key.ReadOnly {
		return s.publisher.Exec(r.Context(), statements...)
	}
	result, err := s.store.Query(r.Context(), statements...)
	if errors.Is(err, catalog.ErrReadOnly) {
		err = key.refuseWrite()
	}
	return result, err
}

// bindable turns a valid JSON value into an SQL one. Arrays and objects become
// their text, which is what the JSON columns hold.
func bindable(arg json.RawMessage) any {
	switch arg[0] {
	case 'n':
		return nil
	case 't', 'f':
		return arg[0] == 't'
	case '"':
		var s string
		_ = json.Unmarshal(arg, &s) // it is a string
		return s
	case '[', '{':
		var compact bytes.Buffer
		_ = json.Compact(&compact, arg) // it is valid
		return compact.String()
	}
	return json.Number(arg)
}

// spellInfinities replaces the only SQL values that JSON cannot carry.
func spellInfinities(rows [][]any) {
	for _, row := range rows {
		for i, value := range row {
			if f, ok := value.(float64); ok && math.IsInf(f, 0) {
				row[i] = fmt.Sprint(f)
			}
		}
	}
}

// cells is one row of a query of our own. NULL reads as the zero value.
type cells []any

func (c cells) text(i int) string {
	s, _ := c[i].(string)
	return s
}

func (c cells) integer(i int) int64 {
	n, _ := c[i].(int64)
	return n
}

// selectPage runs a query whose first column is its sort key, and whose last
// two parameters are the key to start after and the number of rows.
func selectPage(store *catalog.Store, r *http.Request, query string, args ...any) (rows []cells, next string, err error) {
	params := r.URL.Query()
	limit, err := pageSize(params)
	if err != nil {
		return nil, "", err
	}
	result, err := store.Query(r.Context(), catalog.Statement{SQL: query, Args: append(args, params.Get("after"), limit+1)})
	if err != nil {
		return nil, "", err
	}
	for _, row := range result.Answers[0].Rows {
		if len(rows) == limit {
			return rows, rows[limit-1].text(0), nil
		}
		rows = append(rows, row)
	}
	return rows, "", nil
}

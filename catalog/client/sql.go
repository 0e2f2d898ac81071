package client

import (
	"context"
	"net/http"
)

// A Statement is one SQL statement and the values of its ? parameters.
type Statement struct {
	SQL  string `json:"sql"`
	Args []any  `json:"args,omitempty"` // strings, numbers, booleans and nil; anything else is bound as its JSON text
}

// Rows is what one statement returned.
type Rows struct {
	Columns      []string `json:"columns"`
	Rows         [][]any  `json:"rows"` // each value is a string, a json.Number or nil
	RowsAffected int64    `json:"rows_affected"`
}

// An SQLResult holds the outcome of each statement, in order.
type SQLResult struct {
	Results []Rows `json:"results"`
	Cursor  string `json:"cursor"` // events go on from here
	Spread
}

// SQL runs statements in one transaction: all take effect, or none does.
func (c *Client) SQL(ctx context.Context, statements []Statement, opts ...Option) (SQLResult, error) {
	return call[SQLResult](ctx, c, http.MethodPost, "/v1/sql", map[string][]Statement{"statements": statements}, opts...)
}

package api

import (
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"time"
)

// checkParams refuses a query that would otherwise be ignored, before anything is written.
func checkParams(r *http.Request, known []string) error {
	if r.URL.RawQuery == "" {
		return nil
	}
	query, err := url.ParseQuery(r.URL.RawQuery)
	if err != nil {
		return invalid("query", "%v", err)
	}
	for name, values := range query {
		if !slices.Contains(known, name) {
			return unknownName(name, "query parameter", known)
		}
		if len(values) > 1 {
			return invalid(name, "is given more than once")
		}
	}
	if query.Has("wait") {
		if wait, err := time.ParseDuration(query.Get("wait")); err != nil || wait < 0 || wait > maxWait {
			return invalid("wait", "must be a duration such as 5s, up to %v", maxWait)
		}
	}
	return nil
}

func pageSize(query url.Values) (int, error) {
	if query.Get("limit") == "" {
		return defaultPageSize, nil
	}
	limit, err := strconv.Atoi(query.Get("limit"))
	if err != nil || limit < 1 || limit > maxPageSize {
		return 0, invalid("limit", "must be a number from 1 to %d", maxPageSize)
	}
	return limit, nil
}

// orEmpty makes a list travel as [] rather than null.
func orEmpty[T any](list []T) []T {
	if list == nil {
		return []T{}
	}
	return list
}

package client

import (
	"context"
	"net/url"
	"strconv"
	"time"
)

// A Usage is what one life of a sandbox has used. Times are Unix milliseconds.
type Usage struct {
	Sandbox   string `json:"sandbox"`
	Life      string `json:"life"`
	Project   string `json:"project"`
	Labels    Labels `json:"labels"`
	Started   int64  `json:"started"`
	Ended     int64  `json:"ended"`    // 0 while it goes on
	BytesIn   uint64 `json:"bytes_in"` // towards the app
	BytesOut  uint64 `json:"bytes_out"`
	EgressIn  uint64 `json:"egress_in"` // towards the sandbox, on connections that it opened
	EgressOut uint64 `json:"egress_out"`
}

// Usage lists the lives of one project, or of all if it is empty. Unless endedAfter is
// zero, it lists only those that ended after it. By default, only control nodes keep usage.
func (c *Client) Usage(ctx context.Context, project string, endedAfter time.Time) ([]Usage, error) {
	query := url.Values{"project": {project}}
	if !endedAfter.IsZero() {
		query.Set("ended_after", strconv.FormatInt(endedAfter.UnixMilli(), 10))
	}
	return listAll[Usage](ctx, c, "usage", query)
}

package api

import "time"

const (
	maxBody    = 256 << 10 // of any request but SQL; the catalog's limit on a row is lower
	maxSQLBody = 16 << 20
	// bodyTimeout bounds the reading of one request's body.
	bodyTimeout = 30 * time.Second

	maxWait = 5 * time.Minute

	defaultPageSize = 1000
	maxPageSize     = 10000

	maxToken = 512 // it has to fit into a cookie and a query

	defaultLinkTTL = time.Hour
	maxLinkTTL     = 366 * 24 * time.Hour

	maxStreams = 256
	// eventBatch is how many changes a stream reads at once, and all that it ever holds.
	eventBatch = 256
	// stallTimeout is how long a stream's reader may take over one event before it is dropped.
	stallTimeout = 30 * time.Second
)

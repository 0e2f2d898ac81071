package api

import "time"

const (
	maxBody    = 256 << 10 // of any request but SQL; the catalog's limit on a row is lower
	maxSQLBody = 16 << 20
	// bodyTimeout bounds the reading of one request's body.
	bodyTimeout = 30 * time.Second

	// What SQL may ask for in one request. Both are counted while the body is decoded.
	maxStatements = 100_000
	maxArguments  = 500_000

	maxWait = 5 * time.Minute

	defaultPageSize = 1000
	maxPageSize     = 10000

	// maxPageBytes ends a page of sandboxes after the row that passes it.
	maxPageBytes = 4 << 20

	// A page, or SQL with a body over maxBody, holds megabytes while it is served. So only
	// so many are served at once, and the others wait for maxTurnWait.
	maxPages    = 8
	maxLargeSQL = 4
	maxTurnWait = 10 * time.Second
	// answerTimeout is how long the client of one of these may take to read its answer.
	answerTimeout = 30 * time.Second

	maxToken = 512 // it has to fit into a cookie and a query

	defaultLinkTTL = time.Hour
	maxLinkTTL     = 366 * 24 * time.Hour

	maxStreams = 256
	// maxProjectStreams keeps the keys of one project from taking them all.
	maxProjectStreams = 16
	minHeartbeat      = time.Second
	maxHeartbeat      = time.Hour
	// eventBatch is how many changes a stream reads at once, and all that it ever holds.
	eventBatch = 256
	// stallTimeout is how long a stream's reader may take over one event before it is dropped.
	stallTimeout = 30 * time.Second
)

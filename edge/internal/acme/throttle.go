package acme

import (
	"context"
	"net/http"
	"strconv"
	"time"
)

// maxRetryAfter is the longest period of Let's Encrypt's limits. A longer wait is taken for a mistake.
const maxRetryAfter = 7 * 24 * time.Hour

// A throttled is a failure for which the CA said how long to stay away.
type throttled struct {
	error
	wait time.Duration
}

func (t throttled) Unwrap() error { return t.error }

// waitKey finds, in a request's context, where to note a Retry-After.
type waitKey struct{}

// callCA runs some requests within a time limit. If they fail after a Retry-After, the error is a [throttled].
func (i *Issuer) callCA(ctx context.Context, limit time.Duration, requests func(context.Context) error) error {
	var wait time.Duration
	ctx, cancel := context.WithTimeout(context.WithValue(ctx, waitKey{}, &wait), limit)
	defer cancel()
	err := requests(ctx)
	if err != nil && wait > 0 {
		return throttled{err, wait}
	}
	return err
}

// retryAfterReader notes the Retry-After of a refusal, which the client library does not pass on.
type retryAfterReader struct {
	next http.RoundTripper
	now  func() time.Time
}

func (t retryAfterReader) RoundTrip(r *http.Request) (*http.Response, error) {
	resp, err := t.next.RoundTrip(r)
	if wait, ok := r.Context().Value(waitKey{}).(*time.Duration); ok && err == nil && resp.StatusCode >= http.StatusBadRequest {
		*wait = max(*wait, parseRetryAfter(resp.Header.Get("Retry-After"), t.now()))
	}
	return resp, err
}

// parseRetryAfter reads seconds or a date. Anything else is no wait.
func parseRetryAfter(value string, now time.Time) (wait time.Duration) {
	if seconds, err := strconv.ParseUint(value, 10, 32); err == nil {
		wait = time.Duration(seconds) * time.Second
	} else if date, err := http.ParseTime(value); err == nil {
		wait = date.Sub(now)
	}
	return min(max(wait, 0), maxRetryAfter)
}

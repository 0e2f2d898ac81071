package upstream

import "time"

const (
	// idleTimeout is how long a tunnel stays in the pool.
	idleTimeout = time.Minute
	// maxIdleForOnce is the longest that a tunnel may have been idle to take a request that can be sent
	// only once. It is under the shortest idle_timeout, so no pause for idleness is on its way to cut it.
	maxIdleForOnce = 750 * time.Millisecond
	// keepAliveMargin is for the timers and schedulers along the way.
	keepAliveMargin = 10 * time.Millisecond
)

// A keepAlive is what is known of how long one port's app leaves an idle connection open.
//
// An app may close an idle connection just as a request sets out on it, and the edge cannot tell that
// from an app that read the request and died. So a request that can be sent only once takes a pooled
// tunnel only if the app has shown that it would have waited twice as long for it, the round trip
// included. It shows that by announcing a timeout, or by leaving another tunnel open for so long.
// Until then such requests get new tunnels, and the oldest idle one stays in the pool as the witness.
type keepAlive struct {
	proven    time.Duration // the app has left a tunnel open for this long
	roundTrip time.Duration // at most this, if it is not 0
}

// covers reports whether a tunnel that has been idle for so long will surely be open when a request arrives.
func (k keepAlive) covers(idle time.Duration) bool {
	return idle < maxIdleForOnce && 2*(idle+k.roundTrip)+keepAliveMargin <= k.proven
}

// learnFrom takes what a link knows as it goes into the pool.
func (k *keepAlive) learnFrom(l *link) {
	k.proven = max(k.proven, l.announced)
	if k.roundTrip == 0 || l.opening < k.roundTrip {
		k.roundTrip = l.opening
	}
}

// sawClosed forgets a proof that the app has belied, as a new version of it may.
func (k *keepAlive) sawClosed(idle time.Duration) {
	if idle < k.proven {
		k.proven = 0
	}
}

// idleLimit is how long the link may stay in the pool. It stays a second short of an announced timeout.
func (l *link) idleLimit() time.Duration {
	if l.announced == 0 {
		return idleTimeout
	}
	return min(idleTimeout, max(maxIdleForOnce, l.announced-time.Second))
}

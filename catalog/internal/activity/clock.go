package activity

import (
	"context"
	"time"

	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
)

// maxAhead is how far an entry's times may lie ahead of this node's clock.
const maxAhead = time.Hour

// ClampTimes sets the times that lie in the future to now. They merge by maximum,
// so one that was taken while a clock was a year ahead would otherwise stand for that year.
// It reads nothing unless an entry that was stored since the last call may have such a time.
func (st *Store) ClampTimes(ctx context.Context) error {
	now := st.Now().UnixMilli()
	limit := now + maxAhead.Milliseconds()
	if st.latest.Load() <= limit {
		return nil
	}
	st.latest.Store(limit)
	var found bool
	err := st.Read(func(conn *sqlite.Conn) error {
		return conn.Each(`SELECT 1 FROM _activity_entries WHERE max(last_active, changed) > ? LIMIT 1`, func(*sqlite.Stmt) bool {
			found = true
			return false
		}, limit)
	})
	if err == nil && found {
		err = st.Update(ctx, func(tx *Tx) error {
			tx.exec(`UPDATE _activity_entries SET last_active = min(last_active, ?1), changed = min(changed, ?1) WHERE max(last_active, changed) > ?2`, now, limit)
			tx.exec(`UPDATE _activity_reviews SET due = ?1 WHERE due > ?2 + ?3`, now, limit, maxAwait.Milliseconds())
			st.reviews.Raise()
			return tx.err
		})
	}
	if err != nil {
		st.latest.Store(maxValue) // so that the next call tries again
	}
	return err
}

// noteTimes is called for each entry that is stored.
func (st *Store) noteTimes(e Entry) {
	if latest := max(e.LastActive, e.Changed); latest > st.latest.Load() {
		st.latest.Store(latest)
	}
}

package activity

import (
	"time"

	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
)

const (
	// settleTime lets the forwarder's last report, and the page that carries it, arrive before a usage event.
	settleTime = 3 * time.Second
	// afterlife is how long after their last change an ended life's entries spread, for nodes
	// that are cut off. They are then shelved for as long again, for late counts to add to.
	afterlife = 30 * time.Minute
	// A life that has yet to arrive is looked for quickLooks times at settleTime, and then at slowLook for maxAwait.
	quickLooks = 100
	slowLook   = time.Minute
	maxAwait   = 24 * time.Hour
	maxLooks   = quickLooks + int64(maxAwait/slowLook)
	// maxReviewedAtOnce keeps one transaction short.
	maxReviewedAtOnce = 500
	// reviewPause lets deletes that came close together share a transaction.
	reviewPause = 50 * time.Millisecond
)

func (tx *Tx) review(id string, life row.Stamp, due time.Time) {
	tx.exec(`INSERT INTO _activity_reviews VALUES (?, ?, ?3, NULL) ON CONFLICT DO UPDATE SET due = min(due, ?3)`, id, lifeKey(life), due.UnixMilli())
	tx.store.reviews.Raise()
}

// forgotten reports whether an ended life's entry is too old to take in. Entries
// spread until then, so none that was shelved or dropped comes back from a slower node.
func (tx *Tx) forgotten(e Entry) bool {
	if tx.Now.Before(time.UnixMilli(e.Changed).Add(afterlife)) {
		return false
	}
	_, spreading := tx.number(`SELECT 1 FROM _activity_reviews WHERE sandbox = ?1 AND life = ?2
		AND NOT EXISTS (SELECT 1 FROM _activity_entries WHERE sandbox = ?1 AND life = ?2 AND page < 0 AND page <> ~counter)`, e.Sandbox, lifeKey(e.Life))
	return !spreading
}

type review struct {
	id   string
	life row.Stamp
	told int64 // negative before the first usage event: minus the number of looks so far
}

// Review looks at the lives that are due.
func (tx *Tx) Review() error {
	var due []review
	tx.each(`SELECT sandbox, life, coalesce(told, -1) FROM _activity_reviews WHERE due <= ? ORDER BY due LIMIT ?`, func(s *sqlite.Stmt) {
		due = append(due, review{s.Text(0), decodeLife(s.Text(1)), s.Int(2)})
	}, tx.Now.UnixMilli(), maxReviewedAtOnce)
	for _, r := range due {
		switch tx.standing(r.id, r.life) {
		case living:
			tx.exec(`UPDATE _activity_entries SET living = unproven IS NULL WHERE sandbox = ? AND life = ?`, r.id, lifeKey(r.life))
			p, _ := tx.placement(r.id)
			tx.prove(r.id, r.life, holderCounter(p.Worker))
			tx.settle(r.id, p)
			tx.closeReview(r)
		case awaited:
			tx.reviewAwaited(r)
		case ended:
			tx.reviewEnded(r)
		}
	}
	return tx.err
}

// reviewAwaited looks again for a life whose row has not arrived, and in the end drops its entries.
// The review stays for as long again, so that a node which drops them later cannot bring them back.
func (tx *Tx) reviewAwaited(r review) {
	r.told = min(r.told, -1) - 1
	switch looks := -r.told; {
	case looks < quickLooks:
		tx.reviewAgain(r, tx.Now.Add(settleTime))
	case looks < maxLooks:
		tx.reviewAgain(r, tx.Now.Add(slowLook))
	default:
		tx.shelve(r)
		tx.exec(`DELETE FROM _activity_entries WHERE sandbox = ? AND life = ?`, r.id, lifeKey(r.life))
		if looks == maxLooks {
			tx.reviewAgain(r, tx.Now.Add(maxAwait))
		} else {
			tx.closeReview(r)
		}
	}
}

// givenUp reports whether an entry's life was awaited in vain.
func (tx *Tx) givenUp(e Entry) bool {
	told, _ := tx.number(`SELECT told FROM _activity_reviews WHERE sandbox = ? AND life = ?`, e.Sandbox, lifeKey(e.Life))
	return -told >= maxLooks
}

// reviewEnded tells of a life's totals, again if late ones have raised them, and in the end forgets it.
func (tx *Tx) reviewEnded(r review) {
	var (
		total   Bytes
		changed int64
	)
	tx.each(`SELECT max(bytes_in * proven), max(bytes_out * proven), max(egress_in * proven), max(egress_out * proven), max(changed)
		FROM (SELECT *, unproven IS NULL AS proven FROM _activity_entries WHERE sandbox = ? AND life = ?) GROUP BY counter`, func(s *sqlite.Stmt) {
		for i, sum := range []*int64{&total.In, &total.Out, &total.EgressIn, &total.EgressOut} {
			*sum = min(*sum+s.Int(i), maxValue)
		}
		changed = max(changed, s.Int(4))
	}, r.id, lifeKey(r.life))
	expiry := time.UnixMilli(changed).Add(afterlife)
	if all := total.In + total.Out + total.EgressIn + total.EgressOut; all > r.told && tx.err == nil {
		tx.err = tx.catalog.Settled(r.id, r.life, total)
		r.told = all
	}
	if expiry.After(tx.Now) {
		tx.reviewAgain(r, expiry)
		return
	}
	if tx.shelve(r) {
		tx.reviewAgain(r, tx.Now.Add(afterlife))
		return
	}
	tx.exec(`DELETE FROM _activity_entries WHERE sandbox = ? AND life = ?`, r.id, lifeKey(r.life))
	tx.closeReview(r)
}

// shelve takes a life's entries off their pages, and reports whether there were any.
// A shelved entry names the complement of its page's id, which is no page's.
func (tx *Tx) shelve(r review) bool {
	var pages []int64
	tx.each(`UPDATE OR REPLACE _activity_entries SET page = ~page WHERE sandbox = ? AND life = ? AND page >= 0 RETURNING ~page`,
		func(s *sqlite.Stmt) { pages = append(pages, s.Int(0)) }, r.id, lifeKey(r.life))
	for _, page := range pages {
		tx.dropIfEmpty(page)
	}
	return len(pages) > 0
}

func (tx *Tx) reviewAgain(r review, due time.Time) {
	tx.exec(`UPDATE _activity_reviews SET due = ?, told = nullif(?, -1) WHERE sandbox = ? AND life = ?`, due.UnixMilli(), r.told, r.id, lifeKey(r.life))
}

func (tx *Tx) closeReview(r review) {
	tx.exec(`DELETE FROM _activity_reviews WHERE sandbox = ? AND life = ?`, r.id, lifeKey(r.life))
}

// dropIfEmpty forgets a page with no entry left, and then an origin with no page.
func (tx *Tx) dropIfEmpty(page int64) {
	if _, used := tx.number(`SELECT 1 FROM _activity_entries WHERE page = ? LIMIT 1`, page); used {
		return
	}
	var origin sqlite.Blob
	tx.each(`DELETE FROM _activity_pages WHERE id = ? RETURNING origin`, func(s *sqlite.Stmt) { origin = sqlite.Blob(s.Text(0)) }, page)
	tx.exec(`DELETE FROM _activity_bodies WHERE page = ?`, page)
	tx.exec(`DELETE FROM _activity_authors WHERE origin = ?1 AND NOT EXISTS (SELECT 1 FROM _activity_pages WHERE origin = ?1)`, origin)
	tx.reshaped = true
}

package catalog

import (
	"slices"

	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/row"
)

// A node whose disk is full, or whose file is locked, goes on serving the rows that it
// has. It must not go on serving one that has been made private or deleted since. So
// when a received write cannot be stored and may close something, the node withholds
// the row: it tells its edge and its egress, whose Readers then take the row for missing.

// Withheld names a row that is not served until the file has caught up with a write.
type Withheld = engine.Withheld

// Withhold has the Reader take rows for missing until the file has caught up. [Reader.Follow] reports it as a change of everything.
func (r *Reader) Withhold(rows []Withheld) { r.pool.Withheld.Add(rows...) }

// HasEnded reports whether a life of a sandbox is over. One that is withheld is not, since it may come back.
func (r *Reader) HasEnded(id string, life Stamp) (bool, error) {
	return readSnapshot(r.pool, func(v *engine.View) (bool, error) {
		if stored := v.Load(Sandboxes, id); stored.Row != nil {
			return !stored.Served() || stored.Life != life, nil
		}
		return v.Number(`SELECT 1 FROM _rows WHERE tbl = 1 AND key = ?`, id) == 0, nil
	})
}

// Withheld returns the rows that this node's services must not serve, and a channel that is closed when there are more.
func (r *Replica) Withheld() (rows []Withheld, more <-chan struct{}) {
	more = r.merger.withheldMore.Next()
	_ = r.engine.Readers.Read(func(v *engine.View) error { // if it fails, too much is listed, which readers see for themselves
		r.merger.withheld.Prune(v)
		return nil
	})
	rows, _ = r.merger.withheld.List()
	return rows, more
}

// withhold follows a commit that failed, with the rows that it should have merged.
func (m *merger) withhold(unstored []remoteRow) {
	var closed []Withheld
	err := m.engine.Readers.Stream(func(v *engine.View) error {
		for _, a := range unstored {
			was := v.Load(a.Table, a.Key)
			now := row.Merge(was.Row, a.Row)
			unseen := slices.DeleteFunc(a.Stamps(), func(s Stamp) bool { return m.engine.Spans(s.Origin).Has(s.Number) })
			if len(unseen) == 0 || now == was.Row || !closes(was, now) {
				continue
			}
			// A concurrent write of another part may be later by the clock, and must not pass for having caught up.
			write := slices.MaxFunc(unseen, Stamp.Compare)
			write.Clock = max(write.Clock, was.Newest().Clock+1)
			closed = append(closed, Withheld{Table: a.Table, Key: a.Key, Write: write})
			if a.Table == removals {
				closed = append(closed, Withheld{Table: Nodes, Key: a.Key, Write: Stamp{Clock: row.MaxClock, Origin: write.Origin, Number: write.Number}})
			}
		}
		return nil
	})
	if err != nil {
		m.engine.Log.Error("cannot tell which rows an unstored write closes", "err", err)
	}
	// The node itself acts on removals and on API keys. For all else its API shows what is stored.
	m.engine.Readers.Withheld.Add(slices.DeleteFunc(slices.Clone(closed), func(w Withheld) bool { return w.Table != removals && w.Table != Records })...)
	if m.withheld.Add(closed...) {
		m.withheldMore.Raise()
	}
}

// closes reports whether a change may take something away from somebody. In doubt, it does.
func closes(was engine.Stored, now *row.Row) bool {
	switch {
	case now.Table == removals:
		return true
	case now.Table == Projects && !was.Served():
		return now.Key == DefaultProject && now.Live() && (!projectOf(now).AllowPublic || projectOf(now).Egress != "")
	case !was.Served() || now.Table == Nodes || now.Table == drains:
		return false
	case !now.Live():
		return true
	case now.Table == Records: // a renewed certificate closes nothing, but a secret may have lost a host
		return kindOf(now.Key) == EgressSecretRecord
	case now.Table == Domains:
		kept := domainOf(now).Origins
		return domainOf(now).Project != domainOf(was.Row).Project ||
			slices.ContainsFunc(domainOf(was.Row).Origins, func(origin string) bool { return !slices.Contains(kept, origin) })
	case now.Table == Sandboxes && now.Life == was.Life: // the worker refuses a placement that is out of date
		return now.Fields(accessPart) != was.Fields(accessPart) || now.Fields(lossesPart) != was.Fields(lossesPart) || now.Fields(egressPart) != was.Fields(egressPart)
	}
	return true
}

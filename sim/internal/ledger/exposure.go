package ledger

// AllowPublic notes that a write which says "public" is under way for an id, or for any id if that is empty.
// Until withdraw is called, such a row may turn public. A write whose outcome is unknown is never withdrawn.
func (l *Ledger) AllowPublic(id string) (withdraw func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.allowed[id]++
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.allowed[id]--
	}
}

// exposure judges a sighting of s. It is wrong if s shows a write that no node has shown
// before, which makes a private row public, and nobody has asked for that.
func (l *Ledger) exposure(node int, id string, h *history, s State) *Violation {
	turns := h.merged.Live() && !h.merged.Access.Value.Public && merge(h.merged, s).Access.Value.Public
	if !turns || h.writes[writeName{s.Life, s.Access.Version.Stamp}] || l.allowed[id] > 0 || l.allowed[""] > 0 {
		return nil
	}
	return violation(Privacy, "%s turned public on %s, and no write said so", id, l.names[node])
}

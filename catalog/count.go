package catalog

// An ownedCount spares a run of new rows under one owner the counting of all the others for each. It serves one table.
type ownedCount struct {
	owner string
	rows  int64 // at least as many as it has
}

// note follows each row that is indexed under an owner, new or not.
func (c *ownedCount) note(owner string) {
	if c.owner == owner {
		c.rows++
	}
}

// reached reports whether an owner has its limit of rows.
func (c *ownedCount) reached(t txn, table Table, owner string, limit int64) bool {
	if c.owner != owner || c.rows >= limit {
		*c = ownedCount{owner, t.Number(`SELECT count(*) FROM _rows INDEXED BY _rows_by_owner WHERE tbl = ? AND owner = ?`, int(table), owner)}
	}
	return c.rows >= limit
}

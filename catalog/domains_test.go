package catalog

import "testing"

func TestANewDialectWaitsForTheLevel(t *testing.T) {
	ams, sjc := pair(t)
	const insert = `INSERT INTO domains (name, dialect) VALUES ('agents.test', 'agent-sandbox')`
	_, err := ams.trySQL(insert)
	wantHeldUpBy(t, err)

	ams.ok(ams.RaiseLevel(t.Context()))
	ams.sql(insert)
	converge(ams, sjc)
	if sjc.count(`SELECT count(*) FROM domains WHERE dialect = 'agent-sandbox'`) != 1 {
		t.Error("the domain did not spread")
	}
}

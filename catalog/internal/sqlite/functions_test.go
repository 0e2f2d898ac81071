package sqlite

import (
	"fmt"
	"testing"
)

func TestTheReplacedFunctionsAnswerAsSQLitesOwn(t *testing.T) {
	values := []string{`NULL`, `''`, `'a'`, `'ab'`, `'aébéa'`, `'é'`, `'ba'`, `121`, `1`, `1.5`, `x''`, `x'61'`, `x'c3a961'`}
	answers := func(replaced bool) (answers []string) {
		conn, err := Open(":memory:", ReadWrite)
		if err == nil && replaced {
			err = conn.replaceSlowFunctions()
		}
		if err != nil {
			t.Fatal(err)
		}
		defer conn.Close()
		for _, a := range values {
			for _, b := range values {
				for _, call := range []string{"instr(%s, %s)", "trim(%s, %s)", "ltrim(%s, %s)", "rtrim(%s, %s)", "replace(%s, %s, 'xy')", "replace(%s, %s, NULL)"} {
					call = fmt.Sprintf(call, a, b)
					err := conn.Each("SELECT quote("+call+")", func(s *Stmt) bool {
						answers = append(answers, call+" = "+s.Text(0))
						return true
					})
					if err != nil {
						t.Fatal(err)
					}
				}
			}
		}
		return answers
	}
	own := answers(false)
	for i, got := range answers(true) {
		if got != own[i] {
			t.Errorf("%s, but SQLite says %s", got, own[i])
		}
	}
}

package catalog

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/schema"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
)

// The limits of one call of Exec or Query.
const (
	maxSQLTime    = 10 * time.Second
	maxSQLSteps   = 500_000_000 // ends a runaway where time is virtual
	maxSQLText    = 8 << 20
	maxSQLValue   = 1 << 20
	maxAnswerRows = 100_000
	maxAnswerSize = 32 << 20
	maxSQLMemory  = 96 << 20
	maxSQLWrites  = 250_000 // rows, the links that end with a sandbox included
	maxQueries    = 4       // at once; more wait
)

// A request is one transaction, which all other writes wait for, a revocation from another node too.
// One that writes more than manyWrites rows may take its time only while none does.
const (
	manyWrites = 10_000
	maxDelay   = 3 * time.Second
)

// What each row that is written adds to the limits, so that they stop a runaway and not the work that
// maxSQLWrites allows. A row takes time for its checks, and memory for SQLite's record of how to undo it.
const (
	timePerWrite   = 200 * time.Microsecond
	stepsPerWrite  = 10_000
	memoryPerWrite = 1 << 10
)

// A Statement is SQL with its arguments, each nil, a bool, int, int64, float64,
// json.Number, string or []byte. If SQL holds several statements, each takes its arguments in turn.
type Statement struct {
	SQL  string
	Args []any
}

// An Answer is what one statement returned. A value is nil, int64, float64, string or []byte.
type Answer struct {
	Columns []string
	Rows    [][]any
	Changed int64 // rows inserted, updated or deleted
}

// SQL runs users' statements, within a fence and limits.
type SQL struct {
	tables  *tables
	queries chan struct{} // one for each query that runs

	timeLimit, timePerWrite time.Duration
	maxMemory               int64
	maxWrites, manyWrites   int
}

func newSQL(ts *tables) *SQL {
	return &SQL{
		tables: ts, queries: make(chan struct{}, maxQueries),
		timeLimit: maxSQLTime, timePerWrite: timePerWrite, maxMemory: maxSQLMemory, maxWrites: maxSQLWrites, manyWrites: manyWrites,
	}
}

// errWrites ends a script that was run for reading.
var errWrites = errors.New("the statement writes")

// Exec runs a user's statements as one transaction. They may read the public
// tables and write sandboxes, domains, hosts and links: nothing else. Statements
// that only read wait for no writer.
func (s *SQL) Exec(ctx context.Context, statements ...Statement) (Result, error) {
	return s.exec(ctx, new(journal), statements)
}

func (s *SQL) exec(ctx context.Context, j *journal, statements []Statement) (Result, error) {
	if result, err := s.query(ctx, statements); !errors.Is(err, errWrites) {
		return result, err
	}
	var answers []Answer
	result, err := j.run(ctx, s.tables, true, func(t txn) (err error) {
		w := &sqlWrite{t: t, many: s.manyWrites}
		t.Fail(t.Conn.Script(`PRAGMA ignore_check_constraints = OFF`))
		t.Conn.SetTriggers(true)
		if t.Err == nil {
			answers, err = s.runScript(ctx, t.Conn, statements, w)
		}
		t.Conn.SetTriggers(false)
		t.Fail(t.Conn.Script(`PRAGMA ignore_check_constraints = ON`))
		if errors.Is(err, ErrDiskFull) || errors.Is(err, ErrDamaged) {
			t.Fail(err)
		}
		if err != nil {
			return err
		}
		return drain(t, w)
	})
	if err != nil {
		return Result{}, err
	}
	result.Answers = answers
	return result, nil
}

// An sqlWrite is a request that writes, in its transaction.
type sqlWrite struct {
	t          txn
	rows, many int
}

// mayGoOn fails once the request must give way to other writes. A nil one never does.
func (w *sqlWrite) mayGoOn() error {
	if w != nil && w.rows > w.many && w.t.Delay() > maxDelay {
		return fmt.Errorf("%w: the request kept other writes waiting for %s, so nothing of it was written; split it into requests of at most %d rows", ErrTooLarge, maxDelay, w.many)
	}
	return nil
}

// Query is like [SQL.Exec], but refuses to write, with [ErrReadOnly].
func (s *SQL) Query(ctx context.Context, statements ...Statement) (Result, error) {
	result, err := s.query(ctx, statements)
	if errors.Is(err, errWrites) {
		err = ErrReadOnly
	}
	return result, err
}

func (s *SQL) query(ctx context.Context, statements []Statement) (Result, error) {
	select {
	case s.queries <- struct{}{}: // users' SQL never takes all of the Reader's connections
		defer func() { <-s.queries }()
	case <-ctx.Done():
		return Result{}, ctx.Err()
	}
	return readSnapshot(s.tables.engine.Readers, func(v *engine.View) (result Result, err error) {
		result.Cursor = v.LastCursor()
		result.Answers, err = s.runScript(ctx, v.Conn, statements, nil)
		return result, err
	})
}

// A script is one run of a user's statements, and what it has used up.
type script struct {
	conn       *sqlite.Conn
	wrote      bool // the statement being prepared names a table to write
	answers    []Answer
	rows, size int
}

// runScript runs statements. If w is nil they may only read.
func (s *SQL) runScript(ctx context.Context, conn *sqlite.Conn, statements []Statement, w *sqlWrite) ([]Answer, error) {
	text := 0
	for _, st := range statements {
		text += len(st.SQL)
	}
	if text > maxSQLText {
		return nil, fmt.Errorf("%w: SQL may have %d bytes", ErrTooLarge, maxSQLText)
	}
	sc := script{conn: conn}
	deadline, stepsLeft := time.Now().Add(s.timeLimit), int64(maxSQLSteps)
	var stopped error
	fence := &sqlite.Fence{
		MaxValue: maxSQLValue, MaxMemory: s.maxMemory,
		Allow: func(table string, write bool, via string) bool {
			if write && w == nil && schema.Writable(table) {
				sc.wrote = true
				return false // which spares compiling its triggers
			}
			return schema.Allow(table, write, via)
		},
		Tick: func() bool {
			stepsLeft -= sqlite.StepsPerTick
			switch {
			case stopped != nil:
			case stepsLeft < 0 || time.Now().After(deadline):
				stopped = ErrTimeLimit
			default:
				stopped = cmp.Or(ctx.Err(), w.mayGoOn())
			}
			return stopped == nil
		},
	}
	fence.Inserted = func(table string) {
		if table != "_log" || stopped != nil { // where the triggers note each row that is written
			return
		}
		w.rows++
		if w.rows > s.maxWrites {
			stopped = fmt.Errorf("%w: one request may write %d rows; split it, or use sqlite3 on the file", ErrTooLarge, s.maxWrites)
		}
		deadline = deadline.Add(s.timePerWrite)
		stepsLeft += stepsPerWrite
		fence.MaxMemory += memoryPerWrite
	}
	err := conn.Fenced(fence, func() error {
		for _, st := range statements {
			if err := sc.run(st, fence.Tick); err != nil {
				return err
			}
		}
		return nil
	})
	switch {
	case stopped != nil:
		return nil, stopped
	case sc.wrote:
		return nil, errWrites
	case errors.Is(err, sqlite.ErrMemoryLimit):
		return nil, fmt.Errorf("%w: one request may use %d MiB of memory, and %d KiB for each row that it writes; sort, join or write less at once, or use sqlite3 on the file",
			ErrTooLarge, s.maxMemory>>20, memoryPerWrite>>10)
	case errors.Is(err, sqlite.ErrNoCommit):
		return nil, &SQLError{err.Error() + ", so nothing was written: each request is one transaction"}
	}
	return sc.answers, statementError(err)
}

func (sc *script) run(st Statement, tick func() bool) error {
	args := make([]any, len(st.Args))
	for i, arg := range st.Args {
		args[i] = arg
		if number, ok := arg.(json.Number); ok {
			if n, err := number.Int64(); err == nil {
				args[i] = n
			} else if args[i], err = number.Float64(); err != nil {
				return &SQLError{fmt.Sprintf("argument %d is out of range", i+1)}
			}
		}
	}
	err := sc.conn.Statements(st.SQL, func(s *sqlite.Stmt) error {
		n := s.Parameters()
		switch {
		case n > len(args):
			return &SQLError{fmt.Sprintf("the statement has more parameters than the %d arguments given", len(st.Args))}
		case !tick(): // many short statements would never reach a tick of their own
			return ErrTimeLimit
		}
		own := args[:n]
		args = args[n:]
		return sc.answer(s, own)
	})
	if err == nil && len(args) > 0 {
		return &SQLError{fmt.Sprintf("the statement has fewer parameters than the %d arguments given", len(st.Args))}
	}
	return err
}

func (sc *script) answer(s *sqlite.Stmt, args []any) error {
	answer := Answer{Columns: s.Columns()}
	fits := func() bool { return sc.rows <= maxAnswerRows && sc.size <= maxAnswerSize }
	err := s.Run(func(s *sqlite.Stmt) bool {
		values := make([]any, len(answer.Columns))
		for i := 0; i < len(values) && fits(); i++ {
			values[i] = s.Value(i)
			sc.size += 16 + len(s.Raw(i))
		}
		answer.Rows = append(answer.Rows, values)
		sc.rows++
		return fits()
	}, args...)
	if err == nil && !fits() {
		return fmt.Errorf("%w: an answer may have %d rows and %d MiB; add a LIMIT", ErrTooLarge, maxAnswerRows, maxAnswerSize>>20)
	}
	if s.Writes() {
		answer.Changed = sc.conn.Changed()
	}
	sc.answers = append(sc.answers, answer)
	return err
}

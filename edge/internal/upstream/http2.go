package upstream

import (
	"cmp"
	"errors"
	"sort"
	"time"
)

// maxRefusals bounds how often one attempt moves on from a session that refuses its stream, or has just been closed.
const maxRefusals = 3

// errRefused means that the app did not act on a stream, and has said so.
var errRefused = errors.New("it refused the stream")

func (c *Client) doHTTP2(x *Exchange, dest *Dest) error {
	for refusals := 0; ; refusals++ {
		s, err := c.reserve(x, dest)
		if err != nil {
			return err
		}
		st := &x.http2
		if err = st.begin(x, s); err == nil {
			x.answer = st
			return nil
		}
		sent, reused := st.id != 0, st.id > 1
		st.close()
		refused := errors.Is(err, errRefused)
		x.delivered = x.delivered || sent && !refused
		if stale := refused || reused && errors.Is(err, ErrClosed); !stale || !x.Repeatable() || refusals == maxRefusals {
			return cmp.Or(x.body.failure, err)
		}
	}
}

// reserve returns a session with room for one more stream, and opens one when all are full.
func (c *Client) reserve(x *Exchange, dest *Dest) (*session, error) {
	for tried := uint64(0); ; {
		s, isNew := c.pool.join(dest, tried)
		if isNew {
			if err := c.openSession(x, s, dest); err != nil {
				c.pool.leave(s, false)
				return nil, err
			}
			return s, nil
		}
		if !s.await(x) {
			c.pool.leave(s, false)
			return nil, ErrAborted
		}
		if s.conn != nil && s.tunnel.Current() && s.reserve() {
			return s, nil
		}
		c.pool.leave(s, false)
		tried = s.serial
		if s.openErr != nil {
			return nil, s.openErr // rather than each who waited failing in turn
		}
	}
}

// openSession opens a new session, with its first stream reserved.
func (c *Client) openSession(x *Exchange, s *session, dest *Dest) error {
	defer close(s.ready)
	t, conn, err := c.open(x, dest, nil, "h2")
	if err != nil {
		if x.waitOn(nil) {
			s.openErr = err
		}
		return err
	}
	// An app can have the edge open a session for each request, so the opener pays for the session's buffers.
	x.Request.Hold.Grow(maxQueued)
	s.tunnel, s.conn = t, conn
	s.greet()
	s.pool.pumps.Go(s.write)
	s.pool.pumps.Go(s.read)
	return nil
}

// await waits until the session's opener is done, and reports whether the exchange was not aborted first.
func (s *session) await(x *Exchange) bool {
	if s.isReady() {
		return true
	}
	aborted := make(chan struct{}, 1)
	x.waitOn(abortFunc(func() {
		select {
		case aborted <- struct{}{}:
		default:
		}
	}))
	defer x.waitOn(nil)
	select {
	case <-s.ready:
		return true
	case <-aborted:
		return false
	}
}

func (s *session) isReady() bool {
	select {
	case <-s.ready:
		return true
	default:
		return false
	}
}

// unused reports whether the session is open and has had no request for d. The pool's mutex is held.
func (s *session) unused(d time.Duration) bool {
	return s.users == 0 && s.conn != nil && time.Since(s.lastUsed) >= d
}

// spent reports whether the session has no request and will take none. The pool's mutex is held.
func (s *session) spent() bool { return s.unused(0) && (!s.tunnel.Current() || s.ending.Load()) }

// join returns the first session to dest with a serial above tried. If it is a new one, the caller must open it.
// An app decides how many sessions it takes, and the mutex is every sandbox's, so those tried are not walked again.
func (p *pool) join(dest *Dest, tried uint64) (s *session, isNew bool) {
	id, k := dest.Route.Sandbox, keyOf(dest)
	p.mu.Lock()
	defer p.mu.Unlock()
	e := p.entry(id)
	i := sort.Search(len(e.sessions), func(i int) bool { return e.sessions[i].serial > tried })
	for i < len(e.sessions) && e.sessions[i].key != k {
		i++
	}
	isNew = i == len(e.sessions)
	if isNew {
		p.serial++
		e.sessions = append(e.sessions, &session{pool: p, sandbox: id, key: k, serial: p.serial, ready: make(chan struct{})})
	}
	s = e.sessions[i]
	s.users++
	return s, isNew
}

// leave undoes join, and closes a session that is of no more use.
func (p *pool) leave(s *session, used bool) {
	p.mu.Lock()
	s.users--
	if used {
		s.lastUsed = time.Now()
	}
	last, surplus := s.users == 0, p.isSurplus(s)
	p.mu.Unlock()
	if !s.isReady() {
		return
	}
	failed := s.conn == nil
	// A session that is full without a request will stay so, and each new request would leave another behind.
	if failed || last && (surplus || !s.tunnel.Current() || s.ending.Load() || !used && s.full()) {
		closeAll(p.remove(s.sandbox, func(*link) bool { return false }, func(other *session) bool { return other == s && (failed || s.users == 0) }))
	}
}

// isSurplus reports whether a session comes after all that its sandbox may keep. The mutex is held.
func (p *pool) isSurplus(s *session) bool {
	e := p.entries[s.sandbox]
	return e != nil && len(e.sessions) > maxKeptSessions && s.serial >= e.sessions[maxKeptSessions].serial
}

package listener

import (
	"crypto/tls"
	"strconv"
	"time"
)

// ticketPeriod is how long one key makes tickets. They are accepted for one period more.
const ticketPeriod = 12 * time.Hour

// tickets lets a client resume its session on any edge, and across a restart.
//
// Every edge derives the same key for each period from a secret that they share, so they need
// not talk. That is done for TLS 1.3 alone, whose resumption makes a fresh key exchange, so that
// the secret opens no recorded traffic. In TLS 1.2 it would: those tickets stay under the
// keys that crypto/tls keeps in this process's memory.
type tickets struct {
	derive func(purpose string) [32]byte
	now    func() time.Time
	local  tls.Config
}

// keys returns the keys of the periods so many from this one. The first makes tickets.
func (t *tickets) keys(state tls.ConnectionState, periods ...int64) *tls.Config {
	if state.Version != tls.VersionTLS13 {
		return &t.local
	}
	current := t.now().Unix() / int64(ticketPeriod/time.Second)
	var keys [][32]byte
	for _, offset := range periods {
		keys = append(keys, t.derive("session tickets "+strconv.FormatInt(current+offset, 10)))
	}
	config := new(tls.Config)
	config.SetSessionTicketKeys(keys)
	return config
}

func (t *tickets) wrap(state tls.ConnectionState, session *tls.SessionState) ([]byte, error) {
	return t.keys(state, 0).EncryptTicket(state, session)
}

// unwrap also takes the next period's key, from an edge whose clock is ahead.
func (t *tickets) unwrap(ticket []byte, state tls.ConnectionState) (*tls.SessionState, error) {
	return t.keys(state, 0, -1, 1).DecryptTicket(ticket, state)
}

package logring

import (
	"time"
	"unicode/utf8"
)

const (
	// textSize is the room for all the strings of an entry. It makes a slot 512 bytes.
	textSize = 416
	// maxText bounds one string, so that its length fits a byte.
	maxText = 255
	// ellipsis ends a string that was cut.
	ellipsis = "…"
)

// The first strings of a record, which a query looks at.
const (
	textKind = iota
	textRequestID
	textProject
	textSandbox
	textApp
	textTraceID
	keyTexts
	texts = 19
)

// texts lists an entry's strings in the order in which they get room. The keys come first, and always
// fit: an id has at most 128 bytes, and a name 63. What a stranger can make long comes last.
func (e *Entry) texts() [texts]*string {
	return [...]*string{
		&e.Kind, &e.RequestID, &e.Project, &e.Sandbox, &e.App, &e.TraceID,
		&e.Error, &e.Hop, &e.Verdict, &e.Protocol, &e.Client, &e.Address, &e.Worker,
		&e.Host, &e.Rule, &e.User, &e.Link, &e.Method, &e.Path,
	}
}

// A record is an entry in a fixed size. It has no pointer, so it keeps no request's buffer alive
// and the garbage collector never looks at a ring.
type record struct {
	time                      int64 // Unix nanoseconds
	bytesIn, bytesOut         int64
	wake, firstByte, duration float64
	port, status, retries     uint16
	lengths                   [texts + 1]uint8 // the message's is last
	text                      [textSize]byte
}

// maxMessage leaves room for a path beside the longest message.
const maxMessage = 200

func (r *record) pack(e *Entry) {
	r.bytesIn, r.bytesOut, r.wake, r.firstByte, r.duration = e.BytesIn, e.BytesOut, e.WakeMillis, e.FirstByteMillis, e.DurationMillis
	r.port, r.status, r.retries = e.Port, uint16(e.Status), uint16(e.Retries)
	// The message lies last, but a long path must not take its room.
	used, end := 0, textSize-min(len(e.Message), maxMessage)
	for i, s := range e.texts() {
		limit := end
		if i < texts-2 {
			limit = textSize
		}
		r.lengths[i] = 0
		if *s != "" && used < limit {
			r.lengths[i] = put(r.text[used:limit], *s)
			used += int(r.lengths[i])
		}
	}
	r.lengths[texts] = put(r.text[used:], e.Message)
}

// put copies as much of s as fits, up to a whole character, and marks a cut.
func put(room []byte, s string) uint8 {
	room = room[:min(len(room), maxText)]
	if len(s) <= len(room) {
		return uint8(copy(room, s))
	}
	n := len(room) - len(ellipsis)
	for n > 0 && !utf8.RuneStart(s[n]) {
		n--
	}
	if n < 0 {
		return 0
	}
	copy(room, s[:n])
	return uint8(n + copy(room[n:], ellipsis))
}

// Cut returns the entry as a ring would give it back: with text of a bounded length, a time in UTC, and no Node.
func (e *Entry) Cut() Entry {
	r := record{time: e.Time.UnixNano()}
	r.pack(e)
	return r.unpack()
}

func (r *record) unpack() Entry {
	e := Entry{
		Time: time.Unix(0, r.time).UTC(), BytesIn: r.bytesIn, BytesOut: r.bytesOut,
		WakeMillis: r.wake, FirstByteMillis: r.firstByte, DurationMillis: r.duration,
		Port: r.port, Status: int(r.status), Retries: int(r.retries),
	}
	rest := string(r.text[:])
	for i, s := range e.texts() {
		*s, rest = rest[:r.lengths[i]], rest[r.lengths[i]:]
	}
	e.Message = rest[:r.lengths[texts]]
	return e
}

// matches is [Query.Matches] for the keys, without unpacking.
func (r *record) matches(q *Query) bool {
	if began := time.Unix(0, r.time).UnixMilli() - int64(r.duration); q.Since != 0 && began < q.Since {
		return false
	}
	var keys [keyTexts][]byte
	rest := r.text[:]
	for i := range keys {
		keys[i], rest = rest[:r.lengths[i]], rest[r.lengths[i]:]
	}
	is := func(want string, i, or int) bool {
		return want == "" || want == string(keys[i]) || want == string(keys[or])
	}
	return is(q.Kind, textKind, textKind) && is(q.Project, textProject, textProject) &&
		is(q.Sandbox, textSandbox, textApp) && is(q.RequestID, textRequestID, textTraceID)
}

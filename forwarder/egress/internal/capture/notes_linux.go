package capture

import (
	"encoding/binary"
	"net/netip"
	"time"

	"github.com/google/nftables"
)

// The kernel makes a [Note] by adding an element to one of these sets, from which it expires.
const (
	flows   = "udp_flows" // source, destination and port
	flooded = "flooded"   // source

	keepNotes = 10 * time.Second
	maxNotes  = 16 << 10 // in each set, which is read whole every second
	// A sandbox's flows are noted at this rate, so that one cannot fill the set.
	notesPerSecond, noteBurst = 5, 64
)

func (b *batch) addNoteSets(f family) {
	for name, key := range map[string]nftables.SetDatatype{flooded: f.key, flows: nftables.MustConcatSetType(f.key, f.key, nftables.TypeInetService)} {
		b.addSet(&nftables.Set{Table: inetTable, Name: name + f.suffix, KeyType: key, Dynamic: true, HasTimeout: true, Timeout: keepNotes, Size: maxNotes})
	}
}

// readNotes returns those that were made since the last reading.
func (t *Tables) readNotes() (news []Note) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.conn == nil {
		return nil
	}
	all := map[element]time.Time{}
	for _, f := range families {
		for _, set := range []string{flows, flooded} {
			now := time.Now()
			entries, err := t.conn.GetSetElements(&nftables.Set{Table: inetTable, Name: set + f.suffix})
			if err != nil {
				return nil // the next reading has these too
			}
			for _, entry := range entries {
				e, made := element{set: set, key: string(entry.Key)}, now.Add(entry.Expires-keepNotes)
				all[e] = made
				if made.Sub(t.noted[e]) > keepNotes/2 { // it may have expired and been made again between two readings
					news = append(news, f.note(entry.Key, made))
				}
			}
		}
	}
	t.noted = all
	return news
}

func (f family) note(key []byte, at time.Time) Note {
	n, size := Note{At: at}, int(f.size)
	n.Source, _ = netip.AddrFromSlice(key[:min(size, len(key))])
	if len(key) >= 2*size+2 {
		to, _ := netip.AddrFromSlice(key[size : 2*size])
		n.To = netip.AddrPortFrom(to, binary.BigEndian.Uint16(key[2*size:]))
	}
	return n
}

// Package answers remembers which addresses one sandbox was given for which names.
//
// An app may use an address long after its TTL, and after the service has restarted. So each answer is appended
// to a file before the sandbox hears it, which also carries it between the two processes of a handover:
//
//	1 1767225600 198.51.100.7 pypi.org
//
// That is the format, the time, the address and the name. A full file becomes the old one, and the one before
// it is forgotten. Memory holds just what the two files do, so no sandbox can fill either.
package answers

import (
	"bytes"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"
)

const (
	format = "1"
	// OldSuffix follows the path in the name of the old file.
	OldSuffix = ".old"

	maxFile  = 128 << 10 // about 3,000 answers
	maxNames = 16        // for one address, in one file
	// An answer counts for keepFor. One that is given again is written again, once it is renewAfter old.
	keepFor    = 24 * time.Hour
	renewAfter = time.Hour
)

type answer struct {
	name  string
	given int64 // Unix seconds
}

// A generation is what one file holds, oldest first.
type generation map[netip.Addr][]answer

func (g generation) add(addr netip.Addr, a answer) {
	list := slices.DeleteFunc(g[addr], func(b answer) bool { return b.name == a.name })
	g[addr] = append(list[max(0, len(list)+1-maxNames):], a)
}

// A Store is safe for concurrent use.
type Store struct {
	path string

	turn         chan struct{} // guards the rest; a channel, because its holder reads and writes the files
	current, old generation    // nil until first used
	size         int64         // of the current file, as far as this process knows
	removed      bool
}

// New returns the store at a path, and does not read it yet. With an empty path it is in memory alone.
func New(path string) *Store { return &Store{path: path, turn: make(chan struct{}, 1)} }

func (s *Store) takeTurn() {
	s.turn <- struct{}{}
	if s.current == nil {
		s.load()
	}
}

func (s *Store) endTurn() { <-s.turn }

// Names returns those that resolved to an address, newest first.
func (s *Store) Names(addr netip.Addr, now time.Time) (names []string) {
	s.takeTurn()
	defer s.endTurn()
	for _, g := range []generation{s.current, s.old} {
		for _, a := range slices.Backward(g[addr]) {
			if now.Sub(time.Unix(a.given, 0)) < keepFor && !slices.Contains(names, a.name) {
				names = append(names, a.name)
			}
		}
	}
	return names
}

// Add notes an answer. After an error it is still known to this process.
func (s *Store) Add(name string, addrs []netip.Addr, now time.Time) (err error) {
	s.takeTurn()
	defer s.endTurn()
	onDisk := s.path != "" && !s.removed
	if s.size >= maxFile {
		s.old, s.current, s.size = s.current, generation{}, 0
		if onDisk {
			err = os.Rename(s.path, s.path+OldSuffix)
		}
	}
	var lines []byte
	for _, addr := range addrs {
		fresh := func(a answer) bool { return a.name == name && now.Sub(time.Unix(a.given, 0)) < renewAfter }
		if !slices.ContainsFunc(s.current[addr], fresh) {
			s.current.add(addr, answer{name, now.Unix()})
			lines = fmt.Appendf(lines, "%s %d %s %s\n", format, now.Unix(), addr, name)
		}
	}
	s.size += int64(len(lines))
	if len(lines) == 0 || !onDisk {
		return err
	}
	return errors.Join(err, appendTo(s.path, lines))
}

// appendTo does not wait for the disk: what a power cut loses, no sandbox is left to ask for.
func appendTo(path string, lines []byte) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	_, err = file.Write(lines)
	return errors.Join(err, file.Close())
}

// Refresh takes in what another process has added.
func (s *Store) Refresh() {
	s.takeTurn()
	defer s.endTurn()
	if file, err := os.Stat(s.path); err == nil && file.Size() > s.size {
		s.load()
	}
}

func (s *Store) load() {
	var current, old []byte
	if s.path != "" { // a file that cannot be read holds nothing, and the names are looked up anew
		current, _ = os.ReadFile(s.path)
		old, _ = os.ReadFile(s.path + OldSuffix)
	}
	s.current, s.old, s.size = parse(current), parse(old), int64(len(current))
}

// parse skips what it cannot read: a line of a later format, or one that a full disk cut short.
func parse(text []byte) generation {
	g := generation{}
	for line := range bytes.Lines(text) {
		whole, ended := strings.CutSuffix(string(line), "\n")
		fields := strings.Split(whole, " ")
		if !ended || len(fields) != 4 || fields[0] != format {
			continue
		}
		given, errTime := strconv.ParseInt(fields[1], 10, 64)
		addr, errAddr := netip.ParseAddr(fields[2])
		if errTime == nil && errAddr == nil {
			g.add(addr, answer{fields[3], given})
		}
	}
	return g
}

// Remove deletes the files, for good.
func (s *Store) Remove() {
	s.turn <- struct{}{}
	defer s.endTurn()
	s.removed = true
	if s.path != "" { // what stays is removed at the next start
		_, _ = os.Remove(s.path), os.Remove(s.path+OldSuffix)
	}
}

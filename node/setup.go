package node

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sandmesh/sandmesh/internal/config"
	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/internal/durable"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// Setup is what [Init] and [Join] both need to know of a new node.
type Setup struct {
	Dir       string
	Name      string
	Region    string
	Advertise netip.Addr // where other nodes reach this one
	Set       []string   // KEY=VALUE, for the config file

	OutboundOnly bool // a worker that accepts no connection, and so has no Advertise
}

// An OptionError means that the options were wrong in themselves, and nothing was done.
type OptionError struct {
	Option string // as the command line spells it, without the dashes
	Err    error
}

func (e *OptionError) Error() string { return "--" + e.Option + ": " + e.Err.Error() }
func (e *OptionError) Unwrap() error { return e.Err }

// load reads a directory that is set up.
func load(path string, environ []string) (dir datadir.Dir, self *identity.Self, c *config.Config, err error) {
	if dir, err = datadir.Open(path); err != nil {
		return "", nil, nil, err
	}
	self, err = identity.Load(string(dir))
	switch {
	case errors.Is(err, identity.ErrNotEnrolled):
		return "", nil, nil, fmt.Errorf("%w: run `sandmesh init` or `sandmesh join`", err)
	case errors.Is(err, fs.ErrPermission):
		return "", nil, nil, fmt.Errorf("%w: run this as root or as the directory's owner", err)
	case err != nil:
		return "", nil, nil, err
	}
	c, err = config.Load(dir.Path(datadir.ConfigFile), environ)
	return dir, self, c, err
}

// receiptFile says which command set the directory up. It tells a repeat of
// that command from another, however the config was edited since, and the
// leavings of an interrupted one from a node that has lost a file.
const (
	receiptFile    = "setup.json"
	receiptVersion = 1
)

type receipt struct {
	Terms []string `json:"terms"` // KEY=VALUE, sorted
	Done  bool     `json:"done"`
}

// A site is a directory that is being set up, under its lock.
type site struct {
	dir     datadir.Dir
	name    string
	file    []byte // sandmesh.toml
	config  *config.Config
	receipt receipt

	// checkMove lets a repeat give the node another address. It judges the config file that would result.
	checkMove func(self *identity.Self, file []byte) error
}

// check judges the options, without touching the disk. The terms are what else a repeat must match.
func (s Setup) check(terms ...string) (*site, error) {
	name, err := config.ParseLabel(s.Name)
	if err != nil {
		return nil, &OptionError{"name", err}
	}
	region, err := config.ParseLabel(s.Region)
	if err != nil {
		return nil, &OptionError{"region", err}
	}
	assignments := []string{"region=" + region, "advertise=" + s.Advertise.String()}
	if s.OutboundOnly {
		if s.Advertise.IsValid() {
			return nil, &OptionError{"outbound-only", errors.New("such a worker has no address to advertise: give one of the two")}
		}
		assignments[1] = "outbound_only=true"
	}
	if _, err := config.Render(assignments); err != nil {
		return nil, &OptionError{"advertise", errors.Unwrap(err)}
	}
	assignments = append(assignments, s.Set...)
	file, err := config.Render(assignments)
	if err != nil {
		return nil, &OptionError{"set", err}
	}
	c, err := config.Parse(datadir.ConfigFile, file, nil)
	if err != nil {
		return nil, err
	}
	dir, err := filepath.Abs(s.Dir)
	terms = slices.Concat(terms, assignments, []string{"name=" + name})
	slices.Sort(terms)
	return &site{dir: datadir.Dir(dir), name: name, file: file, config: c, receipt: receipt{Terms: terms}}, err
}

// build has enrol make the node, unless the same options did so before.
// The node's certificate is the last thing that makes a node, so a failure at any point can be repeated.
func (s *site) build(enrol func() (self *identity.Self, caPEM []byte, err error)) (created bool, err error) {
	unlock, err := claim(s.dir)
	if err != nil {
		return false, err
	}
	defer unlock()
	existing, moved, err := s.inspect()
	if err != nil || existing != nil && !moved {
		return false, err
	}
	defer func() { err = errors.Join(err, adoptAll(s.dir)) }()
	if moved {
		return true, s.move(existing)
	}
	if err := datadir.WriteJSON(s.dir.Path(receiptFile), receiptVersion, s.receipt); err != nil {
		return false, err
	}
	if err := s.removeCatalog(); err != nil {
		return false, err
	}
	self, caPEM, err := enrol()
	if err != nil {
		return false, err
	}
	if err := errors.Join(
		durable.WriteFile(s.dir.Path(datadir.CAFile), caPEM, 0o644),
		durable.WriteFile(s.dir.Path(datadir.ConfigFile), s.file, 0o644),
	); err != nil {
		return false, err
	}
	if err := self.Save(string(s.dir)); err != nil {
		return false, err
	}
	s.receipt.Done = true
	return true, datadir.WriteJSON(s.dir.Path(receiptFile), receiptVersion, s.receipt)
}

// move writes the new address into the config, and then the receipt, so that it can be repeated too.
func (s *site) move(self *identity.Self) error {
	path := s.dir.Path(datadir.ConfigFile)
	file, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	file = config.Readdress(file, s.config.Advertise)
	c, err := config.Parse(path, file, nil)
	if err != nil {
		return err
	}
	if err := checkOutboundMode(c); err != nil {
		return err
	}
	if err := s.checkMove(self, file); err != nil {
		return err
	}
	if err := durable.WriteFile(path, file, 0o644); err != nil {
		return err
	}
	s.receipt.Done = true
	return datadir.WriteJSON(s.dir.Path(receiptFile), receiptVersion, s.receipt)
}

// adoptAll gives what a setup or a restore may have made, and nothing else, to the directory's owner.
func adoptAll(dir datadir.Dir) (err error) {
	catalogFiles, err := fs.Glob(os.DirFS(string(dir)), datadir.CatalogFile+"*") // with its WAL, its mark and what was set aside
	for _, name := range slices.Concat(catalogFiles, []string{"setup.lock", "node.lock"}, backedUp) {
		err = errors.Join(err, dir.Adopt(name))
	}
	return err
}

// claim makes the directory if need be, and keeps other setups out of it.
func claim(dir datadir.Dir) (unlock func(), err error) {
	var lock *os.File
	if err = os.MkdirAll(string(dir), 0o750); err == nil {
		lock, err = dir.Lock("setup")
	}
	if errors.Is(err, fs.ErrPermission) {
		return nil, fmt.Errorf("%w: run this as root, or name a directory of your own with --dir", err)
	} else if err != nil {
		return nil, err
	}
	return func() { lock.Close() }, nil
}

// inspect returns this very node if it is in the directory, and whether it was set up
// with another address. It fails if anything else of value is there.
func (s *site) inspect() (existing *identity.Self, moved bool, err error) {
	var before receipt
	errReceipt := datadir.ReadJSON(s.dir.Path(receiptFile), receiptVersion, &before)
	if errReceipt != nil && !errors.Is(errReceipt, fs.ErrNotExist) {
		return nil, false, errReceipt
	}
	self, err := identity.Load(string(s.dir))
	switch {
	case err == nil && slices.Equal(before.Terms, s.receipt.Terms):
		return self, false, nil
	case err == nil && s.checkMove != nil && slices.Equal(withoutAddress(before.Terms), withoutAddress(s.receipt.Terms)):
		return self, true, nil
	case err == nil:
		return nil, false, fmt.Errorf("%s already holds the node %s, set up with other options%s: edit its %s to change settings, or name an empty directory with --dir",
			s.dir, self.Name, differences(before.Terms, s.receipt.Terms), datadir.ConfigFile)
	case !errors.Is(err, identity.ErrNotEnrolled):
		return nil, false, err
	case errReceipt == nil && !before.Done:
		return nil, false, nil
	}
	for _, name := range []string{datadir.CatalogFile, datadir.ConfigFile, datadir.CAFile, identity.MeshKeyFile, identity.NodeKeyFile} {
		if _, err := os.Lstat(s.dir.Path(name)); err == nil {
			return nil, false, fmt.Errorf("%s is in the way, and is never overwritten: move it away, or name an empty directory with --dir", s.dir.Path(name))
		}
	}
	return nil, false, nil
}

func withoutAddress(terms []string) []string {
	return slices.DeleteFunc(slices.Clone(terms), func(term string) bool {
		return strings.HasPrefix(term, "advertise=") || strings.HasPrefix(term, "outbound_only=")
	})
}

// removeCatalog deletes what an interrupted init left of one.
func (s *site) removeCatalog() error {
	for _, suffix := range []string{"-wal", "-shm", ""} {
		if err := os.Remove(s.dir.Path(datadir.CatalogFile + suffix)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

func differences(before, now []string) string {
	only := func(in, other []string) string {
		terms := slices.DeleteFunc(slices.Clone(in), func(term string) bool { return slices.Contains(other, term) })
		if len(terms) == 0 {
			return "nothing more"
		}
		return strings.Join(terms, " ")
	}
	if before == nil {
		return ""
	}
	return fmt.Sprintf(" (then: %s; now: %s)", only(before, now), only(now, before))
}

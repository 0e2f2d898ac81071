package enrol

import (
	"crypto/rand"
	"crypto/subtle"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/internal/durable"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// A Store is a control node's invites. It is plain files, so that invites are
// made and revoked with the node stopped, and outlive a lost catalog:
//
//	invites/<id>/invite.json   the terms, and the secret's hash
//	invites/<id>/<key>.used    one for each node that it admitted
//	admitted/<name>.json       the key that holds a name, known before that node first runs
//
// Commands only add and remove invites; only the running node redeems them.
type Store struct{ Dir datadir.Dir }

// Folders of a store, in the data directory.
const (
	InvitesFolder  = "invites"
	AdmittedFolder = "admitted"
)

const (
	storeVersion = 1
	termsFile    = "invite.json"
	idLength     = 12 // leading hex digits of the secret's hash
)

// Terms is what an invite grants, and for how long.
type Terms struct {
	Roles     identity.Roles `json:"roles"`
	ReadOnly  bool           `json:"read_only"`
	Confined  bool           `json:"confined,omitzero"` // with ReadOnly, which is all that the first release would grant
	Project   string         `json:"project,omitzero"`  // of a confined worker
	Ephemeral time.Duration  `json:"ephemeral"`
	Created   time.Time      `json:"created"`
	Expires   time.Time      `json:"expires,omitzero"` // zero is never
	Uses      int            `json:"uses"`             // 0 is no limit
}

// An Invite is one entry of the store.
type Invite struct {
	Terms
	SecretSHA256 string `json:"secret_sha256"`
	Used         int    `json:"-"`
}

// ID names the invite without giving it away.
func (i Invite) ID() string { return i.SecretSHA256[:idLength] }

// Add records an invite, and returns its token.
func (s Store) Add(terms Terms, mesh identity.MeshID, control netip.AddrPort) (Token, error) {
	token := Token{Mesh: mesh, Addr: control}
	_, _ = rand.Read(token.secret[:]) // documented never to fail
	invite := Invite{Terms: terms, SecretSHA256: token.secret.hash()}
	return token, s.write(invite, InvitesFolder, invite.ID(), termsFile)
}

// List returns the invites, oldest first.
func (s Store) List() ([]Invite, error) {
	entries, err := os.ReadDir(s.Dir.Path(InvitesFolder))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	var invites []Invite
	for _, entry := range entries {
		if !entry.IsDir() {
			continue
		}
		invite, err := s.invite(entry.Name())
		if errors.Is(err, fs.ErrNotExist) {
			continue // being added or revoked
		} else if err != nil {
			return nil, err
		}
		invites = append(invites, invite)
	}
	slices.SortFunc(invites, func(a, b Invite) int { return a.Created.Compare(b.Created) })
	return invites, nil
}

// Revoke removes the invite with the given id or token. The nodes that it admitted stay.
func (s Store) Revoke(idOrToken string) error {
	id := strings.ToLower(strings.TrimSpace(idOrToken))
	if token, err := ParseToken(idOrToken); err == nil {
		id = token.secret.hash()[:idLength]
	}
	invites, err := s.List()
	if err != nil {
		return err
	}
	if !slices.ContainsFunc(invites, func(i Invite) bool { return i.ID() == id }) {
		return fmt.Errorf("this node has no invite %.20q: see `sandmesh invite ls` on the control node that made it", id)
	}
	if err := os.RemoveAll(s.Dir.Path(InvitesFolder, id)); err != nil {
		return err
	}
	return durable.SyncDir(s.Dir.Path(InvitesFolder))
}

func (s Store) invite(id string) (Invite, error) {
	var invite Invite
	path := s.Dir.Path(InvitesFolder, id, termsFile)
	if err := datadir.ReadJSON(path, storeVersion, &invite); err != nil {
		return Invite{}, err
	}
	if len(invite.SecretSHA256) < idLength {
		return Invite{}, fmt.Errorf("%s is damaged: delete its folder", path)
	}
	entries, err := os.ReadDir(filepath.Dir(path))
	for _, entry := range entries {
		if filepath.Ext(entry.Name()) == ".used" {
			invite.Used++
		}
	}
	return invite, err
}

// find returns the invite that a secret opens, or fs.ErrNotExist.
func (s Store) find(presented secret) (Invite, error) {
	hash := presented.hash()
	invite, err := s.invite(hash[:idLength])
	if err == nil && subtle.ConstantTimeCompare([]byte(invite.SecretSHA256), []byte(hash)) != 1 {
		return Invite{}, fs.ErrNotExist
	}
	return invite, err
}

func (s Store) usePath(invite Invite, key identity.Key) string {
	return s.Dir.Path(InvitesFolder, invite.ID(), key.String()+".used")
}

// usedBy returns the name under which an invite admitted a key, if it did.
func (s Store) usedBy(invite Invite, key identity.Key) string {
	name, _ := os.ReadFile(s.usePath(invite, key)) // unreadable counts as unused, which admits no more
	return string(name)
}

type admission struct {
	Key []byte    `json:"key"`
	At  time.Time `json:"at,omitzero"`
}

func (a admission) key() (key identity.Key) {
	copy(key[:], a.Key)
	return key
}

func (s Store) admission(name string) (a admission, err error) {
	err = datadir.ReadJSON(s.Dir.Path(AdmittedFolder, name+".json"), storeVersion, &a)
	return a, err
}

// Holder returns the key that this control node last admitted under a valid name, or fs.ErrNotExist.
func (s Store) Holder(name string) (identity.Key, error) {
	a, err := s.admission(name)
	return a.key(), err
}

// refund forgets that an invite admitted a key.
func (s Store) refund(invite Invite, key identity.Key) error {
	return os.Remove(s.usePath(invite, key))
}

// spend records a use, and then the name. A join that is repeated after a crash between them completes both.
func (s Store) spend(invite Invite, name string, key identity.Key, now time.Time) error {
	if err := durable.WriteFile(s.usePath(invite, key), []byte(name), 0o600); err != nil {
		return err
	}
	return s.write(admission{key[:], now}, AdmittedFolder, name+".json")
}

func (s Store) write(content any, name ...string) error {
	path := s.Dir.Path(name...)
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	if err := datadir.WriteJSON(path, storeVersion, content); err != nil {
		return err
	}
	return errors.Join(durable.SyncDir(s.Dir.Path(name[0])), s.Dir.Adopt(name[0]))
}

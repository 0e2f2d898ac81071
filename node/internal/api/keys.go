package api

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"regexp"
	"strings"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// A key is spelled smk_<name>_<secret>. The name finds its record, and the
// prefix lets secret scanners find the key.
const (
	keyPrefix = "smk_"
	keyFormat = 1
	// scopedKeyFormat has a project, scopes or an expiry. A build that would ignore those refuses the key.
	scopedKeyFormat = 2
)

var keyName = regexp.MustCompile(`^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$`)

// An apiKey is the value of a [catalog.APIKeyRecord].
type apiKey struct {
	Format   int    `json:"format"`
	Name     string `json:"-"`
	SHA256   string `json:"sha256"` // of the whole key
	ReadOnly bool   `json:"read_only"`
	Created  int64  `json:"created"`

	Project string        `json:"project,omitempty"` // the catalog reads this, to keep the project from being deleted
	Scopes  client.Scopes `json:"scopes,omitempty"`
	Expires int64         `json:"expires,omitempty"`
}

func parseKey(record catalog.Record) (apiKey, error) {
	key := apiKey{Name: record.Key}
	if json.Unmarshal(record.Value, &key) != nil || key.Format != keyFormat && key.Format != scopedKeyFormat {
		return key, fmt.Errorf("API key %q has format %d and this build reads %d: upgrade sandmesh", key.Name, key.Format, scopedKeyFormat)
	}
	return key, nil
}

func (k apiKey) render() client.APIKey {
	return client.APIKey{Name: k.Name, ReadOnly: k.ReadOnly, Created: k.Created, Project: k.Project, Scopes: k.Scopes, Expires: k.Expires}
}

func (k apiKey) refuseWrite() error {
	return refuse(client.CodeReadOnly, "API key %q is read-only: make one that may write with `sandmesh apikey create`", k.Name)
}

// keyRoutes makes, lists and revokes API keys.
type keyRoutes struct {
	store  *catalog.Store
	reader *catalog.Reader
	self   *identity.Self
	now    func() time.Time
	log    *slog.Logger

	// making holds a token from the check of a key's name until the key is stored. It is no mutex, as it is held across a write.
	making chan struct{}
}

func newKeyRoutes(c Config) *keyRoutes {
	return &keyRoutes{store: c.Store, reader: c.Store.Reader(), self: c.Self, now: c.Now, log: c.Log, making: make(chan struct{}, 1)}
}

// mayManage keeps a stolen key from making others that outlive it.
func (k *keyRoutes) mayManage(r *http.Request) error {
	if _, remote := keyOf(r); remote {
		return refuse(client.CodeForbidden, "API keys are managed only on a node's own socket: run `sandmesh apikey` there")
	}
	if !isRead(r) && !k.self.Roles.Has(identity.Control) {
		return refuse(client.CodeForbidden, "%s is not a control node: run `sandmesh apikey` on one (`sandmesh nodes` shows the roles)", k.self.Name)
	}
	return nil
}

func (k *keyRoutes) create(w http.ResponseWriter, r *http.Request) error {
	if err := k.mayManage(r); err != nil {
		return err
	}
	var req struct {
		Name     string   `json:"name"`
		ReadOnly bool     `json:"read_only"`
		Project  string   `json:"project"`
		Scopes   []string `json:"scopes"`
		Expires  int64    `json:"expires"`
	}
	if err := ReadJSON(w, r, &req); err != nil {
		return err
	}
	if !keyName.MatchString(req.Name) {
		return invalid("name", "must be 1 to 63 of a-z, 0-9 and inner hyphens")
	}
	audit(r, "name", req.Name)
	scopes, err := client.ParseScopes(req.Scopes...)
	if err != nil {
		return invalid("scopes", "%v", err)
	}
	if req.Scopes != nil && scopes == 0 {
		return invalid("scopes", "is empty: name some, or leave it out")
	}
	select {
	case k.making <- struct{}{}:
		defer func() { <-k.making }()
	case <-r.Context().Done():
		return r.Context().Err()
	}
	if _, err := k.reader.Record(catalog.APIKeyRecord, req.Name); err == nil {
		return refuse(client.CodeConflict, "API key %q exists: choose another name, or revoke it with `sandmesh apikey rm`", req.Name)
	} else if !errors.Is(err, catalog.ErrNotFound) {
		return err
	}

	secret := keyPrefix + req.Name + "_" + strings.ToLower(rand.Text())
	key := apiKey{Format: keyFormat, Name: req.Name, SHA256: sha256Hex(secret), ReadOnly: req.ReadOnly, Created: k.now().UnixMilli()}
	key.Project, key.Scopes, key.Expires = req.Project, scopes, req.Expires
	if err := k.checkTerms(&key); err != nil {
		return err
	}
	value, _ := json.Marshal(key) // strings and numbers always marshal
	if err := k.store.PutRecord(r.Context(), catalog.Record{Kind: catalog.APIKeyRecord, Key: key.Name, Value: value}); err != nil {
		return err
	}
	k.log.Info("made an API key", "name", key.Name, "read_only", key.ReadOnly)
	answer := key.render()
	answer.Key = secret
	WriteJSON(w, http.StatusOK, answer)
	return nil
}

func (k *keyRoutes) list(w http.ResponseWriter, r *http.Request) error {
	if err := k.mayManage(r); err != nil {
		return err
	}
	records, err := k.reader.Records(catalog.APIKeyRecord, "")
	if err != nil {
		return err
	}
	keys := []client.APIKey{}
	for _, record := range records {
		key, _ := parseKey(record) // one of a newer format still has a name to revoke it by
		keys = append(keys, key.render())
	}
	WriteJSON(w, http.StatusOK, map[string][]client.APIKey{"apikeys": keys})
	return nil
}

func (k *keyRoutes) delete(w http.ResponseWriter, r *http.Request) error {
	if err := k.mayManage(r); err != nil {
		return err
	}
	name := r.PathValue("name")
	_, err := k.reader.Record(catalog.APIKeyRecord, name)
	if err == nil {
		err = k.store.DeleteRecord(r.Context(), catalog.APIKeyRecord, name)
	}
	if err != nil {
		return named(err, "API key", name)
	}
	k.log.Info("revoked an API key", "name", name)
	WriteJSON(w, http.StatusOK, struct{}{})
	return nil
}

// checkTerms judges a new key's project, scopes and expiry, and fills in the default scopes.
func (k *keyRoutes) checkTerms(key *apiKey) error {
	if key.Project == "" && key.Scopes == 0 && key.Expires == 0 {
		return nil
	}
	key.Format = scopedKeyFormat
	if err := k.reader.RequireLevel(catalog.Level2, "a key with a project, scopes or an expiry"); err != nil {
		return err
	}
	switch {
	case key.Expires != 0 && key.Expires <= key.Created:
		return invalid("expires", "must be in Unix milliseconds, and after now (%d)", key.Created)
	case key.ReadOnly && key.Scopes&^client.ScopeRead != 0:
		return invalid("scopes", "a read-only key can have only read")
	case key.Project == "":
		return nil
	case key.Project == catalog.DefaultProject:
		return invalid("project", "default has no keys of its own")
	case key.Scopes == 0 && key.ReadOnly:
		key.Scopes = client.ScopeRead
	case key.Scopes == 0:
		key.Scopes = client.ScopeRead | client.ScopeShare
	}
	project, err := k.reader.Project(key.Project)
	if err == nil && key.Scopes&client.ScopePlace != 0 && project.Prefix == "" {
		return invalid("scopes", "place needs the project to have a prefix")
	}
	return named(err, "project", key.Project)
}

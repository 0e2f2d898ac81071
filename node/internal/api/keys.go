package api

import (
	"context"
	"crypto/rand"
	"crypto/subtle"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"strings"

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

type keyContext struct{}

// keyOf returns the key that admitted a request. There is none on the socket.
func keyOf(r *http.Request) (key apiKey, remote bool) {
	key, remote = r.Context().Value(keyContext{}).(apiKey)
	return key, remote
}

// RequireKey passes on only the requests that bear an API key, from a read-only key only reads,
// and from a key with scopes only the routes of this server that those open.
func (s *Server) RequireKey(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		key, err := s.authenticate(r)
		if err != nil {
			w.Header().Set("WWW-Authenticate", "Bearer")
			s.fail(w, r, err)
			return
		}
		if e := auditOf(r); e != nil {
			e.key = &key
		}
		if key.Scopes != 0 {
			_, pattern := s.mux.Handler(r)
			if err := (caller{scopes: key.Scopes}).need(scopesOf[pattern]); err != nil {
				s.fail(w, r, err)
				return
			}
		}
		if key.ReadOnly && !isRead(r) && r.URL.Path != sqlPath { // runSQL tells reads from writes itself
			s.fail(w, r, key.refuseWrite())
			return
		}
		next.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), keyContext{}, key)))
	})
}

func (s *Server) authenticate(r *http.Request) (apiKey, error) {
	scheme, secret, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	secret = strings.TrimSpace(secret)
	if !strings.EqualFold(scheme, "Bearer") || secret == "" {
		return apiKey{}, refuse(client.CodeUnauthorized, "send `Authorization: Bearer KEY`, with a key from `sandmesh apikey create`")
	}
	if err := s.checkSynced(); err != nil {
		return apiKey{}, err
	}
	wrong := refuse(client.CodeUnauthorized, "the API key is wrong or revoked: make one with `sandmesh apikey create`")
	name, _, _ := strings.Cut(strings.TrimPrefix(secret, keyPrefix), "_")
	record, err := s.reader.Record(catalog.APIKeyRecord, name)
	if errors.Is(err, catalog.ErrNotFound) {
		return apiKey{}, wrong
	} else if err != nil {
		return apiKey{}, err
	}
	key, err := parseKey(record)
	if err == nil && subtle.ConstantTimeCompare([]byte(sha256Hex(secret)), []byte(key.SHA256)) != 1 {
		err = wrong
	}
	if err == nil && key.Expires != 0 && s.Now().UnixMilli() >= key.Expires {
		err = refuse(client.CodeUnauthorized, "the API key has expired: make another with `sandmesh apikey create`")
	}
	return key, err
}

// recheckKey lets a long request notice that its key was revoked.
func (s *Server) recheckKey(r *http.Request) error {
	if _, remote := keyOf(r); !remote {
		return nil
	}
	_, err := s.authenticate(r)
	return err
}

// mayManageKeys keeps a stolen key from making others that outlive it.
func (s *Server) mayManageKeys(r *http.Request) error {
	if _, remote := keyOf(r); remote {
		return refuse(client.CodeForbidden, "API keys are managed only on a node's own socket: run `sandmesh apikey` there")
	}
	if !isRead(r) && !s.Self.Roles.Has(identity.Control) {
		return refuse(client.CodeForbidden, "%s is not a control node: run `sandmesh apikey` on one (`sandmesh nodes` shows the roles)", s.Self.Name)
	}
	return nil
}

func (s *Server) createKey(w http.ResponseWriter, r *http.Request) error {
	if err := s.mayManageKeys(r); err != nil {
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
	case s.makingKey <- struct{}{}:
		defer func() { <-s.makingKey }()
	case <-r.Context().Done():
		return r.Context().Err()
	}
	if _, err := s.reader.Record(catalog.APIKeyRecord, req.Name); err == nil {
		return refuse(client.CodeConflict, "API key %q exists: choose another name, or revoke it with `sandmesh apikey rm`", req.Name)
	} else if !errors.Is(err, catalog.ErrNotFound) {
		return err
	}

	secret := keyPrefix + req.Name + "_" + strings.ToLower(rand.Text())
	key := apiKey{Format: keyFormat, Name: req.Name, SHA256: sha256Hex(secret), ReadOnly: req.ReadOnly, Created: s.Now().UnixMilli()}
	key.Project, key.Scopes, key.Expires = req.Project, scopes, req.Expires
	if err := s.checkKeyTerms(&key); err != nil {
		return err
	}
	value, _ := json.Marshal(key) // strings and numbers always marshal
	if err := s.Store.PutRecord(r.Context(), catalog.Record{Kind: catalog.APIKeyRecord, Key: key.Name, Value: value}); err != nil {
		return err
	}
	s.Log.Info("made an API key", "name", key.Name, "read_only", key.ReadOnly)
	answer := key.render()
	answer.Key = secret
	WriteJSON(w, http.StatusOK, answer)
	return nil
}

func (s *Server) listKeys(w http.ResponseWriter, r *http.Request) error {
	if err := s.mayManageKeys(r); err != nil {
		return err
	}
	records, err := s.reader.Records(catalog.APIKeyRecord, "")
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

func (s *Server) deleteKey(w http.ResponseWriter, r *http.Request) error {
	if err := s.mayManageKeys(r); err != nil {
		return err
	}
	name := r.PathValue("name")
	_, err := s.reader.Record(catalog.APIKeyRecord, name)
	if err == nil {
		err = s.Store.DeleteRecord(r.Context(), catalog.APIKeyRecord, name)
	}
	if err != nil {
		return named(err, "API key", name)
	}
	s.Log.Info("revoked an API key", "name", name)
	WriteJSON(w, http.StatusOK, struct{}{})
	return nil
}

package api

import (
	"context"
	"crypto/subtle"
	"errors"
	"net/http"
	"strings"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
)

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
		key, err := s.auth.authenticate(r)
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
		if key.ReadOnly && !isRead(r) && r.URL.Path != sqlPath { // sqlRoute tells reads from writes itself
			s.fail(w, r, key.refuseWrite())
			return
		}
		next.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), keyContext{}, key)))
	})
}

// An authenticator finds the key that a request bears. It caches nothing, so a
// revocation holds from the moment that this node's catalog has it.
type authenticator struct {
	store *catalog.Store
	now   func() time.Time
}

func (a authenticator) authenticate(r *http.Request) (apiKey, error) {
	scheme, secret, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	secret = strings.TrimSpace(secret)
	if !strings.EqualFold(scheme, "Bearer") || secret == "" {
		return apiKey{}, refuse(client.CodeUnauthorized, "send `Authorization: Bearer KEY`, with a key from `sandmesh apikey create`")
	}
	if err := checkSynced(a.store); err != nil {
		return apiKey{}, err
	}
	wrong := refuse(client.CodeUnauthorized, "the API key is wrong or revoked: make one with `sandmesh apikey create`")
	name, _, _ := strings.Cut(strings.TrimPrefix(secret, keyPrefix), "_")
	record, err := a.store.Reader().Record(catalog.APIKeyRecord, name)
	if errors.Is(err, catalog.ErrNotFound) {
		return apiKey{}, wrong
	} else if err != nil {
		return apiKey{}, err
	}
	key, err := parseKey(record)
	if err == nil && subtle.ConstantTimeCompare([]byte(sha256Hex(secret)), []byte(key.SHA256)) != 1 {
		err = wrong
	}
	if err == nil && key.Expires != 0 && a.now().UnixMilli() >= key.Expires {
		err = refuse(client.CodeUnauthorized, "the API key has expired: make another with `sandmesh apikey create`")
	}
	return key, err
}

// recheck lets a long request notice that its key was revoked.
func (a authenticator) recheck(r *http.Request) error {
	if _, remote := keyOf(r); !remote {
		return nil
	}
	_, err := a.authenticate(r)
	return err
}

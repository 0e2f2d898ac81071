package api

import (
	"cmp"
	"encoding/json"
	"net/http"
	"strings"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/catalog/secrets"
	"github.com/sandmesh/sandmesh/catalog/vault"
	"github.com/sandmesh/sandmesh/internal/identity"
)

var secretSchema = schema[secrets.Secret]{
	"name":    func(s *secrets.Secret, v json.RawMessage) error { return sameKey(s.Name, v) },
	"project": func(s *secrets.Secret, v json.RawMessage) error { return text(&s.Project, v) },
	"hosts":   func(s *secrets.Secret, v json.RawMessage) error { return texts(&s.Hosts, v) },
	"header":  func(s *secrets.Secret, v json.RawMessage) error { return text(&s.Header, v) },
	"prefix":  func(s *secrets.Secret, v json.RawMessage) error { return text(&s.Prefix, v) },
	"value":   func(s *secrets.Secret, v json.RawMessage) error { return text(&s.Value, v) },
	"updated": ignore[secrets.Secret], "exposed": ignore[secrets.Secret],
	"pending": ignore[secrets.Secret], "unreachable": ignore[secrets.Secret],
}

type secretJSON struct {
	client.Secret
	client.Spread
}

type secretPage struct {
	Secrets []client.Secret `json:"secrets"`
	Next    string          `json:"next"`
}

// secretRoutes serves /v1/secrets. It is the only part of the API that holds the vault's keys.
type secretRoutes struct {
	store     *catalog.Store
	self      *identity.Self
	vault     *vault.Keyring
	publisher *publisher
}

func newSecretRoutes(c Config, p *publisher) *secretRoutes {
	return &secretRoutes{store: c.Store, self: c.Self, vault: vault.NewKeyring(c.Self, c.Store.Reader()), publisher: p}
}

// render never opens what is sealed, so no answer can hold a value.
func (s *secretRoutes) render(record catalog.Record) (client.Secret, error) {
	secret, exposed, err := secrets.Inspect(s.vault, record)
	return client.Secret{
		Name: secret.Name, Project: secret.Project, Hosts: orEmpty(secret.Hosts), Header: secret.Header, Prefix: secret.Prefix,
		Updated: int64(record.Stamp.Clock >> 16), Exposed: exposed,
	}, err
}

// secretProject returns the project of the secret in a request's path. InBody is what its body names, if anything.
func secretProject(r *http.Request, inBody string) (string, error) {
	inQuery := r.URL.Query().Get("project")
	if inQuery != "" && inBody != "" && inQuery != inBody {
		return "", invalid("project", "differs between the query and the body")
	}
	project, err := callerOf(r).own(cmp.Or(inQuery, inBody))
	project = cmp.Or(project, catalog.DefaultProject)
	audit(r, "secret", catalog.SecretKey(project, r.PathValue("name")))
	return project, err
}

func (s *secretRoutes) list(r *http.Request) (secretPage, error) {
	page := secretPage{Secrets: []client.Secret{}}
	limit, err := pageSize(r.URL.Query())
	if err != nil {
		return page, err
	}
	project, err := callerOf(r).narrow(r)
	if err != nil {
		return page, err
	}
	records, more, err := s.store.Reader().Secrets(project, r.URL.Query().Get("after"), limit)
	if more {
		page.Next = records[len(records)-1].Key
	}
	for _, record := range records {
		secret, _ := s.render(record) // one of a newer format still has a name to delete it by
		page.Secrets = append(page.Secrets, secret)
	}
	return page, err
}

func (s *secretRoutes) read(project, name string) (client.Secret, error) {
	record, err := s.store.Reader().Record(catalog.EgressSecretRecord, catalog.SecretKey(project, name))
	if err != nil {
		return client.Secret{}, named(err, "secret", catalog.SecretKey(project, name))
	}
	return s.render(record)
}

func (s *secretRoutes) get(w http.ResponseWriter, r *http.Request) error {
	project, err := secretProject(r, "")
	if err != nil {
		return err
	}
	secret, err := s.read(project, r.PathValue("name"))
	if err == nil {
		WriteJSON(w, http.StatusOK, secret)
	}
	return err
}

func (s *secretRoutes) mayWrite() error {
	if s.self.Vault == nil {
		return refuse(client.CodeForbidden, "%s is a worker, which holds no secret: write through an edge or a control node", s.self.Name)
	}
	return nil
}

func (s *secretRoutes) put(w http.ResponseWriter, r *http.Request) error {
	if err := s.mayWrite(); err != nil {
		return err
	}
	fields, err := readObject(w, r)
	if err != nil {
		return err
	}
	secret := secrets.Secret{Name: r.PathValue("name")}
	if err := secretSchema.apply(&secret, fields); err != nil {
		return err
	}
	if secret.Project, err = secretProject(r, secret.Project); err != nil {
		return err
	}
	sealed, err := secrets.Seal(s.vault, secret)
	if err != nil {
		return err
	}
	audit(r, "hosts", strings.Join(secret.Hosts, ","))
	write, err := s.store.Update(r.Context(), func(tx *catalog.Tx) error {
		if _, err := callerOf(r).placer(tx); err != nil {
			return err
		}
		return tx.PutSecret(secret.Project, secret.Name, sealed)
	})
	if err != nil {
		return err
	}
	stored, err := s.render(catalog.Record{Key: secret.String(), Value: sealed, Stamp: write.Stamps[0]})
	if err != nil {
		return err
	}
	status, spread := s.publisher.spread(r, write)
	WriteJSON(w, status, secretJSON{stored, spread})
	return nil
}

func (s *secretRoutes) delete(w http.ResponseWriter, r *http.Request) error {
	project, err := secretProject(r, "")
	if err = cmp.Or(s.mayWrite(), err); err != nil {
		return err
	}
	return s.publisher.remove(w, r, "secret", catalog.SecretKey(project, r.PathValue("name")), func(tx *catalog.Tx, _ string) error {
		if _, err := callerOf(r).placer(tx); err != nil {
			return err
		}
		return tx.DeleteSecret(project, r.PathValue("name"))
	})
}

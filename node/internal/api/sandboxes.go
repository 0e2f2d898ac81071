package api

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
)

// readSandbox decodes a body into a row that is otherwise empty. That happens
// before the transaction, in which every other writer would wait for it.
func readSandbox(w http.ResponseWriter, r *http.Request) (row, object, error) {
	next := row{ID: r.PathValue("id"), Egress: catalog.AsItWas, Network: catalog.AsItWas, Device: catalog.AsItWas}
	fields, err := readObject(w, r)
	if err == nil {
		err = hashToken(fields)
	}
	if err == nil {
		err = sandboxSchema.apply(&next, fields)
	}
	return next, fields, err
}

func (s *Server) putSandbox(w http.ResponseWriter, r *http.Request) error {
	next, fields, err := readSandbox(w, r)
	if err != nil {
		return err
	}
	if err := s.fetchIfMissing(r, next); err != nil {
		return err
	}
	_, namesToken := fields["token_sha256"]
	return s.writeSandbox(w, r, func(tx *catalog.Tx) (row, error) {
		if held, err := tx.Sandbox(next.ID); err == nil && !callerOf(r).sees(held.Project) {
			return row{}, errHeld("id")
		}
		current, err := guardedRead(tx, next.ID, r)
		if err != nil && !errors.Is(err, catalog.ErrNotFound) {
			return row{}, err
		}
		next := next
		if s.Self.Confined { // it may set neither, so leaving them out keeps them
			next.Worker, next.App = cmp.Or(next.Worker, current.Worker), cmp.Or(next.App, current.App)
			if current.App != "" { // nor the domain of a replica
				next.Domain = cmp.Or(next.Domain, current.Domain)
			}
		}
		if _, named := fields["rate_limit"]; !named {
			next.RateLimit = current.RateLimit
		}
		if !namesToken {
			next.TokenSHA256 = current.TokenSHA256
		}
		if err := callerOf(r).mayWriteSandbox(tx, current, &next, nil); err != nil {
			return row{}, err
		}
		return tx.PutSandbox(next)
	})
}

// askPeersHeader makes If-None-Match: * hold for the mesh, and not for this node alone.
const askPeersHeader = "X-Sandmesh-Ask-Peers"

// fetchIfMissing keeps a PUT from creating by accident. If it began a new life while the
// present one was still on its way here, that life would be replaced, with its token and links.
func (s *Server) fetchIfMissing(r *http.Request, next row) error {
	saysItCreates := matches(r.Header["If-None-Match"], "*") && r.Header.Get(askPeersHeader) != "true"
	if saysItCreates || s.Self.ReadOnly { // a confined worker's writer asks for it
		return nil
	}
	if _, err := s.reader.Row(next.ID); !errors.Is(err, catalog.ErrNotFound) {
		return err
	}
	return s.Fetch(r.Context(), next.ID, next.Worker)
}

func (s *Server) patchSandbox(w http.ResponseWriter, r *http.Request) error {
	patch, fields, err := readSandbox(w, r)
	if err != nil {
		return err
	}
	return s.writeSandbox(w, r, func(tx *catalog.Tx) (row, error) {
		next, err := guardedRead(tx, patch.ID, r)
		if err != nil {
			return row{}, named(err, "sandbox", patch.ID)
		}
		old := next
		next.Generation, next.Device = 0, catalog.AsItWas // not named, unless by the patch
		if err := sandboxSchema.apply(&next, fields); err != nil {
			return row{}, err
		}
		if err := callerOf(r).mayWriteSandbox(tx, old, &next, fields); err != nil {
			return row{}, err
		}
		return tx.PutSandbox(next, slices.Collect(maps.Keys(fields))...)
	})
}

func (s *Server) writeSandbox(w http.ResponseWriter, r *http.Request, change func(*catalog.Tx) (row, error)) error {
	var stored row
	write, err := s.publisher.Update(r.Context(), func(tx *catalog.Tx) (err error) {
		stored, err = change(tx)
		return err
	})
	if err != nil {
		return err
	}
	stored.ETag = write.Versions[stored.ID] // on a confined worker, change saw that of a dry run
	if s.Self.Confined {
		written, _ := s.reader.Row(stored.ID) // one that has gone again has no life
		stored.Life = written.Life
	}
	answer, err := renderSandbox(s.reader, stored)
	if err != nil {
		return err
	}
	var status int
	if status, answer.Spread, err = s.publisher.spreadSandboxes(r, write); err != nil {
		return err
	}
	w.Header().Set("Etag", `"`+stored.ETag+`"`)
	WriteJSON(w, status, callerOf(r).redact(answer))
	return nil
}

func (s *Server) deleteSandbox(w http.ResponseWriter, r *http.Request) error {
	return s.publisher.remove(w, r, "sandbox", r.PathValue("id"), func(tx *catalog.Tx, id string) error {
		old, err := guardedRead(tx, id, r)
		if err == nil {
			err = callerOf(r).mayPlace(tx, old.Worker, tx.LastWorker(id))
		}
		if err != nil {
			return err
		}
		return tx.DeleteSandbox(id)
	})
}

// guardedRead returns the row that a write is about to change, if the request's preconditions hold.
func guardedRead(tx *catalog.Tx, id string, r *http.Request) (row, error) {
	h := r.Header
	current, err := callerOf(r).visible(tx.Sandbox(id))
	if err != nil && !errors.Is(err, catalog.ErrNotFound) {
		return row{}, err
	}
	exists := err == nil
	if tags, ok := h["If-Match"]; ok && (!exists || !matches(tags, current.ETag)) {
		return row{}, refuse(client.CodePreconditionFailed, "sandbox %q has changed or gone since the version in If-Match: read it again", id)
	}
	if exists && matches(h["If-None-Match"], current.ETag) {
		return row{}, refuse(client.CodePreconditionFailed, "sandbox %q exists, and If-None-Match forbids that: choose another id", id)
	}
	return current, err
}

// matches reports whether a header's entity tags, quoted or not, include version.
func matches(header []string, version string) bool {
	for _, line := range header {
		for tag := range strings.SplitSeq(line, ",") {
			tag = strings.TrimSpace(tag)
			if tag == "*" || strings.Trim(tag, `"`) == version {
				return true
			}
		}
	}
	return false
}

func (s *Server) touchSandbox(w http.ResponseWriter, r *http.Request) error {
	id := r.PathValue("id")
	stored, err := callerOf(r).visible(s.reader.Row(id))
	if err != nil {
		return named(err, "sandbox", id)
	}
	if s.Self.Confined && stored.Worker != s.Self.Name {
		return refuse(client.CodeForbidden, "%s is a confined worker, and sandbox %q is not placed on it: touch it through an edge or a control node", s.Self.Name, id)
	}
	if err := s.Touch(r.Context(), id); err != nil {
		return named(err, "sandbox", id)
	}
	WriteJSON(w, http.StatusOK, struct{}{})
	return nil
}

func (s *Server) getSandbox(w http.ResponseWriter, r *http.Request) error {
	id := r.PathValue("id")
	answer, err := lookUpSandbox(s.reader, id)
	if err == nil && !callerOf(r).sees(answer.Project) {
		err = catalog.ErrNotFound
	}
	if err != nil {
		return named(err, "sandbox", id)
	}
	w.Header().Set("Etag", `"`+answer.Version+`"`)
	WriteJSON(w, http.StatusOK, callerOf(r).redact(answer))
	return nil
}

type sandboxPage struct {
	Sandboxes []json.RawMessage `json:"sandboxes"`
	Next      string            `json:"next"`
	Cursor    string            `json:"cursor"`
}

func (s *Server) listSandboxes(r *http.Request) (sandboxPage, error) {
	query := r.URL.Query()
	limit, err := pageSize(query)
	if err != nil {
		return sandboxPage{}, err
	}
	who := callerOf(r)
	project, err := who.narrow(r)
	if err != nil {
		return sandboxPage{}, err
	}
	stored, err := s.reader.List(catalog.Query{Project: project, Worker: query.Get("worker"), Label: query.Get("label"), After: query.Get("after"), Limit: limit})
	if err != nil {
		return sandboxPage{}, err
	}
	page, size := sandboxPage{[]json.RawMessage{}, stored.Next, s.feed.cursorAt(stored.Cursor)}, 0
	for i, r := range stored.Rows {
		if size >= maxPageBytes {
			page.Next = stored.Rows[i-1].ID
			break
		}
		answer, err := renderWithActivity(s.reader, r)
		if err != nil {
			return sandboxPage{}, err
		}
		var text bytes.Buffer
		if err := newEncoder(&text).Encode(who.redact(answer)); err != nil {
			return sandboxPage{}, fmt.Errorf("encode %s: %w", r.ID, err)
		}
		page.Sandboxes, size = append(page.Sandboxes, text.Bytes()), size+text.Len()
	}
	return page, nil
}

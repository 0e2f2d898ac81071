package api

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/strictjson"
	"github.com/sandmesh/sandmesh/internal/typed"
)

// WriteJSON answers with v.
func WriteJSON(w http.ResponseWriter, status int, v any) {
	var body bytes.Buffer
	if err := newEncoder(&body).Encode(v); err != nil {
		WriteError(w, refuse(client.CodeInternal, "encode the answer: %v", err))
		return
	}
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Content-Length", strconv.Itoa(body.Len()))
	w.WriteHeader(status)
	_, _ = body.WriteTo(w) // the client has gone
}

func newEncoder(w io.Writer) *json.Encoder {
	enc := json.NewEncoder(w)
	enc.SetEscapeHTML(false)
	return enc
}

// ReadJSON decodes a request's body into the struct v, and refuses fields that v lacks.
func ReadJSON(w http.ResponseWriter, r *http.Request, v any) error {
	body, err := readBody(w, r, maxBody)
	if err != nil {
		return err
	}
	if json.Valid(body) { // an error names a byte of what was sent
		body = strictjson.WholeNumbers(body)
	}
	return decodeStruct(body, v)
}

// readStruct is [ReadJSON] for a body in which 300.0 and 300 differ, as they do to SQL.
func readStruct(w http.ResponseWriter, r *http.Request, v any, limit int64) error {
	body, err := readBody(w, r, limit)
	if err != nil {
		return err
	}
	return decodeStruct(body, v)
}

func decodeStruct(body []byte, v any) error {
	dec := json.NewDecoder(bytes.NewReader(body))
	dec.DisallowUnknownFields()
	if err := dec.Decode(v); err != nil {
		return decodingError("", err)
	}
	if dec.InputOffset() != int64(len(body)) {
		return invalid("body", "has more after its JSON object")
	}
	return nil
}

// decodingError blames the field at which the decoding of a struct failed. The struct lies in parent, or is the body.
func decodingError(parent string, err error) error {
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok && parent+wrong.Field != "" {
		return invalid(strings.Trim(parent+"."+wrong.Field, "."), "cannot be the JSON %s that was sent", wrong.Value)
	}
	// The decoder has no error type for this.
	if name, ok := strings.CutPrefix(err.Error(), "json: unknown field "); ok {
		return invalid(strings.Trim(name, `"`), "no such field: /v1/openapi.json lists them")
	}
	return notJSON(err)
}

// readBody returns text that starts as a JSON object. It ignores Content-Type, which curl gets wrong by default.
func readBody(w http.ResponseWriter, r *http.Request, limit int64) ([]byte, error) {
	tooLarge := func() error {
		return refuse(client.CodeTooLarge, "the body is over the limit of %d KiB: send less at once", limit>>10)
	}
	if r.ContentLength > limit {
		return nil, tooLarge()
	}
	// The server lifts this deadline at the body's end. A writer that has none needs none.
	_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(bodyTimeout))
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, limit))
	if _, ok := errors.AsType[*http.MaxBytesError](err); ok {
		return nil, tooLarge()
	}
	body = bytes.TrimSpace(bytes.TrimPrefix(body, []byte("\uFEFF")))
	switch {
	case err != nil:
		return nil, invalid("body", "did not arrive whole: %v", err)
	case !bytes.HasPrefix(body, []byte("{")):
		return nil, invalid("body", "must be a JSON object")
	case !utf8.Valid(body):
		return nil, invalid("body", "must be UTF-8")
	}
	if err := strictjson.Check(string(body)); err != nil && json.Valid(body) {
		return nil, invalid("body", "%v", err)
	}
	return body, nil
}

func notJSON(err error) error {
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		return invalid("body", "is not JSON at byte %d: %v", syntax.Offset, err)
	}
	return invalid("body", "is not JSON: %v", err)
}

// An object is a body's fields, not yet decoded. Unlike a struct, it tells an
// absent field, which a PATCH keeps, from a null one, which it resets.
type object map[string]json.RawMessage

func readObject(w http.ResponseWriter, r *http.Request) (object, error) {
	body, err := readBody(w, r, maxBody)
	if err != nil {
		return nil, err
	}
	var fields object
	if err := json.Unmarshal(body, &fields); err != nil {
		return nil, notJSON(err)
	}
	if auditOf(r) != nil {
		audit(r, "fields", strings.Join(slices.Sorted(maps.Keys(fields)), ","))
	}
	return fields, nil
}

// A schema says how each field of a body is stored in a row of type T.
type schema[T any] map[string]func(row *T, value json.RawMessage) error

// apply stores the fields in row. It goes by name, so that one body always gets one error.
func (s schema[T]) apply(row *T, fields object) error {
	for _, name := range slices.Sorted(maps.Keys(fields)) {
		set, ok := s[name]
		if !ok {
			return unknownName(name, "field", slices.Sorted(maps.Keys(s)))
		}
		if err := set(row, fields[name]); err != nil {
			return invalid(name, "%v", err)
		}
	}
	return nil
}

// ignore takes a field that only answers have, so that an answer can be sent back.
func ignore[T any](*T, json.RawMessage) error { return nil }

func decode[T any](dst *T, value json.RawMessage, want string) error {
	var decoded T // null leaves it zero
	if json.Unmarshal(value, &decoded) != nil && json.Unmarshal(strictjson.WholeNumbers(value), &decoded) != nil {
		return errors.New("must be " + want)
	}
	*dst = decoded
	return nil
}

func text(dst *string, v json.RawMessage) error    { return decode(dst, v, "a string") }
func boolean(dst *bool, v json.RawMessage) error   { return decode(dst, v, "true or false") }
func integer(dst *int64, v json.RawMessage) error  { return decode(dst, v, "a whole number") }
func texts(dst *[]string, v json.RawMessage) error { return decode(dst, v, "an array of strings") }
func port(dst *uint16, v json.RawMessage) error    { return decode(dst, v, "a number from 1 to 65535") }

// document keeps an array or an object as compact text.
func document(dst *string, value json.RawMessage, opening byte, want string) error {
	if string(value) == "null" {
		*dst = ""
		return nil
	}
	var compact bytes.Buffer
	if value[0] != opening || json.Compact(&compact, value) != nil {
		return errors.New("must be " + want)
	}
	*dst = compact.String()
	return nil
}

// sameKey takes the field that repeats the key in the path.
func sameKey(key string, value json.RawMessage) error {
	var given string
	if err := text(&given, value); err != nil {
		return err
	}
	if given != "" && !strings.EqualFold(strings.TrimSuffix(given, "."), key) {
		return errors.New("differs from the one in the path, and cannot be changed")
	}
	return nil
}

// unknownName refuses a field or parameter, and offers the likely spelling.
func unknownName(name, kind string, known []string) error {
	const maxShown = 64
	name = name[:min(len(name), maxShown)]
	if len(known) == 0 {
		return invalid(name, "this route takes no %s", kind)
	}
	if nearest, edits := typed.Nearest(strings.ToLower(name), known); edits <= typed.MaxTypo {
		return invalid(name, "no such %s; did you mean %s?", kind, nearest)
	}
	return invalid(name, "no such %s; use %s", kind, strings.Join(known, ", "))
}

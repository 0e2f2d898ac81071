package api

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/sandmesh/sandmesh/catalog/client"
)

// A part is any object of openapi.json.
type part map[string]any

var spec = sync.OnceValue(func() (root part) {
	if err := json.Unmarshal(openAPI, &root); err != nil {
		panic(err)
	}
	return root
})

// resolve follows a reference, if v is one.
func resolve(v any) part {
	p, _ := v.(map[string]any)
	if ref, ok := p["$ref"].(string); ok {
		return spec().get(strings.Split(ref, "/")[1:]...)
	}
	return p
}

func (p part) get(path ...string) part {
	for _, name := range path {
		p = resolve(p[name])
	}
	return p
}

func (p part) list(name string) []any {
	if list, ok := p[name].([]any); ok || p[name] == nil {
		return list
	}
	return []any{p[name]}
}

func (n *node) answerSchema(resp *http.Response) part {
	if resp.StatusCode >= http.StatusBadRequest {
		return spec().get("components", "responses", "Error", "content", "application/json", "schema")
	}
	_, pattern := n.mux.Handler(resp.Request)
	method, path, _ := strings.Cut(pattern, " ")
	return spec().get("paths", path, strings.ToLower(method), "responses", strconv.Itoa(resp.StatusCode), "content", resp.Header.Get("Content-Type"), "schema")
}

// conforms checks a value against the parts of JSON Schema that the file uses. A field that it does not list is an error.
func conforms(value any, schema part, where string) error {
	if schema == nil {
		return fmt.Errorf("%s is not in openapi.json", where)
	}
	if choices := schema.list("oneOf"); choices != nil {
		if !slices.ContainsFunc(choices, func(c any) bool { return conforms(value, resolve(c), where) == nil }) {
			return fmt.Errorf("%s = %v fits none of its schemas", where, value)
		}
		return nil
	}
	if allowed := append(schema.list("enum"), schema.list("const")...); allowed != nil && !slices.ContainsFunc(allowed, func(a any) bool { return reflect.DeepEqual(a, value) }) {
		return fmt.Errorf("%s = %v is not among %v", where, value, allowed)
	}
	var (
		kinds []string
		errs  []error
	)
	switch value := value.(type) {
	case nil:
		kinds = []string{"null"}
	case bool:
		kinds = []string{"boolean"}
	case string:
		kinds = []string{"string"}
	case json.Number:
		kinds = []string{"number"}
		if _, err := value.Int64(); err == nil {
			kinds = append(kinds, "integer")
		}
	case []any:
		kinds = []string{"array"}
		for _, item := range value {
			errs = append(errs, conforms(item, schema.get("items"), where+"[]"))
		}
	case map[string]any:
		kinds = []string{"object"}
		for _, name := range schema.list("required") {
			if _, ok := value[name.(string)]; !ok {
				errs = append(errs, fmt.Errorf("%s lacks %s", where, name))
			}
		}
		for name, field := range value {
			if schema["additionalProperties"] == nil {
				errs = append(errs, conforms(field, schema.get("properties", name), where+"."+name))
			}
		}
	}
	if types := schema.list("type"); types != nil && !slices.ContainsFunc(kinds, func(k string) bool { return slices.Contains(types, any(k)) }) {
		errs = append(errs, fmt.Errorf("%s = %v is not of type %v", where, value, types))
	}
	return errors.Join(errs...)
}

func sameNames(t *testing.T, what string, inCode, inFile []string) {
	t.Helper()
	slices.Sort(inCode)
	slices.Sort(inFile)
	inCode = slices.Compact(inCode)
	if !slices.Equal(inCode, inFile) {
		t.Errorf("%s:\nthe code has     %q\nopenapi.json has %q", what, inCode, inFile)
	}
}

func TestOpenAPIListsEveryRouteAndParameter(t *testing.T) {
	inCode := []string{ // package daemon adds these
		"GET /v1/status []", "POST /v1/explain []",
		"GET /v1/nodes []", "GET /v1/nodes/{name} []", "PATCH /v1/nodes/{name} []", "DELETE /v1/nodes/{name} []",
	}
	for _, rt := range new(Server).routes() {
		inCode = append(inCode, fmt.Sprint(rt.method, " ", rt.path, " ", slices.Sorted(slices.Values(rt.params))))
	}
	var inFile []string
	for path := range spec().get("paths") {
		for method := range spec().get("paths", path) {
			if method == "parameters" {
				continue
			}
			var params []string
			for _, p := range spec().get("paths", path, method).list("parameters") {
				if p := resolve(p); p["in"] == "query" {
					params = append(params, p["name"].(string))
				}
			}
			slices.Sort(params)
			inFile = append(inFile, fmt.Sprint(strings.ToUpper(method), " ", path, " ", params))
		}
	}
	sameNames(t, "routes", inCode, inFile)
}

func jsonFields[T any]() (names []string) {
	for _, field := range reflect.VisibleFields(reflect.TypeFor[T]()) {
		if name, _, _ := strings.Cut(field.Tag.Get("json"), ","); name != "" && name != "-" {
			names = append(names, name)
		}
	}
	return names
}

func namesIn[M ~map[string]V, V any](m M) []string { return slices.Collect(maps.Keys(m)) }

func TestOpenAPIMatchesTheHandlersAndTheClient(t *testing.T) {
	for _, tc := range []struct {
		schema string
		fields []string
	}{
		{"Sandbox", namesIn(sandboxSchema)},
		{"Sandbox", append(jsonFields[sandboxJSON](), "token")},
		{"Sandbox", jsonFields[client.Written]()},
		{"Sandbox", append(jsonFields[client.Patch](), "id", "life", "project", "urls", "version", "activity", "pending", "unreachable")},
		{"Port", jsonFields[client.Port]()},
		{"Egress", jsonFields[client.Egress]()},
		{"Verdict", jsonFields[client.Verdict]()},
		{"Activity", jsonFields[client.Activity]()},
		{"Page", jsonFields[client.Page]()},
		{"Statement", jsonFields[client.Statement]()},
		{"Rows", jsonFields[client.Rows]()},
		{"SQLResult", jsonFields[client.SQLResult]()},
		{"Event", jsonFields[client.Event]()},
		{"Event", jsonFields[eventJSON]()},
		{"Usage", jsonFields[usageJSON]()},
		{"Usage", jsonFields[client.Usage]()},
		{"Logs", jsonFields[client.Logs]()},
		{"LogEntry", jsonFields[client.LogEntry]()},
		{"Domain", namesIn(domainSchema)},
		{"Domain", jsonFields[domainJSON]()},
		{"Host", namesIn(hostSchema)},
		{"Host", jsonFields[hostJSON]()},
		{"Project", namesIn(projectSchema)},
		{"Project", jsonFields[projectJSON]()},
		{"Secret", namesIn(secretSchema)},
		{"Secret", jsonFields[secretJSON]()},
		{"Link", jsonFields[linkJSON]()},
		{"NewLink", jsonFields[client.NewLink]()},
		{"LinkRequest", namesIn(newLinkSchema)},
		{"LinkLifetime", namesIn(extendLinkSchema)},
		{"APIKey", jsonFields[client.APIKey]()},
		{"Node", jsonFields[client.Node]()},
		{"NodePatch", jsonFields[client.NodePatch]()},
		{"Removal", jsonFields[client.Removal]()},
		{"Status", jsonFields[client.Status]()},
		{"Service", jsonFields[client.Service]()},
		{"Explanation", jsonFields[client.Explanation]()},
		{"Step", jsonFields[client.Step]()},
		{"Error", jsonFields[client.Error]()},
	} {
		sameNames(t, tc.schema, tc.fields, namesIn(spec().get("components", "schemas", tc.schema, "properties")))
	}

	var codes []string
	for _, code := range spec().get("components", "schemas", "Error", "properties", "code").list("enum") {
		codes = append(codes, code.(string))
	}
	sameNames(t, "error codes", namesIn(statusOf), codes)
}

func TestTheSchemaCheckCanFail(t *testing.T) {
	for _, body := range []string{`{"wake": 1}`, `{"colour": "red"}`, `{"state": "asleep"}`, `{"ports": [{}]}`, `{"ports": [1.5]}`} {
		if conforms(map[string]any(decodeAnswer(t, []byte(body))), spec().get("components", "schemas", "Sandbox"), "") == nil {
			t.Errorf("%s passes for a sandbox", body)
		}
	}
}

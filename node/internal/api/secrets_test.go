package api

import (
	"bytes"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/catalog/secrets"
	"github.com/sandmesh/sandmesh/catalog/vault"
	"github.com/sandmesh/sandmesh/internal/identity"
)

const hush = `{"hosts": ["api.example"], "header": "Authorization", "prefix": "Bearer ", "value": "hush"}`

func TestASecretStaysInItsProjectAndNoAnswerHasItsValue(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		equal(t, n.want(409, "PUT /v1/secrets/api", hush).text("error.code"), client.CodeUpgradeRequired)
		n.withProjects()
		key := n.bearer(client.APIKey{Name: "acme", Project: "acme", Scopes: client.ScopePlace})
		n.want(200, "PUT /v1/secrets/theirs?project=zed", hush)
		n.want(400, "PUT /v1/secrets/api?project=missing", hush)
		for _, a := range []answer{n.want(200, "PUT /v1/secrets/api", hush, key), n.want(200, "GET /v1/secrets/api", "", key), n.want(200, "GET /v1/secrets?project=acme", "")} {
			equal(t, a.at("value")+a.at("secrets.value"), "nullnull")
		}
		if page := n.want(200, "GET /v1/secrets?after=a", "", key).at("secrets"); !strings.Contains(page, `"acme"`) || strings.Contains(page, "theirs") || strings.Contains(page, "hush") {
			t.Errorf("the key lists %s", page)
		}
		equal(t, n.want(200, "GET /v1/secrets?limit=1", "").text("next"), "acme/api")
		n.want(404, "GET /v1/secrets/theirs", "", key)
		n.want(404, "DELETE /v1/secrets/theirs", "", key)
		n.want(403, "DELETE /v1/secrets/theirs?project=zed", "", key)
		n.want(403, "PUT /v1/secrets/theirs?project=zed", hush, key)
		equal(t, n.want(400, "PUT /v1/secrets/api", `{"hosts": ["bad.example"], "header": "Authorization"}`, key).text("error.field"), "value")

		n.want(200, "DELETE /v1/sandboxes/zed-web", "")
		n.want(409, "DELETE /v1/projects/zed", "")
		_, err := n.DeleteSecret(n.ctx, "zed", "theirs")
		check(t, err)
		n.want(200, "DELETE /v1/projects/zed", "")

		var log bytes.Buffer
		n.Audit(&log, false, n.Server).ServeHTTP(httptest.NewRecorder(), httptest.NewRequest(http.MethodPut, "/v1/secrets/api", strings.NewReader(hush)))
		if line := log.String(); !strings.Contains(line, `"status":200`) || !strings.Contains(line, `"secret":"default/api"`) || strings.Contains(line, "hush") {
			t.Errorf("the audit log has %s", line)
		}
	})
}

func TestASecretOutlivesTheVaultsRotationAndIsMarkedUntilItIsSetAgain(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		check(t, n.Store.RaiseLevel(n.ctx))
		equal(t, n.want(200, "PUT /v1/secrets/api", hush).at("exposed"), "null")
		check(t, n.Store.RemoveKey(n.ctx, "edge", identity.NewPrivateKey().Public()))
		n.want(503, "PUT /v1/secrets/api", hush)
		check(t, vault.NewRotator(n.Self, n.Store, n.Log).Reconcile(n.ctx))

		equal(t, n.want(200, "GET /v1/secrets/api", "").at("exposed"), "true")
		secret, err := secrets.Open(n.reader, n.secrets.vault, "default", "api")
		check(t, err)
		equal(t, secret.Value, "hush")
		equal(t, n.want(200, "PUT /v1/secrets/api", hush).at("exposed"), "null")
	})
}

package node

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sandmesh/sandmesh/internal/config"
	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/typed"
	"github.com/sandmesh/sandmesh/node/internal/api"
	"github.com/sandmesh/sandmesh/node/internal/ipc"
	"github.com/sandmesh/sandmesh/node/internal/webhook"
)

// inputs is what the services need of the operator's files, beside the config.
//
// A process reads them once, before it opens anything. So `run --check` and a
// successor meet a bad file before the old process has given anything up, and a
// process that restarts a service does not depend on what has been edited since.
type inputs struct {
	hook          string           // a path
	apiCert       *tls.Certificate // nil until the node service has made one
	webhookSecret []byte
	acmeRoots     []byte // PEM
	egressRoots   []byte // PEM
	eabKey        string // in unpadded base64url
}

// readInputs changes nothing, and reports every error under its config key.
func readInputs(dir datadir.Dir, roles identity.Roles, c *config.Config, services []string) (in inputs, err error) {
	var errs []error
	note := func(key string, err error) {
		if err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", key, err))
		}
	}
	node, edge := slices.Contains(services, ipc.Node), slices.Contains(services, ipc.Edge)
	if node && roles.Has(identity.Worker) && c.Worker.Hook != "" {
		in.hook, err = findHook(dir, c.Worker.Hook)
		note("worker.hook", err)
	}
	if node && c.API.Listen != "" {
		in.apiCert, err = loadAPICert(dir, c.Advertise)
		note("api.listen", err)
	}
	for _, log := range logFiles(dir, c) {
		if slices.Contains(services, log.service) {
			note(log.key, mayAppend(log.path))
		}
	}
	if node && c.Webhook.URL != "" {
		in.webhookSecret, err = readWebhookSecret(dir.Resolve(c.Webhook.SecretFile))
		note("webhook.secret_file", err)
		note("webhook.types", api.CheckEventTypes(c.Webhook.Types))
	}
	if edge && c.ACME.CAFile != "" {
		in.acmeRoots, err = readRoots(dir.Resolve(c.ACME.CAFile))
		note("acme.ca_file", err)
	}
	if edge && c.Egress.CAFile != "" {
		in.egressRoots, err = readRoots(dir.Resolve(c.Egress.CAFile))
		note("egress.ca_file", err)
	}
	if edge && c.ACME.EABKeyFile != "" {
		in.eabKey, err = readEABKey(dir.Resolve(c.ACME.EABKeyFile))
		note("acme.eab_key_file", err)
	}
	return in, errors.Join(errs...)
}

// findHook refuses a hook that cannot run now, rather than at the first idle sandbox.
func findHook(dir datadir.Dir, hook string) (string, error) {
	path, err := exec.LookPath(dir.Resolve(hook))
	if err != nil && !strings.Contains(hook, "/") {
		path, err = exec.LookPath(hook)
	}
	if err != nil {
		return "", fmt.Errorf("%w; name one executable file, without arguments", err)
	}
	return path, nil
}

// A logFile is a file that a service appends to, and the config key that names it.
type logFile struct{ service, key, path string }

// logFiles leaves out the logs that are off, or go to stdout.
func logFiles(dir datadir.Dir, c *config.Config) (files []logFile) {
	add := func(service, key, name string) {
		if name != "" && name != "-" {
			files = append(files, logFile{service, key, dir.Resolve(name)})
		}
	}
	add(ipc.Node, "api.audit_log", c.API.AuditLog)
	add(ipc.Edge, "edge.access_log", c.Edge.AccessLog)
	add(ipc.Egress, "egress.log", c.Egress.Log)
	return files
}

// mayAppend says why a log could not be opened, without making it.
func mayAppend(path string) error {
	info, err := os.Stat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		path = filepath.Dir(path)
	case err != nil:
		return err
	case info.IsDir():
		return fmt.Errorf("%s is a folder: name a file", path)
	}
	if err := unix.Access(path, unix.W_OK); err != nil {
		return fmt.Errorf("cannot write to %s: %w", path, err)
	}
	return nil
}

func readWebhookSecret(path string) ([]byte, error) {
	file, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	return webhook.ParseSecret(string(typed.Text(file)))
}

func readRoots(path string) ([]byte, error) {
	file, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	roots := typed.Text(file)
	if !x509.NewCertPool().AppendCertsFromPEM(roots) {
		return nil, fmt.Errorf("%s holds no PEM certificate", path)
	}
	return roots, nil
}

// readEABKey takes either alphabet of base64, with or without padding, as CAs differ.
func readEABKey(path string) (string, error) {
	file, err := os.ReadFile(path)
	if err != nil {
		return "", err
	}
	key := strings.NewReplacer("+", "-", "/", "_", "=", "").Replace(strings.TrimSpace(string(typed.Text(file))))
	if raw, err := base64.RawURLEncoding.DecodeString(key); err != nil || len(raw) == 0 {
		return "", fmt.Errorf("%s must hold only the HMAC key that the CA gave, in base64", path)
	}
	return key, nil
}

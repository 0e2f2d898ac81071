package main

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"maps"
	"net/url"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/deploy/kube"
	"github.com/sandmesh/sandmesh/internal/typed"
)

type flags struct {
	api, keyFile, caFile string
	kubeconfig, cluster  string
	namespaces, domains  []string
}

func (f *flags) register(cmd *cobra.Command) {
	set := cmd.Flags()
	set.StringVar(&f.api, "api", "", "the `URL` of an edge's or a control node's api.listen")
	set.StringVar(&f.keyFile, "api-key-file", "", "a `FILE` with a key from 'sandmesh apikey create'")
	set.StringVar(&f.caFile, "ca-file", "", "a `FILE` with the mesh's ca.pem (default: the system's roots, and the URL's host name)")
	set.StringSliceVar(&f.namespaces, "namespace", nil, "a namespace to serve, as `NAME[=PROJECT]`; * is all others; may be repeated")
	set.StringSliceVar(&f.domains, "domain", nil, "the domain of the URLs, as `[PROJECT=]DOMAIN`; may be repeated (default: the mesh's first)")
	set.StringVar(&f.cluster, "cluster", "", "the `NAME` that marks this cluster's rows (default: the UID of its namespace kube-system)")
	set.StringVar(&f.kubeconfig, "kubeconfig", "", "a kubeconfig `FILE` (default: as for kubectl, or the pod's service account)")
}

// config returns all that the flags alone say.
func (f *flags) config() (kube.Config, error) {
	c := kube.Config{Cluster: f.cluster, Projects: map[string]string{}, Domains: map[string]string{}}
	if f.cluster != "" && !isName(f.cluster) {
		return c, usagef("--cluster: %q is not a name of a-z, 0-9 and inner hyphens", f.cluster)
	}
	if len(f.namespaces) == 0 {
		return c, usagef("name the namespaces to serve, as in --namespace default")
	}
	for _, entry := range f.namespaces {
		namespace, project, mapped := strings.Cut(strings.TrimSpace(entry), "=")
		if !mapped {
			project = kube.DefaultProject
		}
		switch {
		case namespace != kube.AllNamespaces && !isName(namespace), !isName(project):
			return c, usagef("--namespace: %q is not NAME or NAME=PROJECT", entry)
		case c.Projects[namespace] != "":
			return c, usagef("--namespace: %s is given twice", namespace)
		}
		c.Projects[namespace] = project
	}
	for _, entry := range f.domains {
		project, domain, mapped := strings.Cut(strings.ToLower(strings.TrimSpace(entry)), "=")
		if !mapped {
			project, domain = "", project
		}
		switch {
		case len(validation.IsDNS1123Subdomain(domain)) > 0:
			return c, usagef("--domain: %q is not DOMAIN or PROJECT=DOMAIN", entry)
		case mapped && !slices.Contains(slices.Collect(maps.Values(c.Projects)), project):
			return c, usagef("--domain: no --namespace is in the project %q", project)
		case c.Domains[project] != "":
			return c, usagef("--domain: %s and %s are for the same sandboxes", c.Domains[project], domain)
		}
		c.Domains[project] = domain
	}
	return c, nil
}

func isName(s string) bool { return len(validation.IsDNS1123Label(s)) == 0 }

// mesh returns a client of the node's API.
func (f *flags) mesh() (*client.Client, error) {
	if u, err := url.Parse(f.api); err != nil || u.Scheme != "https" || u.Host == "" {
		return nil, usagef("--api must be a URL such as https://10.0.0.5:7901")
	}
	if f.keyFile == "" {
		return nil, usagef("--api-key-file must name a file with a key from 'sandmesh apikey create'")
	}
	key, err := readText(f.keyFile)
	if err != nil {
		return nil, fmt.Errorf("--api-key-file: %w", err)
	}
	config := client.Config{URL: f.api, Key: key}
	if f.caFile != "" {
		pem, err := readText(f.caFile)
		if err != nil {
			return nil, fmt.Errorf("--ca-file: %w", err)
		}
		config.TLS = &tls.Config{RootCAs: x509.NewCertPool(), ServerName: client.ServerName}
		if !config.TLS.RootCAs.AppendCertsFromPEM([]byte(pem)) {
			return nil, fmt.Errorf("--ca-file: %s holds no certificate", f.caFile)
		}
	}
	return client.New(config), nil
}

func readText(path string) (string, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return "", err
	}
	text := strings.TrimSpace(string(typed.Text(data)))
	if text == "" {
		return "", fmt.Errorf("%s is empty", path)
	}
	return text, nil
}

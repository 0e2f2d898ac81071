//go:build linux

package kubernetes

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

// A podSpec has the fields of the manifests' pods that decide what their programs are told.
type podSpec struct {
	Containers []struct {
		Command, Args []string
		EnvFrom       []struct{ ConfigMapRef struct{ Name string } }
		Env           []struct {
			Name, Value string
			ValueFrom   struct{ FieldRef struct{ FieldPath string } }
		}
		VolumeMounts []struct{ Name, MountPath string }
	}
	Volumes []struct {
		Name   string
		Secret struct{ SecretName string }
	}
}

// run starts the program of a workload such as daemonsets/sandmesh-worker, as a kubelet on that
// node would, but as a plain process. Each volume is a folder. The extra settings win over the manifest's.
func (c *cluster) run(t *testing.T, workload, node string, env []string, args ...string) *rig.Process {
	t.Helper()
	const home = "/api/v1/namespaces/sandmesh/"
	template := c.do(t, "GET /apis/apps/v1/namespaces/sandmesh/"+workload, "").Spec.Template.Spec
	c.do(t, "POST "+home+"pods?dryRun=All", `{"metadata": {"name": "admitted"}, "spec": %s}`, template)
	var spec podSpec
	check(t, json.Unmarshal(template, &spec))
	container := spec.Containers[0]

	var replacements []string
	for _, mount := range container.VolumeMounts {
		folder := filepath.Join("volumes", node, mount.Name)
		check(t, os.MkdirAll(filepath.Join(c.rig.Dir, folder), 0o700))
		replacements = append(replacements, mount.MountPath, filepath.Join(c.rig.Dir, folder))
		for _, volume := range spec.Volumes {
			if volume.Name != mount.Name || volume.Secret.SecretName == "" {
				continue
			}
			for name, value := range c.do(t, "GET "+home+"secrets/"+volume.Secret.SecretName, "").Data {
				c.write(filepath.Join(folder, name), string(must(base64.StdEncoding.DecodeString(value))))
			}
		}
	}
	cmd := exec.Command(filepath.Join(c.rig.Dir, filepath.Base(container.Command[0])))
	cmd.Env = slices.Clone(lazyGC)
	for _, from := range container.EnvFrom {
		for name, value := range c.do(t, "GET "+home+"configmaps/"+from.ConfigMapRef.Name, "").Data {
			cmd.Env = append(cmd.Env, name+"="+value)
		}
	}
	fields := map[string]string{"spec.nodeName": node, "status.hostIP": "127.0.0.1"}
	for _, variable := range container.Env {
		value := strings.NewReplacer(replacements...).Replace(variable.Value) + fields[variable.ValueFrom.FieldRef.FieldPath]
		cmd.Env, replacements = append(cmd.Env, variable.Name+"="+value), append(replacements, "$("+variable.Name+")", value)
	}
	for _, arg := range slices.Concat(container.Command[1:], container.Args) {
		cmd.Args = append(cmd.Args, strings.NewReplacer(replacements...).Replace(arg))
	}
	cmd.Env, cmd.Args = append(cmd.Env, env...), append(cmd.Args, args...)
	return must(c.host.StartCommand(cmd))
}

// serve stands in for the program in a pod. It answers everything as agent-sandbox's runtime answers a command, with its own address.
func serve(t *testing.T, ip string, port int) (stop func()) {
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprintf(w, `{"stdout": %q}`, ip)
	})}
	listener := must(net.Listen("tcp", net.JoinHostPort(ip, strconv.Itoa(port))))
	go server.Serve(listener) //nolint:errcheck // it ends when it is closed
	stop = func() { server.Close() }
	t.Cleanup(stop)
	return stop
}

func podsIn(namespace string) string { return "/api/v1/namespaces/" + namespace + "/pods" }

func podJSON(name, node, metadata string) string {
	return fmt.Sprintf(`{"metadata": {"name": %q, %s}, "spec": {"nodeName": %q, "containers": [{"name": "app", "image": "app"}]}}`, name, metadata, node)
}

// startPod makes a pod that is ready.
func (c *cluster) startPod(t *testing.T, namespace, name, node, ip, metadata string) object {
	t.Helper()
	c.do(t, "POST "+podsIn(namespace), "%s", podJSON(name, node, metadata))
	return c.do(t, "PATCH "+podsIn(namespace)+"/"+name+"/status",
		`{"status": {"phase": "Running", "podIP": %q, "podIPs": [{"ip": %[1]q}], "conditions": [{"type": "Ready", "status": "True"}]}}`, ip)
}

func (c *cluster) deletePod(t *testing.T, namespace, name string) {
	t.Helper()
	c.do(t, "DELETE "+podsIn(namespace)+"/"+name+"?gracePeriodSeconds=0", "")
}

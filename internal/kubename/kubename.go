// Package kubename turns the names of Kubernetes objects into the mesh's. The controller publishes
// under them, and an edge works the same id out of a request's headers, with no table between the two.
//
// A name is the project's prefix, as much of the object's name as fits, and a hash of the namespace and
// the whole name. The hash alone keeps namespaces apart, and whoever has a namespace may choose names to
// attack it. So it has 80 bits, which is more than chance would call for.
//
// Stored rows and users' URLs hold these names: they must never change.
package kubename

import (
	"crypto/sha256"
	"encoding/base32"
	"strings"
)

const (
	maxName   = 57 // of an id, an app or a network
	maxWorker = 63
	hashBytes = 10
	hashChars = hashBytes * 8 / 5

	// MaxPrefix is the longest prefix that leaves room for the hash.
	MaxPrefix = maxName - hashChars
)

// ID returns the id of a Sandbox or a pod.
func ID(prefix, namespace, name string) string { return scoped("id", prefix, namespace, name) }

// App returns the mesh's name for a namespace's app. It differs from the id of an object with that name.
func App(prefix, namespace, name string) string { return scoped("app", prefix, namespace, name) }

// Network returns the mesh's name for a namespace's private network.
func Network(namespace, name string) string { return scoped("network", "", namespace, name) }

func scoped(kind, prefix, namespace, name string) string {
	sum := sha256.Sum256([]byte(kind + "/" + namespace + "/" + name)) // no namespace holds a slash
	hash := strings.ToLower(base32.StdEncoding.EncodeToString(sum[:hashBytes]))

	room := max(0, MaxPrefix-len(prefix)-len("-"))
	start := strings.TrimRight(strings.ReplaceAll(name[:min(len(name), room)], ".", "-"), "-")
	if start == "" {
		return prefix + hash
	}
	return prefix + start + "-" + hash
}

// Worker returns the name under which a Kubernetes node joins the mesh. Clouds name
// their nodes with dots, which a member's name cannot hold. Other names stay as they are.
func Worker(node string) string {
	if len(node) > maxWorker {
		return scoped("node", "", "", node)
	}
	return strings.ReplaceAll(node, ".", "-")
}

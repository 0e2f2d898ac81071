// This program uses a sandbox through agent-sandbox's own Go client, for the tests of sandmesh-kube. It is a
// module of its own, because that client needs all of Kubernetes' API types, which take minutes to compile.
//
// It attaches to a SandboxClaim in the cluster that KUBECONFIG names. Then, for each line on stdin, it has the
// sandbox run that line as a command, and prints one line: the command's output, or the client's error.
package main

import (
	"bufio"
	"context"
	"flag"
	"fmt"
	"log"
	"net"
	"net/http"
	"os"

	"sigs.k8s.io/agent-sandbox/clients/go/sandbox"
)

// bearer adds a token to each request. The client has no option of its own for that.
type bearer struct {
	token string
	next  http.RoundTripper
}

func (b bearer) RoundTrip(r *http.Request) (*http.Response, error) {
	r = r.Clone(r.Context())
	r.Header.Set("Authorization", "Bearer "+b.token)
	return b.next.RoundTrip(r)
}

func main() {
	url := flag.String("url", "", "the router's URL")
	edge := flag.String("edge", "", "the address to dial for that URL")
	token := flag.String("token", "", "the sandbox's token")
	namespace := flag.String("namespace", "default", "the claim's namespace")
	claim := flag.String("claim", "", "the claim's name")
	flag.Parse()

	transport := &http.Transport{DialContext: func(ctx context.Context, network, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, *edge)
	}}
	ctx := context.Background()
	client, err := sandbox.NewClient(ctx, sandbox.Options{APIURL: *url, HTTPTransport: bearer{*token, transport}, WarmPoolName: "unused", Quiet: true})
	if err != nil {
		log.Fatal(err)
	}
	box, err := client.GetSandbox(ctx, *claim, *namespace)
	if err != nil {
		log.Fatal(err)
	}
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		if result, err := box.Run(ctx, lines.Text()); err != nil {
			fmt.Printf("error: %q\n", err)
		} else {
			fmt.Println(result.Stdout)
		}
	}
}

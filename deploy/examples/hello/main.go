// Command hello shows the Go client at its shortest. It serves a page on
// loopback, publishes it as a private sandbox and prints a link that opens it.
// With `sandmesh dev --dir /tmp/mesh` running:
//
//	go run ./deploy/examples/hello /tmp/mesh/sjc-worker
package main

import (
	"context"
	"fmt"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/sandmesh/sandmesh/catalog/client"
)

func main() {
	if len(os.Args) != 2 {
		fmt.Fprintln(os.Stderr, "Usage: hello WORKER_DATA_DIRECTORY")
		os.Exit(2)
	}
	if err := run(client.Local(os.Args[1])); err != nil {
		log.Fatal(err)
	}
}

func run(api *client.Client) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()

	ln, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	defer ln.Close()
	page := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintln(w, "hello through", r.Header.Get("X-Sandmesh-Edge"))
	})
	go http.Serve(ln, page) //nolint:errcheck // it ends when ln is closed

	node, err := api.Status(ctx)
	if err != nil {
		return err
	}
	// The two conditions leave alone a sandbox of this id that someone else wrote.
	row, err := api.Put(ctx, client.Sandbox{
		ID: "hello", Worker: node.Name, Target: "127.0.0.1",
		Ports: []client.Port{{Port: 80, TargetPort: ln.Addr().(*net.TCPAddr).Port}},
	}, client.IfNew())
	if err != nil {
		return fmt.Errorf("publish hello: %w", err)
	}
	link, err := api.CreateLink(ctx, "hello", 80, time.Hour, client.Wait(5*time.Second))
	if err != nil {
		return err
	}
	fmt.Println(link.URL)

	<-ctx.Done()
	_, err = api.Delete(context.Background(), "hello", client.IfMatch(row.Version))
	return err
}

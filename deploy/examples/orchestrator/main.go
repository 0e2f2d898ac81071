// Command orchestrator is a whole orchestrator for one sandbox. It starts a
// command in a network namespace of its own, publishes it, freezes it when it is
// idle and thaws it for the next visitor. Run it as root on a Linux worker:
//
//	orchestrator -id web -port 3000 -idle 30s python3 -m http.server 3000
//
// orchestrator.go is all that concerns sandmesh. Put your own runtime in place of box_linux.go.
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"net/netip"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/sandmesh/sandmesh/catalog/client"
)

func main() {
	var (
		dir     = flag.String("dir", cmp.Or(os.Getenv("SANDMESH_DIR"), "/var/lib/sandmesh"), "the worker's data directory")
		id      = flag.String("id", "web", "the sandbox's id")
		port    = flag.Int("port", 3000, "the port that the command listens on, at every address")
		idle    = flag.Duration("idle", 30*time.Second, "freeze the command after this long without a byte")
		network netip.Prefix
		egress  = new(client.Egress) // which lifts the policy of a row that an earlier run has left
	)
	flag.TextVar(&network, "net", netip.MustParsePrefix("10.99.0.0/30"), "an unused IPv4 /30, within forwarder.networks if that is set")
	flag.Func("egress", `what the command may reach, such as {"default": "deny", "allow": ["pypi.org"]}; -net must be within egress.networks`, func(text string) (err error) {
		egress, err = client.ParseEgress([]byte(text))
		return err
	})
	flag.Usage = func() {
		fmt.Fprintln(os.Stderr, "Usage: orchestrator [flags] COMMAND [ARG]...")
		flag.PrintDefaults()
	}
	flag.Parse()
	if flag.NArg() == 0 || *idle < time.Second || !network.Addr().Is4() || network.Bits() != 30 {
		flag.Usage()
		os.Exit(2)
	}

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, client.Local(*dir), network.Masked(), flag.Args(), client.Sandbox{
		ID:          *id,
		Ports:       []client.Port{{Port: client.PortNumber(*port)}},
		Access:      client.Public,
		IdleTimeout: int64(*idle / time.Second),
		Wake:        true,
		Egress:      egress,
	})
	stop()
	if err != nil && !errors.Is(err, context.Canceled) {
		log.Fatal(err)
	}
}

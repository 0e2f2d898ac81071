// Login is the operator's side of signing in to private sandboxes: a site that knows its users, and signs a JWT for each visit.
//
//	LOGIN_PASSWORD=secret go run ./deploy/examples/login -dir /var/lib/sandmesh -project acme
//
// It makes a key, and writes that and its own URL to the project. Anyone who knows the password is a user.
package main

import (
	"context"
	"flag"
	"log"
	"net/http"
	"os"
	"time"

	"github.com/sandmesh/sandmesh/catalog/client"
)

func main() {
	dir := flag.String("dir", "/var/lib/sandmesh", "the data directory of an edge or a control node")
	project := flag.String("project", "default", "the project whose visitors sign in here")
	listen := flag.String("listen", "localhost:8080", "the address to serve on")
	url := flag.String("url", "http://localhost:8080/login", "this site's page, as visitors reach it")
	flag.Parse()
	password := os.Getenv("LOGIN_PASSWORD")
	if password == "" {
		log.Fatal("set LOGIN_PASSWORD")
	}
	s := newSite(client.Local(*dir), *project, password)
	if err := s.register(context.Background(), *url); err != nil {
		log.Fatal(err)
	}
	log.Printf("visitors of the project %s sign in at %s", *project, *url)
	log.Fatal((&http.Server{Addr: *listen, Handler: s, ReadHeaderTimeout: 10 * time.Second}).ListenAndServe())
}

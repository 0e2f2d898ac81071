package client_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/sandmesh/sandmesh/catalog/client"
)

// Publish a sandbox, and print its URL once every live edge serves it.
func ExampleClient_Put() {
	api := client.Local("/var/lib/sandmesh")
	web, err := api.Put(context.Background(), client.Sandbox{
		ID: "web", Worker: "sjc-worker", Target: "10.8.0.2",
		Ports: []client.Port{{Port: 3000}}, Access: client.Public,
	}, client.Wait(5*time.Second))
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(web.URLs[3000])
}

// Keep a copy of the catalog's ids: list, then follow events from the list's cursor.
func ExampleClient_Events() {
	ctx, api := context.Background(), client.Local("/var/lib/sandmesh")
	for {
		ids := map[string]bool{}
		cursor, err := api.Each(ctx, client.Filter{}, func(s client.Sandbox) error {
			ids[s.ID] = true
			return nil
		})
		if err == nil {
			err = follow(ctx, api, cursor, ids)
		}
		if !client.HasCode(err, client.CodeCursorGone) {
			log.Fatal(err)
		}
	}
}

func follow(ctx context.Context, api *client.Client, cursor string, ids map[string]bool) error {
	events, err := api.Events(ctx, cursor)
	if err != nil {
		return err
	}
	defer events.Close()
	for {
		event, err := events.Next()
		if err != nil {
			return err
		}
		switch event.Type {
		case client.EventPut:
			ids[event.Sandbox] = true
		case client.EventDelete:
			delete(ids, event.Sandbox)
		}
	}
}

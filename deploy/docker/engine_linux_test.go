package docker

import (
	"context"
	"fmt"
	"io"
	"math"
	"net/http"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	moby "github.com/moby/moby/client"

	"github.com/sandmesh/sandmesh/deploy/adapter"
)

// A fakeEngine answers Docker's API without a socket.
type fakeEngine func(path string) io.Reader

func (f fakeEngine) RoundTrip(r *http.Request) (*http.Response, error) {
	return &http.Response{StatusCode: http.StatusOK, Body: io.NopCloser(f(r.URL.Path)), Request: r}, nil
}

func (f fakeEngine) client(t *testing.T) *moby.Client {
	t.Helper()
	api, err := moby.New(moby.WithHTTPClient(&http.Client{Transport: f}), moby.WithAPIVersion("1.44"))
	if err != nil {
		t.Fatal(err)
	}
	return api
}

// Docker gives a restarted container its old address, so a listing does not show that anything has happened.
func TestAContainerCaughtInARestartIsReadAgain(t *testing.T) {
	const common = `"Id": "1", "NetworkSettings": {"Networks": {"bridge": {"IPAddress": "192.0.2.2"}}}`
	const labels = `"Labels": {"sandmesh.ports": "80"}`
	for name, step := range map[string]int{"the engine has yet to see it stop": 0, "it has a new process": 1} {
		pid := math.MaxInt32 // which no process has
		e := &engine{known: map[string]known{}, api: fakeEngine(func(path string) io.Reader {
			if strings.HasSuffix(path, "/containers/json") {
				return strings.NewReader(`[{"Names": ["/web"], "State": "running", ` + labels + `, ` + common + `}]`)
			}
			pid -= step
			return strings.NewReader(fmt.Sprintf(`{"Name": "/web", "State": {"Status": "running", "Pid": %d}, "HostConfig": {}, "Config": {%s}, %s}`, pid, labels, common))
		}).client(t)}
		caught, err := e.Get(t.Context(), adapter.Object{UID: "1"})
		if err != nil || caught.Target != "" || len(caught.Ports) != 1 {
			t.Fatalf("%s: Get = %+v, %v", name, caught, err)
		}
		if listed, err := e.List(t.Context()); err != nil || len(listed) != 1 || listed[0].Ports != nil {
			t.Errorf("%s: List repeats what Get found: %+v, %v", name, listed, err)
		}
	}
}

func TestContainersAreListedOnceMoreAfterAnEvent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		stream, send := io.Pipe()
		defer send.Close()
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		var surveys atomic.Int32
		go watch(ctx, fakeEngine(func(string) io.Reader { return stream }).client(t), func() { surveys.Add(1) })
		wantTwo := func(after string) {
			t.Helper()
			synctest.Wait()
			atOnce := surveys.Swap(0)
			time.Sleep(time.Minute)
			if later := surveys.Swap(0); atOnce != 1 || later != 1 {
				t.Errorf("after %s: %d surveys at once, and %d later", after, atOnce, later)
			}
		}
		wantTwo("connecting")
		fmt.Fprintln(send, `{"Type": "container", "Action": "exec_start"}`)
		fmt.Fprintln(send, `{"Type": "container", "Action": "pause"}`)
		wantTwo("a pause")
	})
}

func TestAnEngineHasOneAdapter(t *testing.T) {
	owner := fmt.Sprint(t.Name(), os.Getpid())
	for range 2 {
		lock, err := lockOwner(t.Context(), owner)
		if err != nil {
			t.Fatal(err)
		}
		if _, err := lockOwner(t.Context(), owner); !strings.Contains(fmt.Sprint(err), "stop it first") {
			t.Errorf("a second adapter got %v", err)
		}
		lock.Close()
	}
}

package tunnel

import (
	"os"
	"testing"

	"github.com/sandmesh/sandmesh/internal/testenv"
)

// A port in TIME_WAIT is lost for a minute, at the edge or at the worker.
func TestAnAppWithoutKeepAliveUsesUpNoPort(t *testing.T) {
	if !testenv.Isolated(t) {
		return
	}
	for setting, value := range map[string]string{"ip_local_port_range": "40000 40199", "tcp_tw_reuse": "0"} {
		if err := os.WriteFile("/proc/sys/net/ipv4/"+setting, []byte(value), 0); err != nil {
			t.Fatal(err)
		}
	}
	h := onLoopback(t)
	closer, neighbour := h.publish("closer", answersOnce), h.publish("neighbour", echoes)
	for range 600 {
		h.request(closer).Finish()
	}
	h.request(neighbour).Close()
}

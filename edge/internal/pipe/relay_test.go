package pipe

import (
	"bytes"
	"io"
	"net"
	"net/netip"
	"testing"
	"testing/synctest"

	"github.com/sandmesh/sandmesh/edge/internal/budget"
)

func TestARelayIsChargedOnlyWhileItHoldsBytesAndLessWhenMemoryIsShort(t *testing.T) {
	for memory, stalled := range map[int64]int{1 << 30: 2 * len(Buffer{}), 256 << 10: 2 * recordSize} {
		synctest.Test(t, func(t *testing.T) {
			b, hold := budget.New(budget.Config{Memory: memory}), new(budget.Holder)
			b.Open(hold, netip.Addr{}, 0, budget.EvictFunc(func() { t.Error("the relay was evicted") }))
			defer hold.Close()
			wantCharged := func(when string, want int) {
				t.Helper()
				synctest.Wait()
				if b.Used(budget.Memory) != int64(want) {
					t.Errorf("%s, %d of %d bytes are charged, want %d", when, b.Used(budget.Memory), memory, want)
				}
			}
			client, near := net.Pipe()
			far, app := net.Pipe()
			defer client.Close()
			defer app.Close()
			go func() { _, _, _ = Relay(Wrap(near), Wrap(far), hold) }() // ends with the connections
			wantCharged("while it is silent", 0)

			sent := bytes.Repeat([]byte("0123456789"), 50_000)
			go func() { _, _ = app.Write(sent) }() // the read shows a failure
			wantCharged("while the client does not read", stalled)
			got := make([]byte, len(sent))
			if _, err := io.ReadFull(client, got); err != nil || !bytes.Equal(got, sent) {
				t.Errorf("the bytes did not arrive as they were sent: %v", err)
			}
			wantCharged("afterwards", 0)
		})
	}
}

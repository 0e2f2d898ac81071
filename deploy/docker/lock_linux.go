package docker

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net"
	"syscall"
)

// lockOwner refuses a second adapter for one worker and engine. With other flags, the two would rewrite each other's rows without end.
// The lock is an abstract socket, since adapters share the host's network, but neither a user nor a folder that they may write.
func lockOwner(ctx context.Context, owner string) (io.Closer, error) {
	lock, err := new(net.ListenConfig).ListenPacket(ctx, "unixgram", fmt.Sprintf("@sandmesh-docker-%x", sha256.Sum256([]byte(owner))))
	if errors.Is(err, syscall.EADDRINUSE) {
		return nil, errors.New("another `sandmesh docker` serves this worker and engine, perhaps the unit sandmesh-docker: stop it first")
	}
	return lock, err
}

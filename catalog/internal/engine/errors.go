package engine

import (
	"errors"
	"fmt"

	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
)

// The errors that callers tell apart, with errors.Is.
var (
	ErrNotReady = errors.New("this node has not finished its first sync; see sandmesh status")
	ErrLocked   = errors.New("another program holds the catalog's write lock; end its transaction")
	ErrBusy     = errors.New("too many writes are waiting; try again")
	ErrDiskFull = errors.New("the catalog's disk is full; free some space")
	ErrTooLarge = errors.New("too large")
	ErrCursor   = errors.New("the cursor is not in this node's feed; list again")
	ErrDamaged  = errors.New("the catalog file is lost or corrupt; a restart refills it from the peers")
	ErrClosed   = errors.New("the catalog is closed")
)

// StorageError names the faults of the file and the disk. Any other error stays as it is.
func StorageError(err error) error {
	e, ok := errors.AsType[*sqlite.Error](err)
	switch {
	case !ok:
		return err
	case e.Locked():
		return ErrLocked
	case e.Full():
		return ErrDiskFull
	case e.Corrupt():
		return fmt.Errorf("%w (%s)", ErrDamaged, e.Message)
	}
	return err
}

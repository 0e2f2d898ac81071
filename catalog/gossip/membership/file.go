package membership

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"

	"github.com/sandmesh/sandmesh/internal/durable"
)

const peersVersion = 1

type peersRecord struct {
	Version int              `json:"version"`
	Peers   []netip.AddrPort `json:"peers"`
}

func readPeers(path string) ([]netip.AddrPort, error) {
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	var record peersRecord
	if err := json.Unmarshal(text, &record); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	if record.Version != peersVersion {
		return nil, fmt.Errorf("%s has format %d and this build reads %d", path, record.Version, peersVersion)
	}
	return record.Peers, nil
}

func writePeers(path string, peers []netip.AddrPort) error {
	text, err := json.Marshal(peersRecord{peersVersion, peers})
	if err != nil {
		return err
	}
	return durable.WriteFile(path, text, 0o644)
}

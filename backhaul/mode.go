package backhaul

import (
	"errors"
	"fmt"

	"github.com/sandmesh/sandmesh/backhaul/internal/wg"
)

// A Mode says what carries the tunnels. All that speak WireGuard interoperate.
type Mode string

// The values of backhaul.mode.
const (
	Auto     Mode = "auto"     // Kernel, else Tun
	Kernel   Mode = "kernel"   // the kernel's WireGuard
	Tun      Mode = "tun"      // wireguard-go on a persistent TUN device
	Netstack Mode = "netstack" // wireguard-go with its own TCP stack: no root, but one process only
	Direct   Mode = "direct"   // no WireGuard: for a private network that is trusted
)

// Detect returns the mode that [Auto] would take in this process, or says what is missing.
func Detect() (Mode, error) {
	errKernel := wg.CheckKernel()
	if errKernel == nil {
		return Kernel, nil
	}
	errTun := wg.CheckTun()
	if errTun == nil {
		return Tun, nil
	}
	if !errors.Is(errKernel, errTun) {
		errTun = fmt.Errorf("%w; and %w", errKernel, errTun)
	}
	return "", fmt.Errorf(`no WireGuard device is possible: %w; backhaul.mode = "netstack" needs none`, errTun)
}

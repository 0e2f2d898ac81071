package capture

import (
	"encoding/binary"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// answerARP has the host answer for every address on a bridge, as on a private VLAN (RFC 3069). A connection to a neighbour then
// comes to the service and is refused with a reason, where it would wait for ARP to give up.
//
// These are the bridge's proxy_arp_pvlan and proxy_delay. They are set by netlink, since /proc/sys is read-only to the service.
func answerARP(bridge int) error {
	const (
		proxyARPPrivateVLAN   = 25    // IPV4_DEVCONF_PROXY_ARP_PVLAN
		cacheName, parameters = 1, 6  // NDTA_NAME and NDTA_PARMS
		device, proxyDelay    = 1, 13 // NDTPA_IFINDEX and NDTPA_PROXY_DELAY
	)
	link := nl.NewIfInfomsg(unix.AF_UNSPEC)
	link.Index = int32(bridge)
	settings := nl.NewRtAttr(unix.IFLA_AF_SPEC, nil)
	settings.AddRtAttr(unix.AF_INET, nil).AddRtAttr(unix.IFLA_INET_CONF, nil).AddRtAttr(proxyARPPrivateVLAN, native(1))
	if err := request(unix.RTM_SETLINK, link, settings); err != nil {
		return err
	}
	noDelay := nl.NewRtAttr(parameters, nil)
	noDelay.AddRtAttr(device, native(uint32(bridge)))
	noDelay.AddRtAttr(proxyDelay, binary.NativeEndian.AppendUint64(nil, 0))
	header := &nl.RtGenMsg{RtGenmsg: unix.RtGenmsg{Family: unix.AF_INET}} // padded, it is a struct ndtmsg
	return request(unix.RTM_SETNEIGHTBL, header, nl.NewRtAttr(cacheName, nl.ZeroTerminated("arp_cache")), noDelay)
}

func request(kind int, parts ...nl.NetlinkRequestData) error {
	r := nl.NewNetlinkRequest(kind, unix.NLM_F_ACK)
	for _, part := range parts {
		r.AddData(part)
	}
	_, err := r.Execute(unix.NETLINK_ROUTE, 0)
	return err
}

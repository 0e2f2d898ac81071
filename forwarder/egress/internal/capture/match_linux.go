package capture

import (
	"encoding/binary"
	"net"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// A term is a part of a rule: a match, a load into a register, or an action. This file
// names the terms as nft(8) does, so that rules_linux.go reads like a ruleset.
type term = []expr.Any

// Two registers of 16 bytes lie side by side, so that a device's name and an address make one key.
const (
	first  = 1
	second = 2
)

// A family is IPv4 or IPv6.
type family struct {
	suffix       string // of its sets' names
	nfproto      byte
	etherType    uint16
	size         uint32 // of an address
	saddr, daddr uint32 // offsets in the header
	icmp, echo   byte
	key          nftables.SetDatatype
}

var (
	ipv4     = family{"4", unix.NFPROTO_IPV4, unix.ETH_P_IP, 4, 12, 16, unix.IPPROTO_ICMP, 8, nftables.TypeIPAddr}
	ipv6     = family{"6", unix.NFPROTO_IPV6, unix.ETH_P_IPV6, 16, 8, 24, unix.IPPROTO_ICMPV6, 128, nftables.TypeIP6Addr}
	families = []family{ipv4, ipv6}
)

func familyOf(addr netip.Addr) family {
	if addr.Is4() {
		return ipv4
	}
	return ipv6
}

// A field is where an address lies in a packet of some kind.
type field struct {
	family
	kind   term // matches the packets that have it
	base   expr.PayloadBase
	offset uint32
}

func (f family) is() term { return metaIs(expr.MetaKeyNFPROTO, []byte{f.nfproto}) }

func (f family) source() field { return field{f, f.is(), expr.PayloadBaseNetworkHeader, f.saddr} }

func (f family) destination() field { return field{f, f.is(), expr.PayloadBaseNetworkHeader, f.daddr} }

func (f family) icmpType(kind byte) term {
	return slices.Concat(l4proto(f.icmp), term{&expr.Payload{DestRegister: first, Base: expr.PayloadBaseTransportHeader, Len: 1}, equals([]byte{kind})})
}

// inFrame is the field as a bridge sees it.
func (f field) inFrame() field {
	f.kind = etherType(f.etherType)
	return f
}

// The addresses that ARP and neighbour discovery claim for their sender.
func arpSender() field {
	return field{ipv4, etherType(unix.ETH_P_ARP), expr.PayloadBaseNetworkHeader, 14}
}

func advertisedTarget() field {
	return field{ipv6, slices.Concat(etherType(unix.ETH_P_IPV6), ipv6.icmpType(neighbourAdvertisement)), expr.PayloadBaseTransportHeader, 8}
}

const (
	routerSolicitation     = 133
	neighbourSolicitation  = 135
	neighbourAdvertisement = 136
)

func (f field) load(register uint32) term {
	return term{&expr.Payload{DestRegister: register, Base: f.base, Offset: f.offset, Len: f.size}}
}

func (f field) within(network netip.Prefix) term {
	mask := net.CIDRMask(network.Bits(), network.Addr().BitLen())
	return slices.Concat(f.kind, f.load(first), term{masked(mask), equals(network.Masked().Addr().AsSlice())})
}

func (f field) in(set string) term {
	return slices.Concat(f.kind, f.load(first), term{&expr.Lookup{SourceRegister: first, SetName: set + f.suffix}})
}

func (f field) notIn(set string) term {
	return slices.Concat(f.kind, f.load(first), term{&expr.Lookup{SourceRegister: first, SetName: set + f.suffix, Invert: true}})
}

// boundTo matches if the name of a packet's device, with this address, is in the bindings; or, with want false, is not.
func (f field) boundTo(device expr.MetaKey, want bool) term {
	return slices.Concat(f.kind, term{&expr.Meta{Key: device, Register: first}}, f.load(second),
		term{&expr.Lookup{SourceRegister: first, SetName: bindings + f.suffix, Invert: !want}})
}

// fromOtherMAC matches if a frame's source, with this address, is not among the senders.
func (f field) fromOtherMAC() term {
	const macSize = 6
	return slices.Concat(f.kind, term{&expr.Payload{DestRegister: first, Base: expr.PayloadBaseLLHeader, Offset: macSize, Len: macSize}},
		f.load(unix.NFT_REG32_02), term{&expr.Lookup{SourceRegister: first, SetName: senders + f.suffix, Invert: true}})
}

func (f field) vmap(set string) term {
	return slices.Concat(f.kind, f.load(first),
		term{&expr.Lookup{SourceRegister: first, SetName: set + f.suffix, IsDestRegSet: true, DestRegister: unix.NFT_REG_VERDICT}})
}

// markFlow gives a packet's flow the mark that goes with this address.
func (f field) markFlow() term {
	return slices.Concat(f.kind, f.load(first), term{
		&expr.Lookup{SourceRegister: first, SetName: flowMarks + f.suffix, IsDestRegSet: true, DestRegister: first},
		&expr.Ct{Key: expr.CtKeyMARK, Register: first, SourceRegister: true},
	})
}

// ownsFlow matches if a packet's flow has the mark that goes with this address now.
func (f field) ownsFlow() term {
	const start = unix.NFT_REG32_00
	return slices.Concat(f.kind, f.load(start), term{
		&expr.Ct{Key: expr.CtKeyMARK, Register: start + f.size/4},
		&expr.Lookup{SourceRegister: start, SetName: ownFlows + f.suffix},
	})
}

// update keeps a counter or a limit for each value of the field. It matches as that does.
func (f field) update(set string, each expr.Any) term {
	return slices.Concat(f.kind, f.load(first),
		term{&expr.Dynset{SrcRegKey: first, SetName: set + f.suffix, Operation: unix.NFT_DYNSET_OP_UPDATE, Exprs: term{each}}})
}

func rateOver(perSecond uint64, burst uint32) expr.Any {
	return &expr.Limit{Type: expr.LimitTypePkts, Rate: perSecond, Unit: expr.LimitTimeSecond, Burst: burst, Over: true}
}

func rateWithin(perSecond uint64, burst uint32) expr.Any {
	return &expr.Limit{Type: expr.LimitTypePkts, Rate: perSecond, Unit: expr.LimitTimeSecond, Burst: burst}
}

// addTo puts the field's value in a set. It ends the rule if that is full.
func (f field) addTo(set string) term {
	return slices.Concat(f.kind, f.load(first), term{&expr.Dynset{SrcRegKey: first, SetName: set + f.suffix, Operation: unix.NFT_DYNSET_OP_ADD}})
}

// addFlowTo is [field.addTo] for the source, the destination and its port.
func (f family) addFlowTo(set string) term {
	const start = unix.NFT_REG32_00
	words := f.size / 4
	return slices.Concat(f.source().load(start), f.destination().load(start+words), term{
		&expr.Payload{DestRegister: start + 2*words, Base: expr.PayloadBaseTransportHeader, Offset: 2, Len: 2},
		&expr.Dynset{SrcRegKey: start, SetName: set + f.suffix, Operation: unix.NFT_DYNSET_OP_ADD},
	})
}

func equals(value []byte) expr.Any { return &expr.Cmp{Op: expr.CmpOpEq, Register: first, Data: value} }

func differs(value []byte) expr.Any {
	return &expr.Cmp{Op: expr.CmpOpNeq, Register: first, Data: value}
}

func masked(mask []byte) expr.Any {
	return &expr.Bitwise{SourceRegister: first, DestRegister: first, Len: uint32(len(mask)), Mask: mask, Xor: make([]byte, len(mask))}
}

func native(n uint32) []byte { return binary.NativeEndian.AppendUint32(nil, n) }

func bigEndian(n uint16) []byte { return binary.BigEndian.AppendUint16(nil, n) }

func ifname(name string) []byte {
	padded := make([]byte, unix.IFNAMSIZ)
	copy(padded, name)
	return padded
}

func metaIs(key expr.MetaKey, value []byte) term {
	return term{&expr.Meta{Key: key, Register: first}, equals(value)}
}

func metaIsNot(key expr.MetaKey, value []byte) term {
	return term{&expr.Meta{Key: key, Register: first}, differs(value)}
}

func metaIn(key expr.MetaKey, set string) term {
	return term{&expr.Meta{Key: key, Register: first}, &expr.Lookup{SourceRegister: first, SetName: set}}
}

func etherType(kind uint16) term { return metaIs(expr.MetaKeyPROTOCOL, bigEndian(kind)) }

func l4proto(protocol byte) term { return metaIs(expr.MetaKeyL4PROTO, []byte{protocol}) }

func iifkind(kind string) term {
	const key = 26 // NFT_META_IIFKIND
	return metaIs(key, ifname(kind))
}

func sport(port uint16) term { return portAt(0, port) }

func dport(port uint16) term { return portAt(2, port) }

func portAt(offset uint32, port uint16) term {
	return term{&expr.Payload{DestRegister: first, Base: expr.PayloadBaseTransportHeader, Offset: offset, Len: 2}, equals(bigEndian(port))}
}

func ctHas(key expr.CtKey, bit uint32) term {
	return term{&expr.Ct{Key: key, Register: first}, masked(native(bit)), differs(native(0))}
}

// The bits of a connection's status.
const (
	statusConfirmed = 1 << 3
	statusDNAT      = 1 << 5
)

var (
	tcp = l4proto(unix.IPPROTO_TCP)
	udp = l4proto(unix.IPPROTO_UDP)

	fromLoopback = metaIs(expr.MetaKeyIIF, native(1))
	isReply      = term{&expr.Ct{Key: expr.CtKeyDIRECTION, Register: first}, equals([]byte{1})}
	isInvalid    = ctHas(expr.CtKeySTATE, expr.CtStateBitINVALID)
	isRelated    = ctHas(expr.CtKeySTATE, expr.CtStateBitRELATED)
	isTranslated = ctHas(expr.CtKeySTATUS, statusDNAT)
	// opensFlow differs from the state "new", which lasts until a flow is answered.
	opensFlow = term{&expr.Ct{Key: expr.CtKeySTATUS, Register: first}, masked(native(statusConfirmed)), equals(native(0))}

	noReversePath = term{&expr.Fib{Register: first, FlagSADDR: true, FlagIIF: true, ResultOIF: true}, equals(native(0))}
	toThisHost    = term{&expr.Fib{Register: first, FlagDADDR: true, ResultADDRTYPE: true}, equals(native(unix.RTN_LOCAL))}

	accept          = term{&expr.Verdict{Kind: expr.VerdictAccept}}
	drop            = term{&expr.Verdict{Kind: expr.VerdictDrop}}
	goBack          = term{&expr.Verdict{Kind: expr.VerdictReturn}}
	sendReset       = term{&expr.Reject{Type: unix.NFT_REJECT_TCP_RST}}
	sendUnreachable = term{&expr.Reject{Type: unix.NFT_REJECT_ICMPX_UNREACH, Code: unix.NFT_REJECT_ICMPX_PORT_UNREACH}}
)

func goTo(chain string) term { return term{&expr.Verdict{Kind: expr.VerdictGoto, Chain: chain}} }

func count(reason string) term {
	return term{&expr.Objref{Type: unix.NFT_OBJECT_COUNTER, Name: reason}}
}

func redirect(port uint16) term {
	return term{&expr.Immediate{Register: first, Data: bigEndian(port)}, &expr.Redir{RegisterProtoMin: first}}
}

func lacksMark(bit uint32) term {
	return term{&expr.Meta{Key: expr.MetaKeyMARK, Register: first}, masked(native(bit)), equals(native(0))}
}

// setMark gives the bits in mask the given value, and leaves the others.
func setMark(mask, value uint32) term {
	return term{
		&expr.Meta{Key: expr.MetaKeyMARK, Register: first},
		&expr.Bitwise{SourceRegister: first, DestRegister: first, Len: 4, Mask: native(^mask), Xor: native(value)},
		&expr.Meta{Key: expr.MetaKeyMARK, Register: first, SourceRegister: true},
	}
}

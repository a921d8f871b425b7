package egress

import (
	"net"
	"net/netip"
	"slices"

	"abadge-sandbox/internal/egress/rule"
)

// guard says whether a name may lead to addr. A literal address in a rule and
// an entry in [network] hosts are the operator's own word, and never come here.
func guard(addr netip.Addr, exact bool) error {
	own, err := net.InterfaceAddrs()
	if err != nil {
		return err
	}
	return judgeAddress(addr, exact, own)
}

func judgeAddress(addr netip.Addr, exact bool, own []net.Addr) error {
	addr = addr.Unmap().WithZone("")
	if within(addr, "64:ff9b::/96") { // NAT64 delivers to the last four bytes
		addr = netip.AddrFrom4([4]byte(addr.AsSlice()[12:]))
	}
	isOwn := slices.ContainsFunc(own, func(a net.Addr) bool {
		network, ok := a.(*net.IPNet)
		return ok && network.IP.Equal(addr.AsSlice())
	})
	// The single addresses are clouds' metadata services outside link-local space.
	if isOwn || !addr.IsGlobalUnicast() || within(addr, "0.0.0.0/8", "::/96",
		"100.100.100.200/32", "168.63.129.16/32", "192.0.0.192/32", "fd00:ec2::/32", "fd20:ce::254/128") {
		return rule.Refusal("the name leads to a loopback, link-local or metadata address or to this host, which needs an entry in [network] hosts")
	}
	if !exact && (addr.IsPrivate() || within(addr,
		"100.64.0.0/10", "192.0.0.0/24", "198.18.0.0/15", "240.0.0.0/4", "64:ff9b:1::/48", "2001::/32", "2002::/16", "fec0::/10")) {
		return rule.Refusal("the name leads to a private address, which needs a rule with the exact name")
	}
	return nil
}

func within(addr netip.Addr, prefixes ...string) bool {
	return slices.ContainsFunc(prefixes, func(p string) bool { return netip.MustParsePrefix(p).Contains(addr) })
}

package egress

import (
	"net"
	"net/netip"
	"strings"
	"sync"

	"golang.org/x/net/dns/dnsmessage"
)

// maxNames bounds what a command can make the keeper remember under a wildcard.
const maxNames = 1 << 14

// names gives each host of a run its own loopback address, so that the address
// that a connection arrives at tells which host it is meant for.
type names struct {
	mu     sync.Mutex
	byHost map[string]netip.Addr
	byAddr map[netip.Addr]string
	last   netip.Addr
}

func newNames() *names {
	return &names{byHost: map[string]netip.Addr{}, byAddr: map[netip.Addr]string{}, last: netip.AddrFrom4([4]byte{127, 64, 0, 0})}
}

// address returns host's address, assigning one if need be. A literal address
// stands for itself, so literals must be assigned before names.
func (n *names) address(host string) (netip.Addr, bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if addr, ok := n.byHost[host]; ok {
		return addr, true
	}
	if len(n.byHost) >= maxNames {
		return netip.Addr{}, false
	}
	addr, err := netip.ParseAddr(host)
	if host == "localhost" && n.byAddr[localhost()] == "" {
		// Clients do not ask where localhost is.
		addr, err = localhost(), nil
	}
	if err != nil {
		for n.last = n.last.Next(); n.byAddr[n.last] != ""; {
			n.last = n.last.Next()
		}
		addr = n.last
	}
	n.byHost[host], n.byAddr[addr] = addr, host
	return addr, true
}

func localhost() netip.Addr { return netip.AddrFrom4([4]byte{127, 0, 0, 1}) }

func (n *names) host(addr netip.Addr) string {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.byAddr[addr]
}

// serveDNS answers queries from resolve alone, until conn is closed. No query
// is ever passed on, since a name can carry data.
func serveDNS(conn net.PacketConn, resolve func(name string) (netip.Addr, bool)) {
	buf := make([]byte, 1500)
	for {
		n, from, err := conn.ReadFrom(buf)
		if err != nil {
			return
		}
		if reply := answer(buf[:n], resolve); reply != nil {
			_, _ = conn.WriteTo(reply, from)
		}
	}
}

func answer(query []byte, resolve func(name string) (netip.Addr, bool)) []byte {
	var parser dnsmessage.Parser
	header, err := parser.Start(query)
	if err != nil || header.Response {
		return nil
	}
	question, err := parser.Question()
	if err != nil {
		return nil
	}
	reply := dnsmessage.Message{
		Header:    dnsmessage.Header{ID: header.ID, Response: true, Authoritative: true, RecursionDesired: header.RecursionDesired, RecursionAvailable: true},
		Questions: []dnsmessage.Question{question},
	}
	if addr, ok := resolve(strings.TrimSuffix(question.Name.String(), ".")); !ok {
		reply.RCode = dnsmessage.RCodeNameError
	} else if question.Type == dnsmessage.TypeA {
		reply.Answers = []dnsmessage.Resource{{
			Header: dnsmessage.ResourceHeader{Name: question.Name, Class: dnsmessage.ClassINET, TTL: 3600},
			Body:   &dnsmessage.AResource{A: addr.As4()},
		}}
	}
	packed, _ := reply.Pack()
	return packed
}

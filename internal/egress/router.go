package egress

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"abadge-sandbox/internal/broker"
	"abadge-sandbox/internal/egress/rule"
)

const (
	// Resolver is the UDP address of a sandbox's name server.
	Resolver = "127.0.0.53:53"

	linger = 500 * time.Millisecond

	maxListeners    = 200
	maxHostsPerPort = 16  // more share one listener
	maxConnections  = 256 // at once in a run; more wait
	maxRefusedNames = 100 // recorded in a run
)

// A Protocol is a broker that serves the grant with this index in the run's set.
type Protocol struct {
	Grant  int
	Broker broker.Broker
}

// Config is the network of one run.
type Config struct {
	Set       rule.Set
	Protocols []Protocol
	// Web serves a connection that the set wants judged request by request.
	Web    func(ctx context.Context, conn net.Conn, dest rule.Dest)
	Dialer *Dialer
	Audit  func(broker.Event) error
}

// A Router serves the listeners of one run.
type Router struct {
	config Config
	routes []route
	dests  []rule.Dest
	names  *names
	hosts  strings.Builder
	listen []string

	refused []string // touched by the name server alone
}

type route struct {
	dest rule.Dest
	Protocol
}

// NewRouter assigns the addresses of a run.
func NewRouter(config Config) (*Router, error) {
	r := &Router{config: config, names: newNames(), dests: config.Set.Dests()}
	for _, p := range config.Protocols {
		for _, text := range p.Broker.Setup().Destinations {
			dest, err := rule.ParseDest(text)
			if err != nil {
				return nil, err
			}
			if slices.ContainsFunc(r.routes, func(o route) bool { return o.dest == dest && o.Broker != p.Broker }) {
				return nil, fmt.Errorf("two credentials of this run are brokered to %s: use them in separate runs", dest)
			}
			r.routes = append(r.routes, route{dest, p})
			r.dests = append(r.dests, dest)
		}
	}
	r.dests = slices.DeleteFunc(r.dests, func(d rule.Dest) bool { return r.handler(d) == nil })
	r.assign()
	if len(r.listen) > maxListeners {
		return nil, fmt.Errorf("the run needs more than the limit of %d listening addresses", maxListeners)
	}
	return r, nil
}

func (r *Router) assign() {
	weight := map[uint16]int{}
	for _, d := range r.dests {
		if _, err := netip.ParseAddr(d.Host); err == nil {
			r.names.address(d.Host)
		}
		if weight[d.Port]++; d.Wild() {
			weight[d.Port] += maxHostsPerPort
		}
	}
	for _, d := range r.dests {
		addr := netip.IPv4Unspecified()
		if !d.Wild() {
			addr, _ = r.names.address(d.Host)
			if addr.String() != d.Host {
				fmt.Fprintf(&r.hosts, "%s %s\n", addr, d.Host)
			}
		}
		if weight[d.Port] > maxHostsPerPort {
			addr = netip.IPv4Unspecified()
		}
		r.listen = append(r.listen, netip.AddrPortFrom(addr, d.Port).String())
	}
	slices.Sort(r.listen)
	r.listen = slices.Compact(r.listen)
}

// Listen returns the TCP addresses to listen on inside the sandbox.
func (r *Router) Listen() []string { return r.listen }

// Hosts returns the lines to add to the sandbox's /etc/hosts.
func (r *Router) Hosts() string { return r.hosts.String() }

// Opaque reports whether the command may meet an upstream's own certificate.
func (r *Router) Opaque() bool {
	return slices.ContainsFunc(r.dests, func(d rule.Dest) bool { return r.config.Set.Reach(d) == rule.Opaque })
}

// handler returns what serves dest, or nil. An exact name wins over a wildcard,
// and then a protocol broker over the rules.
func (r *Router) handler(dest rule.Dest) func(context.Context, net.Conn) {
	set := r.config.Set
	i := slices.IndexFunc(r.routes, func(o route) bool { return o.dest == dest })
	if i < 0 && !set.Exact(dest) {
		i = slices.IndexFunc(r.routes, func(o route) bool { return o.dest.Covers(dest) })
	}
	if i >= 0 {
		// Other grants cannot judge a broker's protocol. Each must allow it all.
		for j, g := range set.Grants {
			if !set.Separate && j != r.routes[i].Grant && g.Reach(dest) != rule.Opaque {
				return nil
			}
		}
		return func(ctx context.Context, conn net.Conn) { r.routes[i].Broker.Serve(ctx, conn, dest.String()) }
	}
	switch set.Reach(dest) {
	case rule.Closed:
		return nil
	case rule.Opaque:
		return func(ctx context.Context, conn net.Conn) { r.splice(ctx, conn, dest) }
	}
	return func(ctx context.Context, conn net.Conn) { r.config.Web(ctx, conn, dest) }
}

// Serve serves the sockets made for Listen and Resolver until ctx is done. Call
// finish once the command has ended: it closes them, and returns when every
// connection has ended.
func (r *Router) Serve(ctx context.Context, listeners []Listener, resolver net.PacketConn) (finish func()) {
	ctx, cancel := context.WithCancel(ctx)
	var all sync.WaitGroup
	slots := make(chan struct{}, maxConnections)
	all.Go(func() { serveDNS(resolver, r.resolve) })
	for _, l := range listeners {
		all.Go(func() {
			for ctx.Err() == nil {
				conn, err := l.Accept()
				if errors.Is(err, net.ErrClosed) {
					return
				}
				if err != nil { // out of descriptors, for now
					time.Sleep(20 * time.Millisecond)
					continue
				}
				slots <- struct{}{}
				all.Go(func() {
					defer func() { <-slots }()
					r.serveConn(ctx, conn)
				})
			}
		})
	}
	return func() {
		// As on a real network, what a command sent just before it ended arrives.
		defer time.AfterFunc(linger, cancel).Stop()
		defer cancel()
		resolver.Close()
		for _, l := range listeners {
			for ctx.Err() == nil && hasBacklog(l) {
				time.Sleep(time.Millisecond)
			}
			l.Close()
		}
		all.Wait()
	}
}

// A Listener is a *net.TCPListener.
type Listener interface {
	net.Listener
	syscall.Conn
}

func hasBacklog(l Listener) (waiting bool) {
	if raw, err := l.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
			waiting = ready != 0
		})
	}
	return waiting
}

func (r *Router) serveConn(ctx context.Context, conn net.Conn) {
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	local, _ := netip.ParseAddrPort(conn.LocalAddr().String())
	dest := rule.Dest{Host: r.names.host(local.Addr()), Port: local.Port()}
	defer func() {
		// Hostile bytes that trip one parser must not end every agent's runs.
		if recover() != nil {
			_ = r.config.Audit(broker.Event{Protocol: "tcp", Dest: dest.String(), Action: "connect", Refused: "the broker failed"})
		}
	}()
	if serve := r.handler(dest); serve != nil && dest.Host != "" {
		serve(ctx, conn)
		return
	}
	if dest.Host == "" {
		dest.Host = local.Addr().String()
	}
	_ = r.config.Audit(broker.Event{Protocol: "tcp", Dest: dest.String(), Action: "connect", Refused: "no rule names this host and port"})
}

func (r *Router) resolve(asked string) (netip.Addr, bool) {
	if name, ok := rule.Name(asked); ok && slices.ContainsFunc(r.dests, func(d rule.Dest) bool {
		return d.Covers(rule.Dest{Host: name, Port: d.Port})
	}) {
		return r.names.address(name)
	}
	if len(r.refused) < maxRefusedNames && !slices.Contains(r.refused, asked) {
		r.refused = append(r.refused, asked)
		_ = r.config.Audit(broker.Event{Protocol: "dns", Dest: asked, Refused: "no rule names this host"})
	}
	return netip.Addr{}, false
}

func (r *Router) splice(ctx context.Context, conn net.Conn, dest rule.Dest) {
	event := broker.Event{Protocol: "tcp", Dest: dest.String(), Action: "connect"}
	if r.config.Audit(event) != nil {
		return
	}
	upstream, err := r.config.Dialer.Dial(ctx, Target{Dest: dest, Exact: r.config.Set.Exact(dest)})
	if err != nil {
		if refusal, ok := errors.AsType[rule.Refusal](err); ok {
			event.Refused = string(refusal)
			_ = r.config.Audit(event)
		}
		return
	}
	defer upstream.Close()
	defer context.AfterFunc(ctx, func() { upstream.Close() })()
	pass := func(to, from net.Conn) {
		if _, err := io.Copy(to, from); err != nil {
			to.Close()
		}
		_ = closeWrite(to)
	}
	var sending sync.WaitGroup
	sending.Go(func() { pass(upstream, conn) })
	pass(conn, upstream)
	sending.Wait()
}

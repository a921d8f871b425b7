// Package broker is the interface between the keeper and the protocols that it
// speaks on a sandbox's behalf. A broker gives the sandbox a stand-in, ends the
// sandbox's connections itself, and uses the real credential only on
// connections of its own to an upstream that has proved who it is.
package broker

import (
	"context"
	"crypto/tls"
	"net"

	"abadge-sandbox/internal/secret"
)

// A Broker serves one grant for the life of one run.
type Broker interface {
	// Setup says what the sandbox needs so that stock clients work unmodified.
	Setup() Setup
	// Serve handles one connection that the sandbox made to dest, a host:port
	// that matches one of Setup's destinations. It closes conn, and returns
	// promptly once ctx is done.
	Serve(ctx context.Context, conn net.Conn, dest string)
}

// Setup is a broker's part of a sandbox. It holds stand-ins, never a value.
type Setup struct {
	Destinations []string          // host:port; a host may start with "*."
	Env          map[string]string // variables
	Files        map[string]string // contents by path, under /etc or "~/"
}

// Host is what the keeper lends a broker.
type Host struct {
	// Fields are the granted item's values. They are wiped when the run ends.
	Fields secret.Fields
	// StandIn is the random text that the sandbox holds for this item.
	StandIn string
	// Dial connects to an upstream host:port through the address guard.
	Dial func(ctx context.Context, dest string) (net.Conn, error)
	// TLS returns the client settings that verify the upstream named host.
	TLS func(host string) *tls.Config
	// Certificate returns a certificate for host that only sandboxes trust.
	Certificate func(host string) (*tls.Certificate, error)
	// Audit records an event durably. If it fails, the action must not happen.
	Audit func(Event) error
}

// Event is one thing that a command asked a broker to do. It holds no value,
// stand-in or query string.
type Event struct {
	Protocol string // such as "http" or "ssh"
	Dest     string // host:port
	Action   string // such as "GET /user" or a remote command
	Refused  string // why not; empty if allowed
	// Raw is what Action was made from, if that could break up a value which the
	// command put there. It is searched, and never recorded.
	Raw string
	// Item names the item whose value goes with the action, or the first of
	// them. The keeper fills it in for a broker that has only one.
	Item string
}

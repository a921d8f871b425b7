// Package ssh brokers SSH. The sandbox gets a key that only this run's keeper
// accepts. The keeper ends that connection and makes its own, as a listed user
// to a listed host whose key it knows, and relays sessions and nothing else.
package ssh

import (
	"context"
	"crypto/ed25519"
	"encoding/pem"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/crypto/ssh"
	"golang.org/x/crypto/ssh/knownhosts"

	"abadge-sandbox/internal/broker"
	"abadge-sandbox/internal/policy/protocol"
)

const (
	loginTimeout = 30 * time.Second
	// hangUpTime is how long the host gets to hear that the client has gone.
	hangUpTime = 250 * time.Millisecond
	// maxSessions bounds memory: each session may buffer 2 MiB each way.
	maxSessions = 64
)

// A Broker serves one ssh grant for one run.
type Broker struct {
	rules      *protocol.SSH
	knownHosts []byte
	host       broker.Host
	signer     func() (ssh.Signer, error) // on first use: a passphrase takes long to check
	sessions   chan struct{}

	hostKey    ssh.Signer // what the keeper shows the sandbox
	standIn    ssh.PublicKey
	standInPEM []byte
}

// New returns a broker for an ssh_key or login item. knownHosts is the content
// of the file that the grant names.
func New(rules *protocol.SSH, knownHosts []byte, host broker.Host) (*Broker, error) {
	if len(host.Fields["private_key"].Reveal())+len(host.Fields["password"].Reveal()) == 0 {
		return nil, errors.New("an ssh grant needs an item with the field private_key or password")
	}
	b := &Broker{rules: rules, knownHosts: knownHosts, host: host, sessions: make(chan struct{}, maxSessions)}
	b.signer = sync.OnceValues(func() (ssh.Signer, error) { return parseSigner(host.Fields) })

	_, hostKey, err := ed25519.GenerateKey(nil)
	if err != nil {
		return nil, err
	}
	if b.hostKey, err = ssh.NewSignerFromKey(hostKey); err != nil {
		return nil, err
	}
	public, private, err := ed25519.GenerateKey(nil)
	if err != nil {
		return nil, err
	}
	block, err := ssh.MarshalPrivateKey(private, "stand-in")
	if err != nil {
		return nil, err
	}
	b.standInPEM = pem.EncodeToMemory(block)
	b.standIn, err = ssh.NewPublicKey(public)
	return b, err
}

// Setup makes "ssh HOST" work: a host's first listed user and port are its defaults.
func (b *Broker) Setup() broker.Setup {
	dests := b.rules.Destinations()
	// A name of its own, since a run may have several ssh grants.
	wire := b.standIn.Marshal()
	identity := fmt.Sprintf("~/.ssh/standin-%x", wire[len(wire)-4:])
	var config strings.Builder
	for _, a := range b.rules.Accounts {
		host, port, _ := net.SplitHostPort(a.Dest)
		fmt.Fprintf(&config, "Host %s\n\tUser %s\n\tPort %s\n\tIdentityFile %s\n", host, a.User, port, identity)
	}
	return broker.Setup{
		Destinations: dests,
		Files: map[string]string{
			identity:                   string(b.standInPEM),
			"/etc/ssh/ssh_config":      config.String(),
			"/etc/ssh/ssh_known_hosts": knownhosts.Line(dests, b.hostKey.PublicKey()) + "\n",
		},
	}
}

// Serve implements broker.Broker.
func (b *Broker) Serve(ctx context.Context, conn net.Conn, dest string) {
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()

	var upstream *ssh.Client
	var last string // a client tries each of its keys, and needs to be told only once
	// A banner is the only text that a client shows when it cannot log in.
	refuse := func(a account, why error) error {
		if last == why.Error() {
			return why
		}
		last = why.Error()
		return &ssh.BannerError{Err: why, Message: b.host.Refuse(a.event("login"), why) + "\n"}
	}
	config := &ssh.ServerConfig{
		PublicKeyCallback: func(meta ssh.ConnMetadata, key ssh.PublicKey) (*ssh.Permissions, error) {
			a := account{User: meta.User(), Dest: dest}
			if !slices.Contains(b.rules.Accounts, protocol.Account(a)) {
				return nil, refuse(a, fmt.Errorf("the grant does not list this user for %s", dest))
			}
			if !holds([]ssh.PublicKey{b.standIn}, key) {
				return nil, refuse(a, errors.New("the key is not this run's stand-in"))
			}
			return nil, nil
		},
		VerifiedPublicKeyCallback: func(meta ssh.ConnMetadata, _ ssh.PublicKey, _ *ssh.Permissions, _ string) (*ssh.Permissions, error) {
			a := account{User: meta.User(), Dest: dest}
			err := b.host.Allow(a.event("login"))
			if err == nil {
				upstream, err = b.login(ctx, a)
			}
			if err != nil {
				return nil, refuse(a, err)
			}
			return nil, nil
		},
	}
	config.AddHostKey(b.hostKey)
	_ = conn.SetDeadline(time.Now().Add(2 * loginTimeout))
	client, channels, requests, err := ssh.NewServerConn(conn, config)
	if upstream != nil {
		defer upstream.Close()
	}
	if err != nil {
		return
	}
	_ = conn.SetDeadline(time.Time{})
	// A host that has stalled keeps relay from noticing that conn is closed.
	defer context.AfterFunc(ctx, func() { hangUp(upstream) })()
	b.relay(account{User: client.User(), Dest: dest}, channels, requests, upstream)
}

var errForwarding = errors.New("forwarding is never allowed")

// relay serves a client that has logged in, until it has gone.
func (b *Broker) relay(a account, channels <-chan ssh.NewChannel, requests <-chan *ssh.Request, upstream *ssh.Client) {
	masker := b.host.Masker("private_key", "passphrase", "password")
	defer masker.Wipe()
	var wg sync.WaitGroup
	wg.Go(func() {
		for req := range requests {
			if strings.Contains(req.Type, "forward") {
				b.host.Refuse(a.event("remote forwarding"), errForwarding)
			}
			_ = req.Reply(false, nil)
		}
	})
	for channel := range channels {
		if channel.ChannelType() != "session" {
			_ = channel.Reject(ssh.Prohibited, b.host.Refuse(a.event("local forwarding"), errForwarding))
			continue
		}
		select {
		case b.sessions <- struct{}{}:
			wg.Go(func() {
				(&session{Broker: b, account: a, masker: masker}).serve(channel, upstream)
				<-b.sessions
			})
		default:
			_ = channel.Reject(ssh.ResourceShortage, fmt.Sprintf("%sa run may have %d sessions at once", broker.Prefix, maxSessions))
		}
	}
	defer hangUp(upstream).Stop()
	wg.Wait()
}

func hangUp(upstream *ssh.Client) *time.Timer {
	return time.AfterFunc(hangUpTime, func() { upstream.Close() })
}

type account protocol.Account

func (a account) event(action string) broker.Event {
	// The user is the client's text until it has been found in the list.
	return broker.Event{Protocol: "ssh", Dest: a.Dest, Action: fmt.Sprintf("%.64s: %s", a.User, action)}
}

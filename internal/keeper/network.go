package keeper

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"maps"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"abadge-sandbox/internal/broker"
	httpbroker "abadge-sandbox/internal/broker/http"
	"abadge-sandbox/internal/egress"
	"abadge-sandbox/internal/egress/rule"
	"abadge-sandbox/internal/item"
	"abadge-sandbox/internal/link"
	"abadge-sandbox/internal/mask"
	"abadge-sandbox/internal/ns"
	"abadge-sandbox/internal/policy"
	"abadge-sandbox/internal/secret"
	"abadge-sandbox/internal/wire"
)

const javaStore = "/etc/ssl/certs/java/cacerts"

// A network is the keeper's side of one run's connections.
type network struct {
	router  *egress.Router
	traffic *traffic
	echoes  lazyMasker // the brokered values
	files   []ns.File
	holds   []hold // on client certificates
}

// connect prepares the network of an admitted call, and adds to its variables.
func (k *Keeper) connect(c *call, a *admission) error {
	for _, s := range a.secrets {
		if a.Grant(s.Use).Level == policy.Brokered {
			s.standIn = httpbroker.NewStandIn()
		}
	}
	n := &network{traffic: k.newTraffic(a)}
	a.network = n
	set, dialer := a.Set(), egress.NewDialer(c.policy.Network.Hosts)
	config := egress.Config{Set: set, Dialer: dialer, Audit: n.traffic.record}
	var ca *egress.CA
	var err error
	if slices.ContainsFunc(a.Grants, func(g *policy.Grant) bool { return len(g.Dests) > 0 }) {
		if ca, err = k.authority(); err == nil {
			err = k.addBrokers(c, a, n, ca, &config)
		}
	}
	if err != nil {
		return err
	}
	if n.router, err = egress.NewRouter(config); err != nil {
		return wire.Invalid("%v", err)
	}
	if len(n.router.Listen()) == 0 {
		return nil
	}
	n.files = append(n.files,
		ns.File{Path: "/etc/hosts", Data: []byte(n.router.Hosts()), Append: true},
		// Clients take tens of milliseconds to load the host's CAs, so those stay
		// only where a command can meet an upstream's own certificate.
		ns.File{Path: ns.CABundle, Data: []byte("\n" + ca.PEM()), Append: n.router.Opaque()},
		ns.File{Path: javaStore, Data: ca.JavaStore()})
	for _, name := range []string{"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"} {
		if _, set := a.Env[name]; !set {
			a.Env[name] = ns.CABundle
		}
	}
	return nil
}

// addBrokers lends the values of brokered grants to the brokers. This is the one
// place where a value is handed to code that sends it over a network.
func (k *Keeper) addBrokers(c *call, a *admission, n *network, ca *egress.CA, config *egress.Config) error {
	common, err := k.readCAs(c.policy.Network.CAFiles...)
	if err != nil {
		return err
	}
	web := httpbroker.Config{
		Set: config.Set, Masker: n.echoes.get, Certificate: ca.Certificate, Audit: config.Audit,
		Dial: func(ctx context.Context, dest rule.Dest, https bool) (net.Conn, error) {
			return config.Dialer.Dial(ctx, egress.Target{Dest: dest, Exact: config.Set.Exact(dest), HTTPS: https})
		},
	}
	fixed := maps.Clone(a.Env)
	for i, g := range a.Grants {
		held, err := k.trustFor(c, g, common, n)
		if err != nil {
			return err
		}
		for _, s := range a.secrets {
			if s.Grant != g.Name || g.Level != policy.Brokered {
				continue
			}
			if !g.WholeItem {
				held.Credentials = append(held.Credentials, httpbroker.Credential{Item: s.Item.String(), StandIn: s.standIn, Value: s.fields[s.Field]})
				n.echoes.values = append(n.echoes.values, s.fields[s.Field])
			}
			b, err := k.protocolBroker(g, brokerHost(g, s, held, ca, config))
			if err == nil && b != nil {
				config.Protocols = append(config.Protocols, egress.Protocol{Grant: i, Broker: b})
				err = n.addSetup(b.Setup(), a.Env, fixed)
			}
			if err != nil {
				return err
			}
		}
		web.Grants = append(web.Grants, held)
	}
	config.Web = httpbroker.New(web).Serve
	return nil
}

func brokerHost(g *policy.Grant, s *wanted, held httpbroker.Grant, ca *egress.CA, config *egress.Config) broker.Host {
	return broker.Host{
		Fields: s.fields, StandIn: s.standIn, Certificate: ca.Certificate,
		Audit: func(e broker.Event) error {
			e.Item = s.Item.String()
			return config.Audit(e)
		},
		TLS: func(host string) *tls.Config {
			trust := &tls.Config{ServerName: host, RootCAs: held.Roots()}
			if held.ClientCert != nil {
				trust.Certificates = []tls.Certificate{*held.ClientCert}
			}
			return trust
		},
		Dial: func(ctx context.Context, text string) (net.Conn, error) {
			dest, err := rule.ParseDest(text)
			if err != nil {
				return nil, err
			}
			// Only under a wildcard does the command choose the name.
			exact := slices.Contains(g.Dests, dest) || !slices.ContainsFunc(g.Dests, func(d rule.Dest) bool { return d.Covers(dest) })
			return config.Dialer.Dial(ctx, egress.Target{Dest: dest, Exact: exact})
		},
	}
}

// addSetup adds a broker's variables to env, except those that the policy fixed.
func (n *network) addSetup(setup broker.Setup, env, fixed map[string]string) error {
	for name, value := range setup.Env {
		if _, ok := fixed[name]; ok {
			continue
		}
		if other, ok := env[name]; ok && other != value {
			return wire.Invalid("two brokered secrets need the variable %s", name).WithHint("use them in separate calls")
		}
		env[name] = value
	}
	for path, text := range setup.Files {
		if rest, ok := strings.CutPrefix(path, "~/"); ok {
			path = filepath.Join(policy.Home, rest)
		}
		n.files = append(n.files, ns.File{Path: path, Data: []byte(text), Append: true})
	}
	return nil
}

// trustFor returns whom g trusts and what it presents.
func (k *Keeper) trustFor(c *call, g *policy.Grant, common [][]byte, n *network) (held httpbroker.Grant, err error) {
	held.Roots = egress.Roots(true, common...)
	if held.PublicRoots = held.Roots; g.CAFile != "" {
		own, err := k.readCAs(g.CAFile)
		if err != nil {
			return held, err
		}
		held.Roots, held.PublicRoots = egress.Roots(false, own...), egress.Roots(true, slices.Concat(common, own)...)
	}
	if g.ClientCert == (item.Ref{}) {
		return held, nil
	}
	f, err := k.lookUp(c.policy, g.ClientCert)
	if err != nil {
		return held, err
	}
	fields, err := k.fetch(c, f)
	if err != nil {
		return held, err
	}
	defer fields.Wipe()
	// A file or variable has one field, with both in it.
	both := slices.Concat(fields["cert"].Reveal(), []byte("\n"), fields["chain"].Reveal(), []byte("\n"),
		fields["key"].Reveal(), fields["value"].Reveal())
	defer clear(both)
	cert, err := tls.X509KeyPair(both, both)
	if err != nil {
		return held, wire.Refuse(wire.FieldNotFound, "the client_cert of the grant %q is no PEM certificate with its unencrypted key", g.Name).
			WithGrant(g.Name).WithHint("ask the operator to store it with the fields cert and key")
	}
	held.ClientCert, n.holds = &cert, append(n.holds, newHold(g, f))
	return held, nil
}

func (k *Keeper) readCAs(names ...string) (files [][]byte, err error) {
	for _, name := range names {
		file, err := k.readSource(name)
		// Windows editors start a file with a byte order mark, which PEM does not allow.
		pem := bytes.TrimPrefix(file.Reveal(), []byte("\ufeff"))
		if err == nil && !bytes.Contains(pem, []byte("-----BEGIN CERTIFICATE-----")) {
			err = errors.New("it holds no PEM certificate")
		}
		if err != nil {
			k.log.Warn("cannot read a CA file", "key", name, "error", err)
			return nil, wire.Refuse(wire.SourceUnavailable, "the file of %s cannot be read, or holds no PEM certificate", name).
				WithHint("ask the operator to check it")
		}
		files = append(files, pem)
	}
	return files, nil
}

// addTo has init write n's files and make its listeners.
func (n *network) addTo(command *ns.Command) {
	command.Files = append(command.Files, n.files...)
	command.Listen = []ns.Address{{Network: "udp", Address: egress.Resolver}}
	for _, address := range n.router.Listen() {
		command.Listen = append(command.Listen, ns.Address{Network: "tcp", Address: address})
	}
}

// serve takes the sockets of addTo. After finish, nothing uses a value any more.
// If a socket cannot be served it is closed, which the command sees as refused.
func (n *network) serve(ctx context.Context, sockets []*os.File) (finish func()) {
	defer link.Close(sockets)
	resolver, err := net.FilePacketConn(sockets[0])
	if err != nil {
		return func() {}
	}
	var listeners []egress.Listener
	for _, socket := range sockets[1:] {
		l, _ := net.FileListener(socket)
		if tcp, ok := l.(*net.TCPListener); ok {
			listeners = append(listeners, tcp)
		}
	}
	stop := n.router.Serve(ctx, listeners, resolver)
	return func() {
		stop()
		n.echoes.wipe()
		n.traffic.exposed.wipe()
	}
}

// A lazyMasker keeps the cost of a masker off the runs that never need it.
type lazyMasker struct {
	values []secret.Value
	once   sync.Once
	masker *mask.Masker
}

func (l *lazyMasker) get() *mask.Masker {
	l.once.Do(func() {
		// A host name or the name of a header loses its case on the way.
		lower := make([]secret.Value, len(l.values))
		for i, v := range l.values {
			lower[i] = secret.New(bytes.ToLower(v.Reveal()))
			defer lower[i].Wipe()
		}
		l.masker = mask.New(slices.Concat(l.values, lower)...)
	})
	return l.masker
}

func (l *lazyMasker) wipe() {
	if l.masker != nil {
		l.masker.Wipe()
	}
}

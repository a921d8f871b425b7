// Package postgres brokers PostgreSQL. The sandbox logs in to the keeper with a
// stand-in password. The keeper logs in to the server over verified TLS, with
// SCRAM and nothing weaker, to a listed database, and then relays the session.
package postgres

import (
	"context"
	"crypto/subtle"
	"crypto/tls"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"strings"
	"sync"
	"time"
	"unicode"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"

	"abadge-sandbox/internal/broker"
	"abadge-sandbox/internal/policy/protocol"
)

const (
	loginTimeout = 30 * time.Second
	maxPassword  = 1 << 10

	codeRefused  = "28000" // invalid_authorization_specification
	codePassword = "28P01" // invalid_password
	codeUpstream = "08001" // sqlclient_unable_to_establish_sqlconnection
)

// A Broker serves one postgres grant for one run.
type Broker struct {
	*protocol.Postgres
	host broker.Host
	user string

	mu       sync.Mutex
	sessions map[string]*pgconn.PgConn // by the cancellation key that the client was given
}

// New returns a broker for a login item.
func New(rules *protocol.Postgres, host broker.Host) (*Broker, error) {
	user := string(host.Fields["username"].TrimLine().Reveal())
	if user == "" || strings.ContainsFunc(user, unicode.IsControl) || len(host.Fields["password"].Reveal()) == 0 {
		return nil, errors.New("a postgres grant needs an item with the fields username and password")
	}
	return &Broker{Postgres: rules, host: host, user: user, sessions: map[string]*pgconn.PgConn{}}, nil
}

// Setup makes a bare "psql" open the first listed database.
func (b *Broker) Setup() broker.Setup {
	return broker.Setup{
		Destinations: b.Destinations(),
		Env: map[string]string{
			"PGHOST":     b.Name,
			"PGPORT":     b.Port,
			"PGDATABASE": b.Databases[0],
			"PGUSER":     b.user,
			"PGPASSWORD": b.host.StandIn,
			// This leg never leaves the host, and with "prefer" libpq would try
			// every refused login twice. A client that asks for TLS still gets it.
			"PGSSLMODE":     "disable",
			"PGSSLROOTCERT": broker.CABundle,
		},
	}
}

// Serve implements broker.Broker.
func (b *Broker) Serve(ctx context.Context, conn net.Conn, _ string) {
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	_ = conn.SetDeadline(time.Now().Add(2 * loginTimeout))

	// A client may ask for each kind of encryption before it starts.
	client := conn
	for range 3 {
		// A new reader each time drops what was sent ahead of the TLS handshake.
		backend := pgproto3.NewBackend(client, client)
		message, err := backend.ReceiveStartupMessage()
		if err != nil {
			return
		}
		switch m := message.(type) {
		case *pgproto3.GSSEncRequest:
			_, _ = client.Write([]byte{'N'})
		case *pgproto3.SSLRequest:
			_, _ = client.Write([]byte{'S'})
			client = tls.Server(conn, &tls.Config{GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) {
				return b.host.Certificate(b.Name)
			}})
			defer client.Close()
		case *pgproto3.CancelRequest:
			b.cancel(ctx, m)
			return
		case *pgproto3.StartupMessage:
			b.open(ctx, client, backend, m)
			return
		}
	}
}

// open decides a login and, if it is allowed, relays the session.
func (b *Broker) open(ctx context.Context, client net.Conn, backend *pgproto3.Backend, startup *pgproto3.StartupMessage) {
	user, database := startup.Parameters["user"], startup.Parameters["database"]
	if database == "" {
		database = user
	}
	event := b.event(fmt.Sprintf("%.64s: connect %.64s", user, database))
	refuse := func(code string, why error) {
		backend.Send(&pgproto3.ErrorResponse{Severity: "FATAL", SeverityUnlocalized: "FATAL", Code: code, Message: b.host.Refuse(event, why)})
		_ = backend.Flush()
	}
	settings, extensions, err := sortParameters(startup.Parameters)
	switch {
	case err != nil:
	case user != b.user:
		err = fmt.Errorf("the grant logs in only as %q", b.user)
	case !slices.Contains(b.Databases, database):
		err = fmt.Errorf("the grant does not list this database, only %s", strings.Join(b.Databases, ", "))
	}
	if err != nil {
		refuse(codeRefused, err)
		return
	}

	if startup.ProtocolVersion != pgproto3.ProtocolVersion30 || len(extensions) > 0 {
		// Despite the field's name, servers send the whole version.
		backend.Send(&pgproto3.NegotiateProtocolVersion{NewestMinorProtocol: pgproto3.ProtocolVersion30, UnrecognizedOptions: extensions})
	}
	backend.Send(&pgproto3.AuthenticationCleartextPassword{})
	backend.SetMaxBodyLen(maxPassword)
	if backend.Flush() != nil {
		return
	}
	message, _ := backend.Receive()
	password, ok := message.(*pgproto3.PasswordMessage)
	if !ok {
		return
	}
	if subtle.ConstantTimeCompare([]byte(password.Password), []byte(b.host.StandIn)) != 1 {
		refuse(codePassword, errors.New("the password is not this run's stand-in, which is in PGPASSWORD"))
		return
	}
	if err := b.host.Allow(event); err != nil {
		refuse(codeRefused, err)
		return
	}

	masker := b.host.Masker("password")
	defer masker.Wipe()
	server, state, err := b.login(ctx, database, settings)
	if err != nil {
		code, why := explain(err)
		refuse(code, fmt.Errorf("cannot log in to %s: %s", b.Dest, masker.Mask([]byte(why))))
		return
	}
	defer state.Conn.Close()
	key := b.register(server)
	defer b.unregister(key)

	backend.Send(&pgproto3.AuthenticationOk{})
	for _, name := range slices.Sorted(maps.Keys(state.ParameterStatuses)) {
		backend.Send(&pgproto3.ParameterStatus{Name: name, Value: string(masker.Mask([]byte(state.ParameterStatuses[name])))})
	}
	backend.Send(&pgproto3.BackendKeyData{ProcessID: state.PID, SecretKey: []byte(key)})
	backend.Send(&pgproto3.ReadyForQuery{TxStatus: state.TxStatus})
	if backend.Flush() == nil {
		_ = client.SetDeadline(time.Time{})
		relay(ctx, client, server, masker)
	}
}

// sortParameters returns the session settings to pass on, and the protocol
// extensions to decline.
func sortParameters(parameters map[string]string) (settings map[string]string, extensions []string, err error) {
	settings = map[string]string{}
	for name, value := range parameters {
		// Some servers that speak this protocol ignore the case of names.
		switch lower := strings.ToLower(name); {
		case lower == "user" || lower == "database":
		case name == "":
			// It ends the list. PgBouncer would miss the database, and open the user's.
			return nil, nil, errors.New("a startup parameter has no name")
		case lower == "replication":
			// A physical stream or base backup holds every database.
			return nil, nil, errors.New("replication connections are never allowed")
		case strings.HasPrefix(lower, "_pq_."):
			extensions = append(extensions, name)
		default:
			settings[name] = value
		}
	}
	return settings, extensions, nil
}

func (b *Broker) event(action string) broker.Event {
	return broker.Event{Protocol: "postgres", Dest: b.Dest, Action: action}
}

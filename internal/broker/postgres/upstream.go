package postgres

import (
	"bufio"
	"context"
	"crypto/rand"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"

	"abadge-sandbox/internal/mask"
)

const (
	// A server that has not closed this long after the client left is still at work.
	idleTime   = 100 * time.Millisecond
	cancelTime = 500 * time.Millisecond

	// maxLoginMessage bounds what the library allocates on the word of a header.
	maxLoginMessage = 1 << 20
)

// fixed names every setting that the library would otherwise take from the
// daemon's environment or home directory. login fills in the real ones.
const fixed = `host=server port=5432 user=user password=password connect_timeout=0 ` +
	`sslmode=disable sslrootcert='' sslcertmode=allow sslnegotiation=postgres target_session_attrs=any ` +
	`min_protocol_version=3.0 max_protocol_version=3.0 channel_binding=prefer require_auth=scram-sha-256`

// login makes the keeper's own connection, and takes it over from the library.
// Of the PgConn only Conn and CancelRequest may still be used.
func (b *Broker) login(ctx context.Context, database string, settings map[string]string) (*pgconn.PgConn, *pgconn.HijackedConn, error) {
	config, err := pgconn.ParseConfig(fixed)
	if err != nil {
		return nil, nil, errors.New("the daemon's environment has a PG variable that cannot be used")
	}
	config.User, config.Password = b.user, string(b.host.Fields["password"].TrimLine().Reveal())
	config.Database, config.RuntimeParams, config.MaxProtocolMessageBodyLen = database, settings, maxLoginMessage
	if config.TLSConfig = b.host.TLS(b.Name); config.TLSConfig == nil {
		return nil, nil, errors.New("no TLS settings") // nil would mean plain text
	}
	config.LookupFunc = func(_ context.Context, host string) ([]string, error) { return []string{host}, nil }
	config.DialFunc = func(ctx context.Context, _, _ string) (net.Conn, error) { return b.host.Dial(ctx, b.Dest) }

	ctx, cancel := context.WithTimeout(ctx, loginTimeout)
	defer cancel()
	server, err := pgconn.ConnectConfig(ctx, config)
	if err != nil {
		return nil, nil, err
	}
	var state *pgconn.HijackedConn
	if err = server.SyncConn(ctx); err == nil {
		state, err = server.Hijack()
	}
	if err != nil {
		server.Conn().Close()
	}
	return server, state, err
}

// explain gives the SQLSTATE and the cause of a failed login.
func explain(err error) (code, why string) {
	if refusal, ok := errors.AsType[*pgconn.PgError](err); ok {
		return refusal.Code, refusal.Message
	}
	if bad, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return codeUpstream, "its certificate is not trusted: " + bad.Err.Error()
	}
	// The library starts with the made-up address in fixed.
	why = err.Error()
	if _, cause, ok := strings.Cut(why, "(server): "); ok {
		why = cause
	}
	return codeUpstream, why
}

// register returns a key with which only this run can cancel server's queries.
func (b *Broker) register(server *pgconn.PgConn) string {
	b.mu.Lock()
	defer b.mu.Unlock()
	for {
		key := make([]byte, 4)
		rand.Read(key)
		if b.sessions[string(key)] == nil {
			b.sessions[string(key)] = server
			return string(key)
		}
	}
}

func (b *Broker) unregister(key string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.sessions, key)
}

func (b *Broker) cancel(ctx context.Context, request *pgproto3.CancelRequest) {
	b.mu.Lock()
	server := b.sessions[string(request.SecretKey)]
	b.mu.Unlock()
	if server != nil && server.PID() == request.ProcessID && b.host.Allow(b.event(b.user+": cancel")) == nil {
		ctx, cancel := context.WithTimeout(ctx, loginTimeout)
		defer cancel()
		_ = server.CancelRequest(ctx) // The protocol has no answer to give.
	}
}

// relay joins client and server until either has gone.
func relay(ctx context.Context, client net.Conn, server *pgconn.PgConn, masker *mask.Masker) {
	conn := server.Conn().(*tls.Conn)
	serverGone, clientGone := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(serverGone)
		copyMessages(client, conn, masker)
		// If it was the client that failed, the server may still be at work.
		_, _ = io.Copy(io.Discard, conn)
	}()
	go func() {
		defer close(clientGone)
		_, _ = io.Copy(conn, client)
		_ = conn.CloseWrite()
	}()
	select {
	case <-serverGone:
	case <-clientGone:
	case <-ctx.Done():
	}
	select {
	case <-serverGone:
	case <-time.After(idleTime):
		// A server does not look at its connection while it runs a query.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cancelTime)
		_ = server.CancelRequest(ctx)
		cancel()
	}
	conn.NetConn().Close()
	client.Close()
	<-serverGone
	<-clientGone
}

// copyMessages masks what the server sends. No value spans two messages, so
// nothing is held back once the server has paused after a whole one.
func copyMessages(to io.Writer, from io.Reader, masker *mask.Masker) {
	const headerSize = 5 // a type, and a length that counts itself
	r, w := bufio.NewReaderSize(from, 32<<10), masker.Writer(to)
	rest := 0 // of the current message
	for {
		if rest == 0 && r.Buffered() < headerSize {
			if w.Close() != nil {
				return
			}
			w = masker.Writer(to)
		}
		need := 1
		if rest == 0 {
			need = headerSize
		}
		if _, err := r.Peek(need); err != nil {
			return
		}
		// Take every message that has arrived, to mask and write them at once.
		data, _ := r.Peek(r.Buffered())
		for rest+headerSize <= len(data) {
			rest += 1 + int(binary.BigEndian.Uint32(data[rest+1:]))
		}
		n := min(rest, len(data))
		if _, err := w.Write(data[:n]); err != nil {
			return
		}
		_, _ = r.Discard(n)
		rest -= n
	}
}

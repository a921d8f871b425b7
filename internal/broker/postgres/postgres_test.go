package postgres

import (
	"bytes"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/url"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"

	"abadge-sandbox/internal/broker"
	"abadge-sandbox/internal/broker/brokertest"
	"abadge-sandbox/internal/mask"
	"abadge-sandbox/internal/policy/protocol"
	"abadge-sandbox/internal/secret"
)

const host = "localhost"

type run struct {
	*brokertest.Keeper
	env    map[string]string
	home   string
	revoke func()
	broker *Broker
}

func start(t testing.TB, upstream string, ca *brokertest.CA, user, password string, databases ...string) *run {
	l := brokertest.Listen(t)
	rules, err := protocol.PostgresConfig{Host: host + ":" + brokertest.Port(l.Addr().String()), Databases: databases}.Compile()
	brokertest.Check(t, err)
	r := &run{home: t.TempDir()}
	r.Keeper = brokertest.NewKeeper(t, upstream, ca, map[string]string{"username": user, "password": password})
	b, err := New(rules, r.Host)
	brokertest.Check(t, err)
	r.revoke = brokertest.Accept(t, l, func(ctx context.Context, conn net.Conn) { b.Serve(ctx, conn, rules.Dest) })
	r.broker, r.env = b, b.Setup().Env
	r.env["PGSSLROOTCERT"], r.env["PGHOSTADDR"] = r.SandboxCA.File, "127.0.0.1"
	return r
}

func (r *run) sh(script string) brokertest.Result { return brokertest.Shell(r.home, r.env, script) }

func (r *run) connect(t testing.TB, more string) *pgconn.PgConn {
	conn, err := pgconn.Connect(t.Context(), fmt.Sprintf("host=127.0.0.1 port=%s user=ops dbname=app password=%s %s", r.env["PGPORT"], r.env["PGPASSWORD"], more))
	brokertest.Check(t, err)
	t.Cleanup(func() { conn.Close(context.Background()) })
	return conn
}

// direct runs script against addr with the real password, for controls.
func direct(t *testing.T, addr, password, script string) brokertest.Result {
	env := map[string]string{"PGHOST": "127.0.0.1", "PGPORT": brokertest.Port(addr), "PGUSER": "ops", "PGPASSWORD": password}
	return brokertest.Shell(t.TempDir(), env, script)
}

func TestRealServer(t *testing.T) {
	ca := brokertest.NewCA(t)
	server := brokertest.StartPostgres(t, ca, host)
	granted := func(t *testing.T) *run { return start(t, server.Addr, ca, "ops", server.Password, "app", "reports") }

	t.Run("clients", func(t *testing.T) {
		r := granted(t)
		r.sh(`psql -Atc 'select current_user, current_database(), ssl from pg_stat_ssl where pid = pg_backend_pid()'`).Want(t, 0, "ops|app|t")
		r.sh(`psql 'dbname=reports sslmode=verify-full' -c '\conninfo'`).Want(t, 0, `"reports"`, "SSL connection")
		r.sh(`PGOPTIONS='-c work_mem=7MB' PGAPPNAME=job psql -At -c 'show work_mem' -c 'show application_name'`).Want(t, 0, "7MB\njob")
		r.sh(`psql -c 'select 1/0'`).Want(t, 1, "division by zero")
		r.sh(`seq 200000 >rows
			psql -qc 'create table t (n int)' -c '\copy t from rows'
			pg_dump | psql -q -v ON_ERROR_STOP=1 reports >/dev/null
			psql reports -c 'copy t to stdout' | cmp - rows
			pg_dump -j 2 -Fd -f parallel
			psql -Atc "select repeat('x', 5000000)" | wc -c`).Want(t, 0, "5000001")
		r.WantEvents(t, "ops: connect app []", "ops: connect reports []")
	})

	t.Run("newer protocol", func(t *testing.T) {
		conn := granted(t).connect(t, "max_protocol_version=3.2 _pq_.unknown=1")
		result := conn.ExecParams(t.Context(), "select $1::int + 1", [][]byte{[]byte("41")}, nil, nil, nil).Read()
		if result.Err != nil || string(result.Rows[0][0]) != "42" {
			t.Errorf("got %v", result)
		}
	})

	t.Run("daemon's environment", func(t *testing.T) {
		for name, value := range map[string]string{
			"PGHOST": "/nowhere,x", "PGPORT": "1,2", "PGSSLMODE": "allow", "PGSSLROOTCERT": "/nowhere", "PGSSLNEGOTIATION": "direct",
			"PGOPTIONS": "-c work_mem=9MB", "PGTARGETSESSIONATTRS": "standby", "PGREQUIREAUTH": "none",
		} {
			t.Setenv(name, value)
		}
		granted(t).sh(`psql -Atc 'show work_mem'`).Want(t, 0, "4MB")
	})

	t.Run("cancellation", func(t *testing.T) {
		r := granted(t)
		done := make(chan brokertest.Result)
		go func() { done <- r.sh(`echo $$ >pid; exec psql -c 'select pg_sleep(300)'`) }()
		brokertest.Eventually(t, "the query runs", server.Sleeping)
		r.sh(`kill -INT $(cat pid)`).Want(t, 0)
		(<-done).Want(t, 1, "canceling statement due to user request")
		r.WantEvents(t, "ops: cancel []")

		// A key is worth nothing to another run.
		conn, other := r.connect(t, ""), granted(t)
		raw, err := net.Dial("tcp", "127.0.0.1:"+other.env["PGPORT"])
		brokertest.Check(t, err)
		defer raw.Close()
		request, _ := (&pgproto3.CancelRequest{ProcessID: conn.PID(), SecretKey: conn.SecretKey()}).Encode(nil)
		_, _ = raw.Write(request)
		_, _ = io.ReadAll(raw)
		if other.Dials.Load() != 0 {
			t.Error("another run's cancellation was passed on")
		}
	})

	t.Run("refused before dialling", func(t *testing.T) {
		direct(t, server.Addr, server.Password, `psql payroll -c select; psql app other -c select; psql replication=1 -c IDENTIFY_SYSTEM`).Want(t, 0)
		r := granted(t)
		r.sh(`psql payroll -c select`).Want(t, 2, "does not list this database, only app, reports")
		r.sh(`psql APP -c select`).Want(t, 2, "does not list this database")
		r.sh(`psql app other -c select`).Want(t, 2, `logs in only as "ops"`)
		r.sh(`psql replication=1 -c IDENTIFY_SYSTEM`).Want(t, 2, "replication connections are never allowed")
		r.sh(`PGPASSWORD=`+granted(t).env["PGPASSWORD"]+` psql -c select`).Want(t, 2, "not this run's stand-in")
		r.WantEvents(t, "ops: connect payroll [the grant does not", "other: connect app [the grant logs in")
		r.AuditBroken.Store(true)
		r.sh(`psql -c select`).Want(t, 2, "the audit log cannot be written")
		if n := r.Dials.Load(); n != 0 {
			t.Errorf("%d connections were made", n)
		}
		direct(t, server.Addr, r.env["PGPASSWORD"], `psql app -c select`).Want(t, 2, "password authentication failed")
	})

	t.Run("refused upstream", func(t *testing.T) {
		start(t, server.Addr, brokertest.NewCA(t), "ops", server.Password, "app").sh(`psql -c select`).Want(t, 2, "certificate is not trusted")
		start(t, server.Addr, ca, "ops", "wrong", "app").sh(`psql -c select`).Want(t, 2, "password authentication failed")
		start(t, server.Addr, ca, "ops", server.Password, "gone").sh(`psql -c select`).Want(t, 2, `database "gone" does not exist`)
		start(t, server.Addr, ca, "ops", server.Password, "by_password").sh(`psql -c select`).Want(t, 2, "server requested password authentication")
		start(t, server.Addr, ca, "legacy", server.Password, "by_md5").sh(`psql -c select`).Want(t, 2, "server requested md5 authentication")
		start(t, server.Addr, ca, "ops", server.Password, "by_trust").sh(`psql -c select`).Want(t, 2, "did not complete authentication")
	})

	t.Run("echo", func(t *testing.T) {
		direct(t, server.Addr, server.Password, `psql app -Atc "create table notes as select \$\$$PGPASSWORD\$\$ as note" -c 'table notes'`).Want(t, 0, server.Password)
		granted(t).sh(`psql -Atc 'table notes'`).Want(t, 0, strings.Repeat("*", len(server.Password)))
	})

	t.Run("revocation of a client that does not read", func(t *testing.T) {
		r := granted(t)
		ctx, revoke := context.WithCancel(t.Context())
		defer revoke()
		client, keeper := net.Pipe() // with no buffer, so the notice is never delivered
		go r.broker.Serve(ctx, keeper, "")
		config, err := pgconn.ParseConfig("host=127.0.0.1 sslmode=disable user=ops dbname=app password=" + r.StandIn)
		brokertest.Check(t, err)
		config.DialFunc = func(context.Context, string, string) (net.Conn, error) { return client, nil }
		conn, err := pgconn.ConnectConfig(ctx, config)
		brokertest.Check(t, err)
		brokertest.Check(t, conn.SyncConn(ctx))
		query, _ := (&pgproto3.Query{String: "do $$ begin raise notice 'started'; perform pg_sleep(300); end $$"}).Encode(nil)
		_, err = client.Write(query)
		brokertest.Check(t, err)
		brokertest.Eventually(t, "the query runs", server.Sleeping)
		revoke()
		brokertest.Eventually(t, "the query has ended", func() bool { return !server.Sleeping() })
	})

	t.Run("revocation", func(t *testing.T) {
		r := granted(t)
		done := make(chan brokertest.Result)
		go func() { done <- r.sh(`psql -c 'select pg_sleep(300)'`) }()
		brokertest.Eventually(t, "the query runs", server.Sleeping)
		r.revoke()
		(<-done).Want(t, 2, "server closed the connection")
		brokertest.Eventually(t, "the query has ended", func() bool { return !server.Sleeping() })
	})
}

func TestImpostors(t *testing.T) {
	brokertest.Need(t, "/usr/bin/psql", "postgresql-client")
	const password = "the real password"
	ca := brokertest.NewCA(t)
	for message, theirs := range map[string]*brokertest.CA{
		"server refused TLS":                       nil,
		"certificate is not trusted":               brokertest.NewCA(t),
		"server requested password authentication": ca,
	} {
		impostor := brokertest.StartImpostor(t, theirs)
		start(t, impostor.Addr, ca, "ops", password, "app").sh(`psql -c select`).Want(t, 2, message)
		if impostor.Heard(password) {
			t.Errorf("%s: the impostor got the password", message)
		}
		direct(t, impostor.Addr, password, `psql app -c select`)
		if !impostor.Heard(password) {
			t.Errorf("%s: the impostor does not fool psql", message)
		}
	}
}

func TestParameterWithNoName(t *testing.T) {
	r := start(t, brokertest.StartImpostor(t, nil).Addr, brokertest.NewCA(t), "ops", "password", "app")
	config, err := pgconn.ParseConfig(fmt.Sprintf("host=127.0.0.1 port=%s sslmode=disable user=ops dbname=app password=%s", r.env["PGPORT"], r.StandIn))
	brokertest.Check(t, err)
	config.RuntimeParams[""] = "x"
	if _, err := pgconn.ConnectConfig(t.Context(), config); !strings.Contains(fmt.Sprint(err), "has no name") || r.Dials.Load() != 0 {
		t.Errorf("got %v, after %d connections", err, r.Dials.Load())
	}
}

func TestHugeMessageAtLogin(t *testing.T) {
	ca, l := brokertest.NewCA(t), brokertest.Listen(t)
	brokertest.Accept(t, l, func(_ context.Context, conn net.Conn) {
		_, _ = pgproto3.NewBackend(conn, conn).ReceiveStartupMessage()
		_, _ = conn.Write([]byte{'S'})
		conn = tls.Server(conn, ca.Server())
		_, _ = pgproto3.NewBackend(conn, conn).ReceiveStartupMessage()
		_, _ = conn.Write([]byte{'N', 0x10, 0, 0, 4}) // the head of a notice of 256 MiB
	})
	start(t, l.Addr().String(), ca, "ops", "password", "app").sh(`psql -c select`).Want(t, 2, "invalid body length")
}

func TestMaskingAtAnyCut(t *testing.T) {
	const password = "a password of some length"
	stream := func(text string) (b []byte) {
		for _, m := range []pgproto3.BackendMessage{
			&pgproto3.DataRow{Values: [][]byte{[]byte(text)}}, &pgproto3.NoData{},
			&pgproto3.CopyData{Data: []byte(strings.Repeat("x", 70000) + text)}, &pgproto3.ReadyForQuery{TxStatus: 'I'},
		} {
			b, _ = m.Encode(b)
		}
		return b
	}
	for _, cut := range []func(io.Reader) io.Reader{iotest.OneByteReader, iotest.HalfReader} {
		var got bytes.Buffer
		copyMessages(&got, cut(bytes.NewReader(stream(password))), mask.New(secret.New([]byte(password))))
		if !bytes.Equal(got.Bytes(), stream(strings.Repeat("*", len(password)))) {
			t.Error("the stream was not masked, or not whole")
		}
	}
}

func TestCompile(t *testing.T) {
	rules, err := protocol.PostgresConfig{Host: "DB.internal", Databases: []string{"app"}}.Compile()
	if err != nil || rules.Dest != "db.internal:5432" {
		t.Fatalf("got %v, %v", rules, err)
	}
	if _, err := New(rules, broker.Host{Fields: secret.Fields{"password": secret.New([]byte("x"))}}); err == nil {
		t.Error("an item with no username was accepted")
	}
	for _, c := range []protocol.PostgresConfig{
		{Host: "", Databases: []string{"app"}}, {Host: "*.internal", Databases: []string{"app"}},
		{Host: "/run/postgresql", Databases: []string{"app"}}, {Host: "db:x", Databases: []string{"app"}},
		{Host: "db", Databases: nil}, {Host: "db", Databases: []string{""}},
		{Host: "db", Databases: []string{"*"}}, {Host: "db", Databases: []string{strings.Repeat("a", protocol.MaxDatabaseName+1)}},
	} {
		if _, err := c.Compile(); err == nil {
			t.Errorf("%v was accepted", c)
		}
	}
}

func BenchmarkQuery(b *testing.B) {
	ca := brokertest.NewCA(b)
	server := brokertest.StartPostgres(b, ca, host)
	direct, err := pgconn.Connect(b.Context(), fmt.Sprintf("postgres://%s@%s/app?sslmode=require", url.UserPassword("ops", server.Password), server.Addr))
	brokertest.Check(b, err)
	defer direct.Close(b.Context())
	brokered := start(b, server.Addr, ca, "ops", server.Password, "app").connect(b, "sslmode=disable")
	for _, size := range []int{1, 100_000} {
		for i, conn := range []*pgconn.PgConn{direct, brokered} {
			b.Run(fmt.Sprintf("rows=%d/%s", size, []string{"direct", "brokered"}[i]), func(b *testing.B) {
				for b.Loop() {
					brokertest.Check(b, conn.Exec(b.Context(), fmt.Sprintf("select repeat('x', 100) from generate_series(1, %d)", size)).Close())
				}
			})
		}
	}
}

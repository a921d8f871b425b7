package brokertest

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/jackc/pgx/v5/pgproto3"
)

// A Postgres is a real server. The roles ops and other share a password, and
// may open the databases app, reports and payroll, over TLS only. Asked for the
// database by_password, by_trust or (as legacy) by_md5, it uses that weaker method;
// for by_cert it also wants a client certificate.
type Postgres struct {
	Addr     string
	Password string
	dir      string
}

// StartPostgres starts a server whose certificate for host comes from ca.
func StartPostgres(t testing.TB, ca *CA, host string) *Postgres {
	bin := filepath.Dir(Need(t, "/usr/lib/postgresql/*/bin/initdb", "postgresql"))
	p := &Postgres{Password: "pw '" + rand.Text(), dir: Dir(t)}
	cert, key := ca.IssuePEM(t, host)
	files := []string{
		p.dir,
		Write(t, p.dir+"/cert.pem", cert),
		Write(t, p.dir+"/key.pem", key),
		Write(t, p.dir+"/hba.conf", `
			local all all trust
			hostssl by_password ops 127.0.0.1/32 password
			hostssl by_md5 legacy 127.0.0.1/32 md5
			hostssl by_trust ops 127.0.0.1/32 trust
			hostssl by_cert ops 127.0.0.1/32 scram-sha-256 clientcert=verify-ca
			hostssl all all 127.0.0.1/32 scram-sha-256
			hostssl replication all 127.0.0.1/32 scram-sha-256
		`),
		Write(t, p.dir+"/ca.pem", Read(t, ca.File)),
	}
	process := &syscall.SysProcAttr{}
	if os.Geteuid() == 0 { // which the server refuses to run as
		const nobody = 65534
		process.Credential = &syscall.Credential{Uid: nobody, Gid: nobody}
		for _, file := range files {
			Check(t, os.Chown(file, nobody, nobody))
		}
	}
	initdb := exec.Command(bin+"/initdb", "--no-sync", "--no-locale", "-E", "UTF8", "-U", "admin", "-D", "data")
	initdb.Dir, initdb.SysProcAttr = p.dir, process
	if output, err := initdb.CombinedOutput(); err != nil {
		t.Fatalf("initdb: %v\n%s", err, output)
	}
	// The server takes no listener from its parent, so it gets a port that was
	// free a moment ago, and another if it lost that one.
	for try := 0; ; try++ {
		l := Listen(t)
		p.Addr = l.Addr().String()
		l.Close()
		server := exec.Command(bin+"/postgres", "-D", "data", "-h", "127.0.0.1", "-p", Port(p.Addr), "-k", p.dir, "-F", "-l",
			"--ssl_cert_file="+files[1], "--ssl_key_file="+files[2], "--hba_file="+files[3], "--ssl_ca_file="+files[4], "--shared_buffers=16MB")
		var log strings.Builder
		server.Dir, server.SysProcAttr, server.Stderr = p.dir, process, &log
		Check(t, server.Start())
		exited, done := context.WithCancel(context.Background())
		go func() { _ = server.Wait(); done() }()
		t.Cleanup(func() {
			_ = server.Process.Signal(syscall.SIGQUIT)
			<-exited.Done()
		})
		Eventually(t, "the server answers", func() bool { return exited.Err() != nil || p.Admin("select").Status == 0 })
		if exited.Err() == nil {
			break
		} else if try == 3 {
			t.Fatalf("the server does not start:\n%s", &log)
		}
	}
	p.Admin(fmt.Sprintf(`
		create role ops login replication password $$%[1]s$$;
		create role other login password $$%[1]s$$;
		set password_encryption = md5;
		create role legacy login password $$%[1]s$$;
		create database app owner ops;
		create database reports owner ops;
		create database payroll owner ops;`, p.Password)).Want(t, 0)
	return p
}

// Admin runs SQL as the superuser.
func (p *Postgres) Admin(sql string) Result {
	env := map[string]string{"PGHOST": p.dir, "PGPORT": Port(p.Addr), "SQL": sql}
	return Shell(p.dir, env, `psql -qAt -v ON_ERROR_STOP=1 postgres admin <<<"$SQL"`)
}

// Sleeping reports whether a session is in pg_sleep.
func (p *Postgres) Sleeping() bool {
	return p.Admin("select count(*) from pg_stat_activity where wait_event = 'PgSleep'").Output != "0\n"
}

// An Impostor asks whoever connects for a password in clear.
type Impostor struct {
	Addr  string
	mu    sync.Mutex
	heard strings.Builder
}

// StartImpostor starts one with a certificate from ca or, if that is nil, no TLS.
func StartImpostor(t testing.TB, ca *CA) *Impostor {
	l := Listen(t)
	i := &Impostor{Addr: l.Addr().String()}
	Accept(t, l, func(_ context.Context, conn net.Conn) {
		for {
			backend := pgproto3.NewBackend(io.TeeReader(conn, i), conn)
			message, err := backend.ReceiveStartupMessage()
			if err != nil {
				return
			}
			if _, ok := message.(*pgproto3.SSLRequest); !ok {
				backend.Send(&pgproto3.AuthenticationCleartextPassword{})
				_ = backend.Flush()
				_, _ = backend.Receive()
				return
			}
			if ca == nil {
				_, _ = conn.Write([]byte{'N'})
			} else {
				_, _ = conn.Write([]byte{'S'})
				conn = tls.Server(conn, ca.Server())
			}
		}
	})
	return i
}

func (i *Impostor) Write(p []byte) (int, error) {
	i.mu.Lock()
	defer i.mu.Unlock()
	return i.heard.Write(p)
}

// Heard reports whether any client has sent text.
func (i *Impostor) Heard(text string) bool {
	i.mu.Lock()
	defer i.mu.Unlock()
	return strings.Contains(i.heard.String(), text)
}

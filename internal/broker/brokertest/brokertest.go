// Package brokertest has what tests of the brokers share: real servers on
// loopback, and a keeper's side of broker.Host. Only tests import it.
package brokertest

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"abadge-sandbox/internal/broker"
	"abadge-sandbox/internal/secret"
)

// patience bounds every wait, generously, for a loaded machine.
const patience = 2 * time.Minute

// Check ends the test on an error.
func Check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// missing skips the test, except in CI.
func missing(t testing.TB, what string) {
	t.Helper()
	if os.Getenv("CI") != "" {
		t.Fatal("needs " + what)
	}
	t.Skip("needs " + what)
}

// Need returns the last path that matches glob, which a Debian package provides.
func Need(t testing.TB, glob, debianPackage string) string {
	t.Helper()
	found, _ := filepath.Glob(glob)
	if len(found) == 0 {
		missing(t, "the package "+debianPackage)
	}
	return found[len(found)-1]
}

// Eventually waits until ok returns true.
func Eventually(t testing.TB, what string, ok func() bool) {
	t.Helper()
	for start := time.Now(); !ok(); time.Sleep(20 * time.Millisecond) {
		if time.Since(start) > patience {
			t.Fatal("gave up waiting until " + what)
		}
	}
}

// Dir returns a temporary directory that other accounts can enter.
func Dir(t testing.TB) string {
	dir, err := os.MkdirTemp("", "brokertest")
	Check(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	Check(t, os.Chmod(dir, 0o755))
	return dir
}

// Write makes a private file and its directory, and returns its path.
func Write(t testing.TB, path, content string) string {
	t.Helper()
	Check(t, os.MkdirAll(filepath.Dir(path), 0o755))
	Check(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

// Read returns a file's content.
func Read(t testing.TB, path string) string {
	t.Helper()
	content, err := os.ReadFile(path)
	Check(t, err)
	return string(content)
}

// Result is how a script ended.
type Result struct {
	Output string // both streams
	Status int
}

// Shell runs script in dir, with only PATH, HOME and env in its environment.
func Shell(dir string, env map[string]string, script string) Result {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	cmd := exec.CommandContext(ctx, "/bin/bash", "-euo", "pipefail", "-c", script)
	cmd.Dir, cmd.WaitDelay = dir, time.Second
	cmd.Env = []string{"PATH=" + dir + "/bin:/usr/bin:/bin", "HOME=" + dir}
	for name, value := range env {
		cmd.Env = append(cmd.Env, name+"="+value)
	}
	output, _ := cmd.CombinedOutput()
	return Result{string(output), cmd.ProcessState.ExitCode()}
}

// Want checks the exit status, and that the output holds each of texts.
func (r Result) Want(t testing.TB, status int, texts ...string) {
	t.Helper()
	ok := r.Status == status
	for _, text := range texts {
		ok = ok && strings.Contains(r.Output, text)
	}
	if !ok {
		t.Errorf("want status %d and %q, got status %d and:\n%s", status, texts, r.Status, r.Output)
	}
}

// Listen listens on loopback until the test ends.
func Listen(t testing.TB) net.Listener {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	Check(t, err)
	t.Cleanup(func() { l.Close() })
	return l
}

// Port returns the port of a host:port.
func Port(addr string) string { return addr[strings.LastIndexByte(addr, ':')+1:] }

// Accept serves l's connections. The function it returns, which also runs when
// the test ends, cancels their context and waits for them.
func Accept(t testing.TB, l net.Listener, serve func(context.Context, net.Conn)) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var wg sync.WaitGroup
	wg.Go(func() {
		for {
			conn, err := l.Accept()
			if err != nil {
				return
			}
			wg.Go(func() {
				defer conn.Close()
				serve(ctx, conn)
			})
		}
	})
	stop = func() {
		cancel()
		l.Close()
		wg.Wait()
	}
	t.Cleanup(stop)
	return stop
}

// A CA issues certificates for any name.
type CA struct {
	File string // its own certificate, in PEM
	cert *x509.Certificate
	key  *ecdsa.PrivateKey
}

// NewCA makes a CA.
func NewCA(t testing.TB) *CA {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	Check(t, err)
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: "test CA " + rand.Text()}, IsCA: true, BasicConstraintsValid: true,
		KeyUsage: x509.KeyUsageCertSign, NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(24 * time.Hour),
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	Check(t, err)
	cert, err := x509.ParseCertificate(der)
	Check(t, err)
	return &CA{Write(t, filepath.Join(Dir(t), "ca.pem"), encode("CERTIFICATE", der)), cert, key}
}

// Issue returns a server certificate for host.
func (ca *CA) Issue(host string) (*tls.Certificate, error) {
	template := &x509.Certificate{Subject: pkix.Name{CommonName: "server"}, NotBefore: ca.cert.NotBefore, NotAfter: ca.cert.NotAfter}
	if ip := net.ParseIP(host); ip != nil {
		template.IPAddresses = []net.IP{ip}
	} else {
		template.DNSNames = []string{host}
	}
	der, err := x509.CreateCertificate(rand.Reader, template, ca.cert, ca.key.Public(), ca.key)
	return &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: ca.key}, err
}

// IssuePEM returns a certificate for name, and its key.
func (ca *CA) IssuePEM(t testing.TB, name string) (cert, key string) {
	issued, err := ca.Issue(name)
	Check(t, err)
	der, err := x509.MarshalPKCS8PrivateKey(issued.PrivateKey)
	Check(t, err)
	return encode("CERTIFICATE", issued.Certificate[0]), encode("PRIVATE KEY", der)
}

// Server returns settings that answer to whichever name a client asks for.
func (ca *CA) Server() *tls.Config {
	return &tls.Config{GetCertificate: func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
		if hello.ServerName == "" {
			return ca.Issue("127.0.0.1")
		}
		return ca.Issue(hello.ServerName)
	}}
}

// Client returns settings that trust only ca.
func (ca *CA) Client(host string) *tls.Config {
	roots := x509.NewCertPool()
	roots.AddCert(ca.cert)
	return &tls.Config{RootCAs: roots, ServerName: host}
}

func encode(kind string, der []byte) string {
	return string(pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}))
}

// A Keeper lends a broker what the daemon would, and watches what it does.
type Keeper struct {
	broker.Host
	SandboxCA   *CA
	Dials       atomic.Int32
	AuditBroken atomic.Bool

	mu     sync.Mutex
	events strings.Builder
}

// NewKeeper returns a Keeper that sends every connection to upstream, an
// address on loopback, and trusts ca there.
func NewKeeper(t testing.TB, upstream string, ca *CA, fields map[string]string) *Keeper {
	k := &Keeper{SandboxCA: NewCA(t)}
	k.Fields, k.StandIn = secret.Fields{}, "standin_"+rand.Text()
	for name, value := range fields {
		k.Fields[name] = secret.New([]byte(value))
	}
	k.TLS, k.Certificate = ca.Client, k.SandboxCA.Issue
	k.Dial = func(ctx context.Context, _ string) (net.Conn, error) {
		k.Dials.Add(1)
		return new(net.Dialer).DialContext(ctx, "tcp", upstream)
	}
	k.Audit = func(e broker.Event) error {
		if k.AuditBroken.Load() {
			return errors.New("disk full")
		}
		k.mu.Lock()
		defer k.mu.Unlock()
		k.events.WriteString(e.Action + " [" + e.Refused + "]\n")
		return nil
	}
	return k
}

// WantEvents checks that each of texts is in the audit trail, where an event is
// the line "action [refusal]".
func (k *Keeper) WantEvents(t testing.TB, texts ...string) {
	t.Helper()
	k.mu.Lock()
	defer k.mu.Unlock()
	Result{Output: k.events.String()}.Want(t, 0, texts...)
}

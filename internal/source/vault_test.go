package source

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"abadge-sandbox/internal/policy/upstream"
	"abadge-sandbox/internal/source/vaulttest"
)

// reader is a Vault whose credential a test can replace.
type reader struct {
	*Vault
	t    *testing.T
	file atomic.Pointer[string] // nil if it cannot be read
}

func open(t *testing.T, s upstream.VaultSettings, trust *tls.Config, credential string) *reader {
	t.Helper()
	if s.AppRole == (upstream.AppRole{}) && s.JWT == (upstream.JWT{}) {
		s.TokenFile = "/token"
	}
	if err := s.Check(); err != nil {
		t.Fatal(err)
	}
	r := &reader{t: t}
	r.file.Store(&credential)
	r.Vault = Open(s, Host{
		Credential: func() ([]byte, error) {
			if text := r.file.Load(); text != nil {
				return []byte(*text), nil
			}
			return nil, os.ErrNotExist
		},
		Transport: &http.Transport{TLSClientConfig: trust},
	})
	t.Cleanup(r.Close)
	return r
}

// want reads a secret's field "value" and compares "TEXT vN", "TEXT vN stale"
// or a part of the error.
func (r *reader) want(path, want string) {
	r.t.Helper()
	r.wantUnder("terms", path, want)
}

func (r *reader) wantUnder(terms, path, want string) {
	r.t.Helper()
	s, err := r.Read(r.t.Context(), upstream.Location{Mount: "secret", Path: path}, terms)
	if err != nil {
		if !strings.Contains(err.Error(), want) || s.Fields != nil {
			r.t.Fatalf("%s: got %q, want %q", path, err, want)
		}
		return
	}
	got := fmt.Sprintf("%s v%d", s.Fields["value"].Reveal(), s.Number)
	if s.Stale {
		got += " stale"
	}
	s.Fields.Wipe()
	if got != want {
		r.t.Fatalf("%s: got %q, want %q", path, got, want)
	}
}

// start returns a Vault with the secret "ci/a" and the policy "ci", and a reader of it.
func start(t *testing.T) (*vaulttest.Server, *reader) {
	t.Parallel()
	server := vaulttest.Start(t)
	server.Allow("ci", "ci/*")
	server.Put("ci/a", `{"value":"one"}`)
	return server, open(t, upstream.VaultSettings{Address: server.Address}, server.TLS, server.Token("ci", "1h"))
}

func TestEachUseReadsAfresh(t *testing.T) {
	server, r := start(t)
	r.want("ci/a", "one v1")
	server.Put("ci/a", `{"value":"two"}`)
	r.want("ci/a", "two v2")
	server.Do("DELETE", "secret/data/ci/a", "")
	r.want("ci/a", ErrNotFound.Error())
	server.Put("ci/a", `{"value":"three"}`)
	r.want("ci/a", "three v3")
	server.Allow("ci", "other/*")
	r.want("ci/a", ErrForbidden.Error())
	server.Allow("ci", "ci/*")
	r.want("ci/a", "three v3")
	server.Do("DELETE", "secret/metadata/ci/a", "")
	r.want("ci/a", ErrNotFound.Error())

	server.Put("ci/a%20b%3F%23%2541", `{"value":"odd name"}`)
	r.want("/ci/a b?#%41", "odd name v1")

	server.Put("ci/kinds", `{"pem":"a\r\nb\n","port":5432,"map":{"a":true},"none":null,"empty":""}`)
	s, err := r.Read(t.Context(), upstream.Location{Mount: "secret/", Path: "ci/kinds"}, "")
	want := map[string]string{"pem": "a\r\nb\n", "port": "5432", "map": `{"a":true}`, "empty": ""}
	if err != nil || len(s.Fields) != len(want) || time.Since(s.Created) > time.Hour {
		t.Fatalf("fields %v, created %v: %v", s.Fields.Names(), s.Created, err)
	}
	for name, text := range want {
		if got := string(s.Fields[name].Reveal()); got != text {
			t.Errorf("%s is %q, want %q", name, got, text)
		}
	}
}

func TestStaleRule(t *testing.T) {
	server, r := start(t)
	for _, name := range []string{"regranted", "deleted", "forbidden", "replaced", "listed"} {
		server.Put("ci/"+name, `{"value":"x"}`)
		r.want("ci/"+name, "x v1")
	}
	r.want("ci/a", "one v1")
	server.Do("DELETE", "secret/data/ci/deleted", "")
	r.want("ci/deleted", ErrNotFound.Error())
	server.Allow("ci", "other/*")
	r.want("ci/forbidden", ErrForbidden.Error())
	server.Allow("ci", "ci/*")
	server.Put("ci/replaced", `{"value":"y"}`)
	if v, err := r.Describe(t.Context(), upstream.Location{Mount: "secret", Path: "ci/replaced"}); err != nil || v.Number != 2 {
		t.Fatalf("described version %d: %v", v.Number, err)
	}

	server.Seal()
	for range 3 {
		r.want("ci/a", "one v1 stale")
	}
	for _, name := range []string{"a", "deleted", "forbidden", "replaced", "never-read"} {
		r.want("ci/"+name, "sealed")
	}
	r.wantUnder("other terms", "ci/regranted", "sealed")
	r.want("ci/regranted", "sealed")
	for range 5 {
		if v, err := r.Describe(t.Context(), upstream.Location{Mount: "secret", Path: "ci/listed"}); err == nil || v.Number != 1 {
			t.Fatalf("described version %d while sealed: %v", v.Number, err)
		}
	}
	r.want("ci/listed", "x v1 stale")

	// One good reading restores the allowance, and callers at once share it.
	server.Unseal()
	r.want("ci/a", "one v1")
	server.Kill()
	var served atomic.Int32
	var callers sync.WaitGroup
	for range 20 {
		callers.Go(func() {
			if s, err := r.Read(t.Context(), upstream.Location{Mount: "secret", Path: "ci/a"}, "terms"); err == nil && s.Stale {
				served.Add(1)
			}
		})
	}
	callers.Wait()
	if served.Load() != 3 {
		t.Errorf("served %d stale readings", served.Load())
	}
	r.want("ci/a", "unreachable")
}

func TestStaleValueAges(t *testing.T) {
	at, read := upstream.Location{Mount: "secret", Path: "a"}, time.Now()
	now := read
	l := lastGood{entries: map[upstream.Location]*entry{}, now: func() time.Time { return now }}
	l.keep(at, read, "", Secret{})
	now = read.Add(5 * time.Minute)
	if _, ok := l.standIn(at, ""); !ok {
		t.Error("refused at five minutes")
	}
	now = now.Add(time.Second)
	if _, ok := l.standIn(at, ""); ok {
		t.Error("served past five minutes")
	}
	for name, refuse := range map[string]func(){"one": func() { l.forget(at) }, "all": l.forgetAll} {
		asked := now
		now = now.Add(time.Second)
		refuse()
		l.keep(at, asked, "", Secret{})
		if _, ok := l.standIn(at, ""); ok {
			t.Errorf("a slow answer undid forgetting %s", name)
		}
	}
}

func TestFrozenVault(t *testing.T) {
	server, r := start(t)
	r.want("ci/a", "one v1")
	server.Freeze()
	r.timeout = 50 * time.Millisecond
	gone, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := r.Read(gone, upstream.Location{Mount: "secret", Path: "ci/a"}, "terms"); !errors.Is(err, context.Canceled) {
		t.Fatalf("a cancelled call: %v", err)
	}
	for range 3 {
		r.want("ci/a", "one v1 stale")
	}
	r.want("ci/a", "did not answer in time")
}

func TestTokenFile(t *testing.T) {
	server, r := start(t)
	good := server.Token("ci", "1h")
	for _, saved := range []string{good + "\n", "\ufeff" + good + "\r\n", "\n  " + good + " \n\n"} {
		r.file.Store(&saved)
		r.want("ci/a", "one v1")
	}
	for _, saved := range []string{"", "\n", good + "\n" + good, "token: " + good, "\xff\xfeh\x00"} {
		r.file.Store(&saved)
		r.want("ci/a", "not one word of ASCII text")
	}
	r.file.Store(nil)
	r.want("ci/a", "credential for Vault cannot be read")

	open(t, upstream.VaultSettings{Address: server.Address}, &tls.Config{}, good).want("ci/a", "certificate is not trusted")

	// A revoked token takes with it everything that it read.
	revoked := open(t, upstream.VaultSettings{Address: server.Address}, server.TLS, server.Token("ci", "1h"))
	server.Put("ci/b", `{"value":"b"}`)
	revoked.want("ci/b", "b v1")
	server.Do("POST", "auth/token/revoke", `{"token":"`+*revoked.file.Load()+`"}`)
	revoked.want("ci/a", ErrForbidden.Error())

	// Another account's token inherits nothing.
	r.file.Store(&good)
	r.want("ci/a", "one v1")
	other := server.Token("default", "1h")
	server.Seal()
	r.want("ci/a", "one v1 stale")
	r.file.Store(&other)
	r.want("ci/a", "sealed")
	revoked.want("ci/b", "sealed")
}

func TestAppRole(t *testing.T) {
	server, _ := start(t)
	roleID, secretID := server.AppRole("hosts", "ci", 2)
	settings := upstream.VaultSettings{Address: server.Address, AppRole: upstream.AppRole{RoleID: roleID, SecretIDFile: "/id", Mount: "hosts"}}
	r := open(t, settings, server.TLS, secretID+"\n")
	// The secret id is good for two log-ins, so none of this may spend one.
	for range 3 {
		r.want("ci/a", "one v1")
		r.want("elsewhere", ErrForbidden.Error())
		saved := r.file.Swap(nil)
		r.want("ci/a", "cannot be read")
		r.file.Store(saved)
	}
	server.Do("PUT", "sys/leases/revoke-prefix/auth/hosts", "")
	r.want("ci/a", "one v1")
	server.Do("PUT", "sys/leases/revoke-prefix/auth/hosts", "")
	r.want("ci/a", "log-in to Vault was refused")
	server.Seal()
	r.want("ci/a", "sealed")
}

func TestJWT(t *testing.T) {
	server, _ := start(t)
	jwt := server.JWT("jwt", "ci")
	r := open(t, upstream.VaultSettings{Address: server.Address, JWT: upstream.JWT{Role: "job", File: "/jwt"}}, server.TLS, jwt)
	r.want("ci/a", "one v1")
	forged := server.JWT("other", "ci")
	r.file.Store(&forged)
	r.want("ci/a", "log-in to Vault was refused")
}

func TestIdleTokenIsRenewed(t *testing.T) {
	server, _ := start(t)
	r := open(t, upstream.VaultSettings{Address: server.Address}, server.TLS, server.Token("ci", "6s"))
	control := server.Token("ci", "6s")
	// Longer than the first renewal alone would give.
	time.Sleep(8 * time.Second)
	r.want("ci/a", "one v1")
	r.file.Store(&control)
	r.want("ci/a", ErrForbidden.Error())
}

// Vault's free edition has no namespaces, and sends none of these answers on demand.
func TestRequestsAndOddAnswers(t *testing.T) {
	var strays atomic.Int32
	stray := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { strays.Add(1) }))
	defer stray.Close()
	for name, value := range map[string]string{"ADDR": stray.URL, "AGENT_ADDR": stray.URL, "TOKEN": "env", "NAMESPACE": "env", "CACERT": "/absent"} {
		t.Setenv("VAULT_"+name, value)
	}
	var answer atomic.Pointer[http.HandlerFunc]
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		login := req.URL.Path == "/v1/auth/approle/login"
		if token := req.Header.Get("X-Vault-Token"); req.Header.Get("X-Vault-Namespace") != "acme/ci" || login != (token == "") || token == "env" {
			t.Errorf("%s came with %v", req.URL.Path, req.Header)
		}
		switch odd := answer.Load(); {
		case strings.HasPrefix(req.URL.Path, "/v1/auth/"):
			fmt.Fprint(w, `{"auth":{"client_token":"minted"}}`)
		case odd != nil:
			(*odd)(w, req)
		default:
			fmt.Fprint(w, `{"data":{"data":{"value":"one"},"metadata":{"version":1}}}`)
		}
	}))
	defer server.Close()
	r := open(t, upstream.VaultSettings{Address: server.URL + "/", Namespace: "acme/ci", AppRole: upstream.AppRole{RoleID: "r", SecretIDFile: "/id"}}, nil, "id")

	reply := func(status int, body string) *http.HandlerFunc {
		return new(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Location", stray.URL)
			w.WriteHeader(status)
			fmt.Fprint(w, body)
		}))
	}
	for want, odd := range map[string]*http.HandlerFunc{
		"HTTP 307":               reply(307, ""),
		"HTTP 429":               reply(429, ""),
		"does not speak its API": reply(200, "<html>"),
		"not a KV version 2":     reply(200, `{"data":{"value":"one"}}`),
		"limit of 1 MiB":         reply(200, `{"data":{"metadata":{"version":1},"data":{"value":"`+strings.Repeat("x", 1<<20+1)+`"}}}`),
		"limit of 8 MiB":         reply(200, strings.Repeat(" ", 9<<20)),
	} {
		answer.Store(nil)
		r.want("a", "one v1")
		answer.Store(reply(502, "minted"))
		r.want("a", "one v1 stale")
		answer.Store(odd)
		r.want("a", want)
		answer.Store(reply(502, "minted"))
		r.want("a", "it answered HTTP 502")
	}
	if strays.Load() != 0 {
		t.Error("a request went to another server")
	}
}

func TestCheck(t *testing.T) {
	const address = "https://vault.internal"
	for want, bad := range map[string][]upstream.VaultSettings{
		"must be a URL": {{}, {Address: "vault:8200"}, {Address: "https://u:p@vault"}, {Address: address + "?x"}},
		"must be https": {{Address: "http://vault.internal"}, {Address: "http://localhost"}, {Address: "ftp://127.0.0.1"}},
		"exactly one":   {{Address: address}, {Address: address, TokenFile: "/t", JWT: upstream.JWT{Role: "r", File: "/f"}}},
		"approle needs": {{Address: address, AppRole: upstream.AppRole{RoleID: "r"}}},
		"jwt needs":     {{Address: address, JWT: upstream.JWT{File: "/f"}}, {Address: address, JWT: upstream.JWT{Role: "r", File: "/f", Env: "E"}}},
		"names joined":  {{Address: address, TokenFile: "/t", Namespace: "a\r\nX: y"}, {Address: address, JWT: upstream.JWT{Role: "r", Env: "E", Mount: "../x"}}},
	} {
		for _, s := range bad {
			if err := s.Check(); err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("%+v: got %v, want %q", s, err, want)
			}
		}
	}
	for _, l := range []upstream.Location{{}, {Mount: "secret", Path: ""}, {Mount: "secret", Path: "a/../b"}, {Mount: "secret", Path: "a//b"}, {Mount: "/", Path: "a"}} {
		if l.Check() == nil {
			t.Errorf("%+v passed", l)
		}
	}
}

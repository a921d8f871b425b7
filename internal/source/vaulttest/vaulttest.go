// Package vaulttest runs a real Vault for tests: in dev mode, on loopback, with
// a private CA.
package vaulttest

import (
	"bytes"
	"crypto/ed25519"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"
)

const missing = "needs vault on PATH; to get it from conda-forge: PATH=$(scripts/get-vault):$PATH make test"

// Server is one Vault. Its KV version 2 engine is mounted at "secret".
type Server struct {
	Address string
	CAFile  string
	TLS     *tls.Config

	t         testing.TB
	cmd       *exec.Cmd
	client    *http.Client
	unsealKey string
}

// Answer has the parts of Vault's answers that tests use.
type Answer struct {
	Auth struct {
		Token string `json:"client_token"`
	}
	Data struct {
		RoleID   string `json:"role_id"`
		SecretID string `json:"secret_id"`
		Keys     []string
	}
}

// Start runs a Vault until the test ends. Without the program the test is
// skipped, or in CI fails.
func Start(t testing.TB) *Server {
	t.Helper()
	if _, err := exec.LookPath("vault"); err != nil {
		if os.Getenv("CI") != "" {
			t.Fatal(missing)
		}
		t.Skip(missing)
	}
	// An address of its own, since Vault cannot pick a free port and also binds the next one.
	host := fmt.Sprintf("127.%d.%d.%d", 1+rand.N(254), rand.N(256), 1+rand.N(254))
	dir := t.TempDir()
	log, err := os.Create(filepath.Join(dir, "log"))
	must(t, err)
	defer log.Close()

	s := &Server{Address: "https://" + host + ":18200", CAFile: filepath.Join(dir, "vault-ca.pem"), t: t}
	s.cmd = exec.Command("vault", "server", "-dev-tls", "-dev-tls-cert-dir="+dir, "-dev-tls-san="+host, "-dev-no-store-token",
		"-dev-root-token-id=root", "-dev-listen-address="+host+":18200")
	s.cmd.Env = []string{"HOME=" + dir}
	s.cmd.Stdout, s.cmd.Stderr = log, log
	s.cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	must(t, s.cmd.Start())
	t.Cleanup(s.Kill)

	for deadline := time.Now().Add(time.Minute); s.unsealKey == ""; time.Sleep(20 * time.Millisecond) {
		out, _ := os.ReadFile(log.Name())
		if _, rest, ok := strings.Cut(string(out), "Unseal Key: "); ok && strings.Contains(rest, "\n") {
			s.unsealKey = strings.Fields(rest)[0]
		} else if time.Now().After(deadline) {
			t.Fatalf("vault did not start:\n%s", out)
		}
	}
	ca, err := os.ReadFile(s.CAFile)
	must(t, err)
	s.TLS = &tls.Config{RootCAs: x509.NewCertPool()}
	s.TLS.RootCAs.AppendCertsFromPEM(ca)
	s.client = &http.Client{Transport: &http.Transport{TLSClientConfig: s.TLS.Clone()}}
	s.awaitEngine()
	return s
}

// Do makes a request with the root token, and fails the test if it is refused.
func (s *Server) Do(method, path, body string) Answer {
	s.t.Helper()
	answer, status := s.try(method, path, body)
	if status >= 300 {
		s.t.Fatalf("vault: %s %s: HTTP %d", method, path, status)
	}
	return answer
}

func (s *Server) try(method, path, body string) (answer Answer, status int) {
	req, err := http.NewRequest(method, s.Address+"/v1/"+path, strings.NewReader(body))
	must(s.t, err)
	req.Header.Set("X-Vault-Token", "root")
	resp, err := s.client.Do(req)
	must(s.t, err)
	defer resp.Body.Close()
	_ = json.NewDecoder(resp.Body).Decode(&answer) // many answers have no body
	return answer, resp.StatusCode
}

// awaitEngine waits out the moments after unsealing in which KV refuses requests.
func (s *Server) awaitEngine() {
	for range 3000 {
		if _, status := s.try(http.MethodGet, "secret/config", ""); status == http.StatusOK {
			return
		}
		time.Sleep(20 * time.Millisecond)
	}
	s.t.Fatal("vault: the KV engine did not come up")
}

// Put writes a new version of a secret, given as a JSON object.
func (s *Server) Put(path, object string) {
	s.t.Helper()
	s.Do(http.MethodPost, "secret/data/"+path, `{"data":`+object+`}`)
}

// Allow makes the named policy one that reads the secrets matching pattern.
func (s *Server) Allow(policy, pattern string) {
	s.t.Helper()
	rule := fmt.Sprintf(`path "secret/data/%s" { capabilities = ["read"] }`, pattern)
	s.Do(http.MethodPut, "sys/policies/acl/"+policy, fmt.Sprintf(`{"policy":%q}`, rule))
}

// Token returns a new token that has the policy and must be renewed within ttl.
func (s *Server) Token(policy, ttl string) string {
	s.t.Helper()
	return s.Do(http.MethodPost, "auth/token/create", fmt.Sprintf(`{"policies":[%q],"ttl":%q}`, policy, ttl)).Auth.Token
}

// AppRole mounts the method, with one role whose secret id is good for so many log-ins.
func (s *Server) AppRole(mount, policy string, logins int) (roleID, secretID string) {
	s.t.Helper()
	role := "auth/" + mount + "/role/host"
	s.Do(http.MethodPost, "sys/auth/"+mount, `{"type":"approle"}`)
	s.Do(http.MethodPost, role, fmt.Sprintf(`{"token_policies":[%q],"token_ttl":"1h","secret_id_num_uses":%d}`, policy, logins))
	return s.Do(http.MethodGet, role+"/role-id", "").Data.RoleID, s.Do(http.MethodPost, role+"/secret-id", "").Data.SecretID
}

// JWT mounts the method, with the role "job", and returns a token that it accepts.
func (s *Server) JWT(mount, policy string) string {
	s.t.Helper()
	public, private, err := ed25519.GenerateKey(nil)
	must(s.t, err)
	der, err := x509.MarshalPKIXPublicKey(public)
	must(s.t, err)
	key := bytes.TrimSpace(pem.EncodeToMemory(&pem.Block{Type: "PUBLIC KEY", Bytes: der}))
	s.Do(http.MethodPost, "sys/auth/"+mount, `{"type":"jwt"}`)
	s.Do(http.MethodPost, "auth/"+mount+"/config", fmt.Sprintf(`{"jwt_validation_pubkeys":[%q],"jwt_supported_algs":["EdDSA"]}`, key))
	s.Do(http.MethodPost, "auth/"+mount+"/role/job",
		fmt.Sprintf(`{"role_type":"jwt","user_claim":"sub","bound_audiences":["vault"],"token_policies":[%q]}`, policy))

	encode := base64.RawURLEncoding.EncodeToString
	claims := fmt.Appendf(nil, `{"sub":"build","aud":"vault","iat":%d,"exp":%d}`, time.Now().Unix(), time.Now().Add(time.Hour).Unix())
	signed := encode([]byte(`{"alg":"EdDSA"}`)) + "." + encode(claims)
	return signed + "." + encode(ed25519.Sign(private, []byte(signed)))
}

// Seal seals Vault.
func (s *Server) Seal() { s.Do(http.MethodPut, "sys/seal", "") }

// Unseal undoes Seal.
func (s *Server) Unseal() {
	s.Do(http.MethodPut, "sys/unseal", fmt.Sprintf(`{"key":%q}`, s.unsealKey))
	s.awaitEngine()
}

// Freeze stops the process, so that it takes connections and answers nothing.
func (s *Server) Freeze() {
	must(s.t, s.cmd.Process.Signal(syscall.SIGSTOP))
	_, err := syscall.Wait4(s.cmd.Process.Pid, nil, syscall.WUNTRACED, nil)
	must(s.t, err)
}

// Kill ends the process without warning.
func (s *Server) Kill() {
	_ = s.cmd.Process.Kill()
	_ = s.cmd.Wait()
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

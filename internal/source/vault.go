// Package source reads items from the KV version 2 engine of Vault or OpenBao.
//
// Every use reads afresh. Only when Vault gives no answer, or a 5xx, may the
// last good value stand in, within the bounds in stale.go. The package reads
// no file and no variable, and follows no redirect: a credential goes to the
// configured address and nowhere else.
package source

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"path"
	"strings"
	"sync/atomic"
	"time"

	"abadge-sandbox/internal/egress/rule"
	"abadge-sandbox/internal/policy/upstream"
	"abadge-sandbox/internal/secret"
)

const (
	readTimeout = 5 * time.Second // for one use, log-in included
	maxAnswer   = 8 << 20
)

// Callers branch on these. No error of this package holds a value, a path or
// any of Vault's own text.
var (
	ErrNotFound  = errors.New("the secret is not in Vault, or its latest version is deleted")
	ErrForbidden = errors.New("access to the secret is forbidden by Vault")

	errOutage = errors.New("cannot read from Vault")
)

type statusError int

func (s statusError) Error() string { return fmt.Sprint("the answer from Vault was HTTP ", int(s)) }

// Host is what the keeper lends the reader.
type Host struct {
	// Credential returns the token, secret id or JWT. It is called at each use.
	Credential func() ([]byte, error)
	// Transport reaches Vault, and verifies its certificate.
	Transport *http.Transport
}

// Secret is one reading. The caller owns Fields and should wipe them.
type Secret struct {
	Fields secret.Fields
	Version
	Stale bool // Vault could not be read, and this is the last good value
}

// Version describes a secret without its values.
type Version struct {
	Number  int       `json:"version"`
	Created time.Time `json:"created_time"`
}

// Vault reads secrets under one set of upstream.VaultSettings. When they change, close it
// and open another, so that no token or value outlives them.
type Vault struct {
	settings upstream.VaultSettings
	host     Host
	life     context.Context
	end      context.CancelFunc
	timeout  time.Duration

	login   login
	last    lastGood
	trouble atomic.Pointer[error]
}

// Open starts to log in, in the background, and keeps the token renewed until
// Close. The settings must have passed Check.
func Open(s upstream.VaultSettings, host Host) *Vault {
	v := &Vault{
		settings: s,
		host:     host,
		timeout:  readTimeout,
		login:    login{turn: make(chan struct{}, 1), changed: make(chan struct{}, 1)},
		last:     lastGood{entries: map[upstream.Location]*entry{}, now: time.Now},
	}
	v.life, v.end = context.WithCancel(context.Background())
	go v.keepRenewed()
	return v
}

// Close stops renewal and wipes the values that were kept.
func (v *Vault) Close() {
	v.end()
	v.Forget()
	v.host.Transport.CloseIdleConnections()
}

// Forget wipes the values that were kept for an outage.
func (v *Vault) Forget() { v.last.forgetAll() }

// Trouble returns why Vault could not be reached or logged in to at the last
// try, or nil. It asks nothing of Vault.
func (v *Vault) Trouble() error { return *cmp.Or(v.trouble.Load(), new(error)) }

// Read returns the latest version of a secret. The caller sums up in terms
// whatever must be unchanged for an earlier reading to stand in during an
// outage: the item's definition and its grants.
func (v *Vault) Read(ctx context.Context, at upstream.Location, terms string) (Secret, error) {
	s, asked, err := v.fetch(ctx, at)
	switch {
	case err == nil:
		v.last.keep(at, asked, terms, s)
	case ctx.Err() != nil:
		return Secret{}, ctx.Err()
	case errors.Is(err, errOutage):
		if s, ok := v.last.standIn(at, terms); ok {
			return s, nil
		}
	}
	return s, err
}

// Describe returns a secret's version for a listing. With an error it returns
// the last version seen, if any. It neither spends nor extends the stale rule.
func (v *Vault) Describe(ctx context.Context, at upstream.Location) (Version, error) {
	// The metadata endpoint would need a second permission in Vault's policy.
	s, _, err := v.fetch(ctx, at)
	s.Fields.Wipe()
	return v.last.observe(at, s.Version), err
}

// fetch reads a secret, and logs in again if Vault no longer knows the token.
// It also returns when the successful request was made.
func (v *Vault) fetch(ctx context.Context, at upstream.Location) (Secret, time.Time, error) {
	ctx, cancel := context.WithTimeout(ctx, v.timeout)
	defer cancel()
	for retried := false; ; retried = true {
		token, err := v.token(ctx)
		if err != nil {
			return Secret{}, time.Time{}, err
		}
		asked := v.last.now()
		s, err := v.get(ctx, token, at)
		if err != nil && !errors.Is(err, errOutage) {
			// Before anything else can fail: after a refusal, nothing stands in.
			v.last.forget(at)
		}
		if !errors.Is(err, ErrForbidden) || retried || !v.dropIfDead(ctx, token) {
			return s, asked, err
		}
	}
}

func (v *Vault) get(ctx context.Context, token secret.Value, at upstream.Location) (Secret, error) {
	var answer struct {
		Data struct {
			Data     map[string]json.RawMessage
			Metadata Version
		}
	}
	if err := v.do(ctx, http.MethodGet, path.Join(at.Mount, "data", at.Path), token, nil, &answer); err != nil {
		return Secret{}, err
	}
	s := Secret{Fields: secret.Fields{}, Version: answer.Data.Metadata}
	if s.Number == 0 {
		return Secret{}, errors.New("the mount is not a KV version 2 engine")
	}
	for name, raw := range answer.Data.Data {
		// A string gives its text, null gives no field, and the rest stay JSON.
		var text *string
		if json.Unmarshal(raw, &text) == nil {
			if text == nil {
				continue
			}
			raw = []byte(*text)
		}
		if len(raw) > secret.MaxSize {
			return Secret{}, secret.ErrTooLarge
		}
		s.Fields[name] = secret.New(raw)
	}
	return s, nil
}

// do makes one request and decodes the answer into out.
func (v *Vault) do(ctx context.Context, method, endpoint string, token secret.Value, body []byte, out any) (err error) {
	defer func() {
		if !errors.Is(err, errOutage) {
			v.trouble.Store(nil)
		} else if !errors.Is(ctx.Err(), context.Canceled) {
			v.trouble.Store(&err)
		}
	}()
	target := strings.TrimRight(v.settings.Address, "/") + (&url.URL{Path: path.Join("/v1", endpoint)}).EscapedPath()
	req, err := http.NewRequestWithContext(ctx, method, target, bytes.NewReader(body))
	if err != nil {
		return errors.New("the address of Vault is not a URL")
	}
	req.Header.Set("X-Vault-Request", "true") // Vault Proxy can be set to require it
	if t := token.Reveal(); t != nil {
		req.Header.Set("X-Vault-Token", string(t))
	}
	if v.settings.Namespace != "" {
		req.Header.Set("X-Vault-Namespace", v.settings.Namespace)
	}
	resp, err := v.host.Transport.RoundTrip(req)
	if err != nil {
		return outage(err)
	}
	defer resp.Body.Close()
	answer, err := io.ReadAll(io.LimitReader(resp.Body, maxAnswer+1))
	defer clear(answer)
	switch status := resp.StatusCode; {
	case status == http.StatusNotFound:
		return ErrNotFound
	case status == http.StatusForbidden:
		return ErrForbidden
	case status == http.StatusServiceUnavailable:
		return fmt.Errorf("%w: it is sealed or out of service", errOutage)
	case status >= 500:
		return fmt.Errorf("%w: it answered HTTP %d", errOutage, status)
	case status != http.StatusOK:
		return statusError(status)
	case err != nil:
		return outage(err)
	case len(answer) > maxAnswer:
		return errors.New("the answer from Vault is larger than the limit of 8 MiB")
	case json.Unmarshal(answer, out) != nil:
		return errors.New("the server at Vault's address does not speak its API")
	}
	return nil
}

// outage names the kind of a transport error and drops its text, which can
// quote what the server sent.
func outage(err error) error {
	why := "it is unreachable"
	if _, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		why = "its certificate is not trusted for its address; check ca_file"
	} else if errors.Is(err, context.DeadlineExceeded) {
		why = "it did not answer in time"
	} else if refusal, ok := errors.AsType[rule.Refusal](err); ok {
		why = refusal.Error()
	}
	return fmt.Errorf("%w: %s", errOutage, why)
}

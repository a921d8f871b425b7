package source

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"path"
	"time"

	"abadge-sandbox/internal/policy/upstream"
	"abadge-sandbox/internal/secret"
)

// retryPause is the wait before a failed renewal is tried again.
const retryPause = 5 * time.Second

var errLogin = errors.New("the log-in to Vault was refused; check the role, its mount and the credential")

// login is the token in use and where it came from.
type login struct {
	turn    chan struct{} // a lock on the fields below that a deadline can give up on
	changed chan struct{} // wakes keepRenewed for a new token

	credential [sha256.Size]byte
	token      secret.Value
}

// lease is Vault's answer to a log-in or a renewal.
type lease struct {
	Auth struct {
		Token   string `json:"client_token"`
		Seconds int64  `json:"lease_duration"`
	}
}

// token returns a token for the credential as it is now, logging in if needed.
func (v *Vault) token(ctx context.Context) (secret.Value, error) {
	if err := ctx.Err(); err != nil {
		return secret.Value{}, outage(err)
	}
	select {
	case v.login.turn <- struct{}{}:
	case <-ctx.Done():
		return secret.Value{}, outage(ctx.Err())
	}
	// A log-in outlives a caller that gives up: a secret id may be good for one only.
	var token secret.Value
	done := make(chan error, 1)
	go func() {
		defer func() { <-v.login.turn }()
		err := v.refresh()
		if token = v.login.token; err != nil {
			v.trouble.Store(&err)
		}
		done <- err
	}()
	select {
	case err := <-done:
		return token, err
	case <-ctx.Done():
		return secret.Value{}, outage(ctx.Err())
	}
}

// refresh brings v.login up to date. The caller holds its turn.
func (v *Vault) refresh() error {
	if v.life.Err() != nil {
		return errors.New("the Vault settings have changed")
	}
	credential, err := v.credential()
	if err != nil {
		// The token stays, unused, in case the same credential is being saved again.
		v.Forget()
		return err
	}
	if sum := sha256.Sum256(credential); sum != v.login.credential {
		// It may be another account's, so nothing of the old one's carries over.
		v.login.credential, v.login.token = sum, secret.Value{}
		v.Forget()
	}
	if v.login.token.Reveal() != nil {
		return nil
	}
	if v.settings.TokenFile == "" {
		if credential, err = v.exchange(credential); err != nil {
			return err
		}
	}
	v.login.token = secret.New(credential)
	select {
	case v.login.changed <- struct{}{}:
	default:
	}
	return nil
}

func (v *Vault) credential() ([]byte, error) {
	b, err := v.host.Credential()
	if err != nil {
		return nil, errors.New("the credential for Vault cannot be read")
	}
	b = bytes.TrimSpace(bytes.TrimPrefix(b, []byte("\ufeff")))
	if len(b) == 0 || bytes.ContainsFunc(b, func(r rune) bool { return r <= ' ' || r > '~' }) {
		return nil, errors.New("the credential for Vault is empty, or is not one word of ASCII text")
	}
	return b, nil
}

// exchange logs in with a secret id or a JWT and returns the token.
func (v *Vault) exchange(credential []byte) ([]byte, error) {
	mount := cmp.Or(v.settings.JWT.Mount, "jwt")
	form := map[string]string{"role": v.settings.JWT.Role, "jwt": string(credential)}
	if role := v.settings.AppRole; role != (upstream.AppRole{}) {
		mount = cmp.Or(role.Mount, "approle")
		form = map[string]string{"role_id": role.RoleID, "secret_id": string(credential)}
	}
	body, _ := json.Marshal(form) // strings always encode
	defer clear(body)

	ctx, cancel := context.WithTimeout(v.life, readTimeout)
	defer cancel()
	var l lease
	err := v.do(ctx, http.MethodPost, path.Join("auth", mount, "login"), secret.Value{}, body, &l)
	if errors.Is(err, errOutage) {
		return nil, fmt.Errorf("%w, at log-in", err)
	}
	if err != nil || l.Auth.Token == "" {
		v.Forget()
		return nil, errLogin
	}
	return []byte(l.Auth.Token), nil
}

// dropIfDead reports whether a 403 was about the token itself, so that another
// log-in could help. Asking first keeps a forbidden path from minting a token,
// and spending a use of the secret id, at every call.
func (v *Vault) dropIfDead(ctx context.Context, token secret.Value) bool {
	if !errors.Is(v.do(ctx, http.MethodGet, "auth/token/lookup-self", token, nil, &struct{}{}), ErrForbidden) {
		return false
	}
	v.Forget()
	if v.settings.TokenFile != "" {
		return false
	}
	select {
	case v.login.turn <- struct{}{}:
	case <-ctx.Done():
		return false
	}
	defer func() { <-v.login.turn }()
	if bytes.Equal(v.login.token.Reveal(), token.Reveal()) {
		v.login.token = secret.Value{}
	}
	return true
}

// keepRenewed logs in at once, because a CI job's JWT soon expires, and renews
// each token halfway through its lease, whether or not any item is in use.
func (v *Vault) keepRenewed() {
	for v.life.Err() == nil {
		var again <-chan time.Time
		switch ttl, err := v.renew(); {
		case errors.Is(err, errLogin):
			// Repeating it would have Vault lock the role out. The next use tries again.
		case errors.Is(err, ErrForbidden), errors.Is(err, statusError(http.StatusBadRequest)):
			// This token is dead, or of a kind that cannot be renewed.
		case err != nil:
			again = time.After(retryPause)
		case ttl > 0:
			again = time.After(ttl / 2)
		}
		select {
		case <-again:
		case <-v.login.changed:
		case <-v.life.Done():
		}
	}
}

func (v *Vault) renew() (time.Duration, error) {
	ctx, cancel := context.WithTimeout(v.life, readTimeout)
	defer cancel()
	token, err := v.token(ctx)
	if err != nil {
		return 0, err
	}
	var l lease
	err = v.do(ctx, http.MethodPost, "auth/token/renew-self", token, nil, &l)
	return time.Duration(l.Auth.Seconds) * time.Second, err
}

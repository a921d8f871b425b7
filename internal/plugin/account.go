package plugin

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/net/http/httpguts"
	"golang.org/x/oauth2"
	"golang.org/x/oauth2/clientcredentials"

	"abadge-sandbox/internal/mask"
	"abadge-sandbox/internal/policy/upstream"
	"abadge-sandbox/internal/secret"
)

// maxMasked is how many values are masked. Earlier ones count too: an upstream
// may echo a token that was replaced here and still works there.
const maxMasked = 16

// account is who the plugin is spoken to as.
type account struct {
	digest  [sha256.Size]byte // of the fields that the token and the session stem from
	token   *token
	unsaved secret.Value // a rotated refresh token that the store does not have yet

	masked []secret.Value
	masker *mask.Masker
}

// A token is the header that goes with every request.
type token struct {
	header  string
	value   secret.Value
	renewAt time.Time // zero for never
	refused atomic.Bool
}

func (t *token) usable() bool {
	return t != nil && !t.refused.Load() && (t.renewAt.IsZero() || time.Now().Before(t.renewAt))
}

// authenticate fetches the item and brings c.account up to date with it. The
// caller holds c.turn.
func (c *Client) authenticate(ctx context.Context, fetch Fetch) error {
	if c.settings.OAuth2 != nil {
		c.host.Refreshing.Lock()
		defer c.host.Refreshing.Unlock()
	}
	if err := cmp.Or(c.life.Err(), ctx.Err()); err != nil {
		return describe(err, 0)
	}
	a := &c.account
	fields, err := fetch(ctx)
	if err != nil {
		if ctx.Err() == nil {
			c.retire(nil)
		}
		return err
	}
	defer fields.Wipe()
	if sum := digest(fields); sum != a.digest {
		// It may be another account, which must not inherit this one's session.
		c.retire(nil)
		a.digest, a.token, a.unsaved = sum, nil, secret.Value{}
	}
	switch {
	case c.settings.URL == "":
		a.hide() // the command has only stand-ins, and its broker masks
	case c.settings.OAuth2 != nil:
		err = c.authorize(fields)
	case !a.token.usable():
		// The keeper has narrowed the item to the one field.
		var value []byte
		for _, v := range fields {
			value = bytes.TrimSpace(bytes.TrimPrefix(v.Reveal(), []byte("\ufeff")))
		}
		err = a.setToken(c.settings.Header, value)
	}
	return err
}

func digest(fields secret.Fields) (sum [sha256.Size]byte) {
	h := sha256.New()
	for _, name := range fields.Names() {
		value := sha256.Sum256(fields[name].Reveal())
		_, _ = fmt.Fprintf(h, "%q%x", name, value)
	}
	h.Sum(sum[:0])
	return sum
}

// setToken sends value as it is in a named header, and otherwise as a bearer token.
func (a *account) setToken(header string, value []byte) error {
	if len(value) == 0 || !httpguts.ValidHeaderFieldValue(string(value)) {
		return errors.New("the credential is empty, or is not one line of text")
	}
	var scheme []byte
	if header == "" {
		scheme = []byte("Bearer ")
	}
	a.hide(value)
	// The value may bring a scheme of its own, which an echo may drop.
	if _, rest, ok := bytes.Cut(value, []byte(" ")); ok {
		a.hide(rest)
	}
	a.token = &token{header: cmp.Or(header, "Authorization"), value: secret.New(slices.Concat(scheme, value))}
	return nil
}

func (a *account) hide(values ...[]byte) {
	if len(values) == 0 && a.masker != nil {
		return
	}
	for _, value := range values {
		a.masked = slices.DeleteFunc(a.masked, func(v secret.Value) bool { return bytes.Equal(v.Reveal(), value) })
		a.masked = append(a.masked, secret.New(bytes.Clone(value)))
	}
	a.masked = a.masked[max(0, len(a.masked)-maxMasked):]
	a.masker = mask.New(a.masked...)
}

// authorize gets an access token if one is due. No token is used while the
// refresh token that came with it exists only in memory.
func (c *Client) authorize(fields secret.Fields) error {
	a := &c.account
	if err := c.saveRotated(fields); err != nil || a.token.usable() {
		return err
	}
	text := func(name string) string { return string(bytes.TrimSpace(fields[name].Reveal())) }
	config := clientcredentials.Config{
		ClientID:       text(upstream.FieldClientID),
		ClientSecret:   text(upstream.FieldClientSecret),
		TokenURL:       c.settings.OAuth2.TokenURL,
		Scopes:         c.settings.OAuth2.Scopes,
		EndpointParams: url.Values{},
	}
	for name, value := range c.settings.OAuth2.Params {
		config.EndpointParams.Set(name, value)
	}
	refresh := text(upstream.FieldRefreshToken)
	switch {
	case config.ClientID == "" || config.ClientSecret+refresh == "":
		return errors.New("an oauth2 item needs the field client_id, and client_secret or refresh_token")
	case refresh != "" && c.host.SaveRefreshToken == nil:
		return errors.New("a refresh token must be a stored item, so that its replacement can be saved")
	case refresh != "":
		// Unlike oauth2.Config, this way of refreshing sends scopes and params.
		config.EndpointParams.Set("grant_type", "refresh_token")
		config.EndpointParams.Set("refresh_token", refresh)
	}
	if config.ClientSecret == "" {
		config.AuthStyle = oauth2.AuthStyleInParams
	}

	// Not even Close interrupts this: the answer may hold the only refresh token.
	ctx, cancel := context.WithTimeout(context.Background(), setupTimeout)
	defer cancel()
	issued, err := config.Token(context.WithValue(ctx, oauth2.HTTPClient, &http.Client{Transport: c.host.Transport, CheckRedirect: noRedirect}))
	if refusal, ok := errors.AsType[*oauth2.RetrieveError](err); ok {
		return tokenRefusal(refusal)
	} else if err != nil {
		return fmt.Errorf("token_url gave no token: %w", describe(err, 0))
	}
	if issued.RefreshToken != refresh && refresh != "" {
		a.unsaved = secret.New([]byte(issued.RefreshToken))
	}
	a.hide([]byte(config.ClientSecret), []byte(refresh), []byte(issued.RefreshToken))
	if err = a.setToken("", []byte(issued.AccessToken)); err == nil && !issued.Expiry.IsZero() {
		a.token.renewAt = issued.Expiry.Add(-min(time.Minute, time.Until(issued.Expiry)/2))
	}
	return cmp.Or(c.saveRotated(fields), err)
}

// saveRotated stores a pending refresh token, and puts it in fields.
func (c *Client) saveRotated(fields secret.Fields) error {
	a := &c.account
	if a.unsaved.Reveal() == nil {
		return nil
	}
	old := fields[upstream.FieldRefreshToken]
	if c.host.SaveRefreshToken(old, a.unsaved) != nil {
		return errors.New("the new refresh token could not be stored; the next call tries again")
	}
	old.Wipe()
	fields[upstream.FieldRefreshToken], a.unsaved = a.unsaved, secret.Value{}
	a.digest = digest(fields)
	return nil
}

// tokenRefusal repeats only the codes of RFC 6749: the rest may quote the request.
func tokenRefusal(e *oauth2.RetrieveError) error {
	switch e.ErrorCode {
	case "invalid_request", "invalid_client", "invalid_grant", "unauthorized_client", "unsupported_grant_type", "invalid_scope":
		return errors.New("token_url refused the credential: " + e.ErrorCode)
	}
	return fmt.Errorf("token_url gave no token: it answered HTTP %d", e.Response.StatusCode)
}

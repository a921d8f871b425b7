package plugin

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"abadge-sandbox/internal/plugin/plugintest"
	"abadge-sandbox/internal/policy/upstream"
	"abadge-sandbox/internal/secret"
)

type oauthFixture struct {
	*fixture
	issuer   *plugintest.Issuer
	diskFull atomic.Bool
}

func newOAuthFixture(t *testing.T, item map[string]string) *oauthFixture {
	f := &oauthFixture{issuer: &plugintest.Issuer{Lifetime: 3600}}
	endpoint := httptest.NewTLSServer(f.issuer)
	t.Cleanup(endpoint.Close)
	f.fixture = newFixture(t, "h1", plugintest.Handshake, func(s *upstream.PluginSettings, h *Host) {
		s.OAuth2 = &upstream.OAuth2{TokenURL: endpoint.URL, Scopes: []string{"read", "write"}, Params: map[string]string{"resource": "tracker"}}
		h.SaveRefreshToken = func(old, rotated secret.Value) error {
			f.mu.Lock()
			defer f.mu.Unlock()
			if f.diskFull.Load() || f.item[upstream.FieldRefreshToken] != string(old.Reveal()) {
				return errors.New("not saved")
			}
			f.item[upstream.FieldRefreshToken] = string(rotated.Reveal())
			return nil
		}
	})
	f.setItem(item)
	return f
}

// sentWith makes a call and checks the access token that it arrived with.
func (f *oauthFixture) sentWith(call Call, token string) {
	f.t.Helper()
	f.succeeds(call)
	requests := f.upstream.Requests()
	equal(f.t, "token", requests[len(requests)-1].Header.Get("Authorization"), "Bearer "+token)
}

func (f *oauthFixture) expire() { f.account.token.renewAt = time.Now().Add(-time.Second) }

func TestClientCredentials(t *testing.T) {
	f := newOAuthFixture(t, map[string]string{"client_id": plugintest.ClientID, "client_secret": plugintest.ClientSecret + "\n"})
	echo := f.plan("echo", `{}`)
	f.sentWith(echo, "access-token-1")
	equal(t, "form", f.issuer.Grants()[0].Encode(), "grant_type=client_credentials&resource=tracker&scope=read+write")
	equal(t, "renewal", time.Until(f.account.token.renewAt).Round(10*time.Minute), time.Hour)
	f.expire()
	f.sentWith(echo, "access-token-2")

	f.onCalls(func(w http.ResponseWriter, r plugintest.Request, serve func(http.ResponseWriter)) {
		if r.Header.Get("Authorization") == "Bearer access-token-2" {
			w.WriteHeader(http.StatusUnauthorized)
		} else {
			serve(w)
		}
	})
	f.sentWith(echo, "access-token-3")
	equal(t, "calls", f.upstream.Calls("echo"), 3)

	f.upstream.Tool("leak", "", func(context.Context, *sdk.CallToolRequest) (*sdk.CallToolResult, error) {
		return plugintest.Text("access-token-1 access-token-3 " + plugintest.ClientSecret), nil
	})
	if got := f.succeeds(f.plan("leak", `{}`)); strings.Contains(got, "-") {
		t.Errorf("not masked: %s", got)
	}

	// The access token is still good, but it is no longer this item's.
	f.upstream.Requests()
	f.setItem(map[string]string{"client_id": plugintest.ClientID, "client_secret": firstToken})
	f.fails(echo, false, "invalid_client")
	f.setItem(map[string]string{"value": firstToken})
	f.fails(echo, false, "needs the field client_id")
	equal(t, "requests", len(f.upstream.Requests()), 0)
}

func TestRefreshTokenIsStoredBeforeUse(t *testing.T) {
	f := newOAuthFixture(t, map[string]string{"client_id": plugintest.ClientID, "refresh_token": plugintest.FirstRefresh})
	f.upstream.Intercept(func(w http.ResponseWriter, r plugintest.Request, serve func(http.ResponseWriter)) {
		f.mu.Lock()
		if want := strings.Replace(r.Header.Get("Authorization"), "Bearer access", "refresh", 1); f.item[upstream.FieldRefreshToken] != want {
			t.Errorf("%s arrived before %s was stored", r.Method, want)
		}
		f.mu.Unlock()
		serve(w)
	})
	echo := f.plan("echo", `{}`)
	session := f.current
	f.sentWith(echo, "access-token-1")

	f.expire()
	f.diskFull.Store(true)
	f.fails(echo, false, "could not be stored")
	f.fails(echo, false, "could not be stored")
	f.diskFull.Store(false)
	f.sentWith(echo, "access-token-2")
	equal(t, "session", f.current, session)

	// As after a restart, and with two plugins on the one item.
	f.upstream.Intercept(nil)
	var callers sync.WaitGroup
	for range 2 {
		c := New("p", f.settings, f.host)
		defer c.Close()
		for range 5 {
			callers.Go(func() {
				if _, err := c.Call(t.Context(), f.fetch, echo); err != nil {
					t.Error(err)
				}
			})
		}
	}
	callers.Wait()
}

func TestRefreshTokenThatCannotBeStoredIsNotSpent(t *testing.T) {
	f := newOAuthFixture(t, map[string]string{"client_id": plugintest.ClientID, "refresh_token": plugintest.FirstRefresh})
	f.host.SaveRefreshToken = nil
	f.fails(Call{Tool: "echo"}, false, "must be a stored item")
	equal(t, "grants", len(f.issuer.Grants()), 0)
}

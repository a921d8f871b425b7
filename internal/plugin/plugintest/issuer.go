package plugintest

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"sync"
)

// The one client that an Issuer knows, and its first refresh token.
const (
	ClientID     = "client-1"
	ClientSecret = "client-secret-Zk3v9Qw7"
	FirstRefresh = "refresh-token-0"
)

// Issuer is a token endpoint. Token N is "access-token-N". A refresh token is
// good once, and is replaced by "refresh-token-N".
type Issuer struct {
	Lifetime int // of access tokens, in seconds

	mu     sync.Mutex
	grants []url.Values
	reused bool
}

// Grants returns the forms of the requests that were granted.
func (i *Issuer) Grants() []url.Values {
	i.mu.Lock()
	defer i.mu.Unlock()
	return i.grants
}

func (i *Issuer) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	i.mu.Lock()
	defer i.mu.Unlock()
	w.Header().Set("Content-Type", "application/json")
	refuse := func(code string) {
		w.WriteHeader(http.StatusBadRequest)
		_ = json.NewEncoder(w).Encode(map[string]string{"error": code, "error_description": "you sent " + req.Form.Encode()})
	}
	id, clientSecret, basic := req.BasicAuth()
	refresh := req.FormValue("grant_type") == "refresh_token"
	if !basic {
		id, clientSecret = req.FormValue("client_id"), req.FormValue("client_secret")
	}
	if public := refresh && clientSecret == ""; id != ClientID || clientSecret != ClientSecret && !public {
		refuse("invalid_client")
		return
	}
	n := len(i.grants)
	// As real servers do, it takes a second use as theft and ends the account.
	if i.reused = i.reused || refresh && req.FormValue("refresh_token") != fmt.Sprint("refresh-token-", n); i.reused {
		refuse("invalid_grant")
		return
	}
	i.grants = append(i.grants, req.Form)
	next := ""
	if refresh {
		next = fmt.Sprint("refresh-token-", n+1)
	}
	_, _ = fmt.Fprintf(w, `{"token_type":"bearer","access_token":"access-token-%d","refresh_token":%q,"expires_in":%d}`, n+1, next, i.Lifetime)
}

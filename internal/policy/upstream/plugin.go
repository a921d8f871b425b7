package upstream

import (
	"errors"
	"net/netip"
	"net/textproto"
	"net/url"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"
)

// PluginSettings is the part of a policy's [plugin.NAME] table that says what to
// connect to, as whom, and which tools to offer.
type PluginSettings struct {
	URL    string  `toml:"url"`
	Item   string  `toml:"item"`
	Field  string  `toml:"field"`
	Header string  `toml:"header"`
	OAuth2 *OAuth2 `toml:"oauth2"`
	CAFile string  `toml:"ca_file"`

	Command []string `toml:"command"`
	Grant   string   `toml:"grant"`

	Tools []string `toml:"tools"`
}

// OAuth2 says where to exchange an item's client_id, client_secret and
// refresh_token fields for an access token.
type OAuth2 struct {
	TokenURL string            `toml:"token_url"`
	Scopes   []string          `toml:"scopes"`
	Params   map[string]string `toml:"params"` // such as resource or audience
}

// The fields of an OAuth 2 item.
const (
	FieldClientID     = "client_id"
	FieldClientSecret = "client_secret"
	FieldRefreshToken = "refresh_token"
)

// CheckPluginName reports whether a plugin's name can lead its tools' names: the
// first "__" in those must be the one that follows it.
func CheckPluginName(name string) error {
	if name == "" || len(name) > 24 || strings.ContainsFunc(name, UnsafeInName) || strings.Contains(name+"_", "__") {
		return errors.New(`the name must be up to 24 letters, digits, "-" and "_", with no "__" and no "_" at the end`)
	}
	return nil
}

// Check reports the first mistake in s. It does no I/O.
func (s PluginSettings) Check() error {
	switch {
	case len(s.Tools) == 0 || slices.Contains(s.Tools, ""):
		return errors.New(`tools is required, such as ["search_*", "get_issue"]`)
	case (s.URL == "") == (len(s.Command) == 0):
		return errors.New("exactly one of url and command is required")
	case s.URL != "":
		return s.checkHTTP()
	case s.Grant == "" || s.Command[0] == "":
		return errors.New("command needs a program, and a grant to run under")
	case s.Item != "" || s.Field != "" || s.Header != "" || s.OAuth2 != nil || s.CAFile != "":
		return errors.New("item, field, header, oauth2 and ca_file go with url; a command has what its grant gives")
	}
	return nil
}

func (s PluginSettings) checkHTTP() error {
	header := textproto.CanonicalMIMEHeaderKey(s.Header)
	switch {
	case !safeURL(s.URL):
		return errors.New("url " + safeURLRule)
	case s.Item == "":
		return errors.New("url needs item, the credential to send")
	case s.Grant != "":
		return errors.New("grant goes with command, not with url")
	case header != "" && !httpguts.ValidHeaderFieldName(header):
		return errors.New("header must be a header's name, such as X-Api-Key")
	case strings.HasPrefix(header, "Mcp-"), strings.HasPrefix(header, "Content-"),
		slices.Contains([]string{"Host", "Accept", "Connection", "Transfer-Encoding"}, header):
		return errors.New("header names one that the protocol uses")
	case s.OAuth2 == nil:
		return nil
	case s.Header != "" || s.Field != "":
		return errors.New("header and field do not go with oauth2")
	case !safeURL(s.OAuth2.TokenURL):
		return errors.New("oauth2.token_url " + safeURLRule)
	}
	for _, name := range []string{"grant_type", "scope", FieldClientID, FieldClientSecret, FieldRefreshToken} {
		if _, ok := s.OAuth2.Params[name]; ok {
			return errors.New("oauth2.params may not set " + name)
		}
	}
	return nil
}

const safeURLRule = "must be https, or http on a loopback address such as 127.0.0.1, with no user name or fragment"

func safeURL(text string) bool {
	u, err := url.Parse(text)
	if err != nil || u.Hostname() == "" || u.User != nil || u.Fragment != "" {
		return false
	}
	ip, _ := netip.ParseAddr(u.Hostname())
	return u.Scheme == "https" || u.Scheme == "http" && ip.IsLoopback()
}

// Allows reports whether tools admits the upstream's tool of that name.
func (s PluginSettings) Allows(tool string) bool {
	return slices.ContainsFunc(s.Tools, func(pattern string) bool { return Matches(pattern, tool) })
}

// MayOffer reports whether PLUGIN__name could be among the tools offered. A name
// that ends like a respelled one says too little of the upstream's to judge.
func (s PluginSettings) MayOffer(name string) bool {
	stem := strings.TrimRight(name, "0123456789abcdef")
	return s.Allows(name) || len(name)-len(stem) == 8 && strings.HasSuffix(stem, "_")
}

// Matches knows one wildcard: "*" is any text, slashes included.
func Matches(pattern, name string) bool {
	parts := strings.Split(pattern, "*")
	rest, ok := strings.CutPrefix(name, parts[0])
	if len(parts) == 1 {
		return ok && rest == ""
	}
	for _, part := range parts[1 : len(parts)-1] {
		if ok {
			_, rest, ok = strings.Cut(rest, part)
		}
	}
	return ok && strings.HasSuffix(rest, parts[len(parts)-1])
}

// UnsafeInName reports whether r may not be in the name of a tool.
func UnsafeInName(r rune) bool {
	return (r < 'a' || r > 'z') && (r < 'A' || r > 'Z') && (r < '0' || r > '9') && r != '_' && r != '-'
}

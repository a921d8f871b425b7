// Package rule parses a grant's network keys and decides what a run may reach.
// It is pure: it resolves no name and opens no file.
package rule

import (
	"cmp"
	"errors"
	"net/url"
	"slices"
	"strings"
)

// A Rule is "[METHODS] URL". In the path, * stands for text within one segment
// and a final ** for any rest, or none.
type Rule struct {
	text    string
	methods []string // empty for all
	tls     bool
	dest    Dest
	path    []string
}

// A Request is what rules judge. The query is no part of it.
type Request struct {
	Method string
	TLS    bool
	Dest   Dest
	Path   Path
}

// Parse parses a rule. Its errors do not repeat the text.
func Parse(text string) (Rule, error) {
	words := strings.Fields(text)
	if len(words) == 0 {
		return Rule{}, errors.New("want [METHODS] URL")
	}
	r := Rule{text: strings.Join(words, " ")}
	last := len(words) - 1
	for method := range strings.FieldsSeq(strings.ReplaceAll(strings.Join(words[:last], " "), ",", " ")) {
		if !isMethod(method) {
			return Rule{}, errors.New("want methods in upper case, such as GET,HEAD, and then one URL")
		}
		r.methods = append(r.methods, method)
	}
	u, err := url.Parse(words[last])
	switch {
	case err != nil || u.Scheme != "https" && u.Scheme != "http" || u.Host == "":
		return Rule{}, errors.New("want a URL that starts with https:// or http://")
	case u.User != nil:
		return Rule{}, errors.New("a rule may not hold a user or password")
	case strings.ContainsAny(words[last], "?#"):
		return Rule{}, errors.New("a rule may not hold a query or fragment: only the path is matched")
	}
	r.tls = u.Scheme == "https"
	if r.dest, err = newDest(u.Hostname(), cmp.Or(u.Port(), DefaultPort(r.tls))); err != nil {
		return Rule{}, err
	}
	path, err := ParsePath(cmp.Or(u.RawPath, u.EscapedPath(), "/"))
	if err != nil {
		return Rule{}, err
	}
	r.path = path.segments
	for i, segment := range r.path {
		if strings.Contains(segment, "**") && (segment != "**" || i != len(r.path)-1) {
			return Rule{}, errors.New("** may only be the whole last segment")
		}
	}
	return r, nil
}

// DefaultPort returns the port of https or of http.
func DefaultPort(tls bool) string {
	if tls {
		return "443"
	}
	return "80"
}

func isMethod(word string) bool {
	return word != "" && strings.Trim(word, "ABCDEFGHIJKLMNOPQRSTUVWXYZ-") == ""
}

func (r Rule) String() string { return r.text }

// MarshalText returns the rule as it was written.
func (r Rule) MarshalText() ([]byte, error) { return []byte(r.text), nil }

// UnmarshalText is Parse.
func (r *Rule) UnmarshalText(text []byte) (err error) {
	*r, err = Parse(string(text))
	return err
}

func (r Rule) hasMethod(method string) bool {
	return len(r.methods) == 0 || slices.Contains(r.methods, method)
}

// allows matches strictly.
func (r Rule) allows(req Request) bool {
	return r.tls == req.TLS && r.dest.Covers(req.Dest) && r.hasMethod(req.Method) && matchPath(r.path, req.Path.segments)
}

// denies matches generously, so that another spelling of a path, which the
// server may well accept, does not get round the rule.
func (r Rule) denies(req Request) bool {
	return r.dest.Covers(req.Dest) && r.hasMethod(req.Method) &&
		(matchPath(r.path, req.Path.segments) ||
			matchPath(lax(r.path, false), lax(req.Path.segments, false)) ||
			matchPath(lax(r.path, true), lax(req.Path.segments, true)))
}

package http

import (
	"cmp"
	"encoding/base64"
	"errors"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"unicode"
)

var (
	errOwnKey    = errors.New("it carries a credential other than this run's stand-in, or more than the stand-in")
	errNotHeader = errors.New("the value has a line end or another control character, so it cannot go in a header")
)

// A swap is the parts of a request that hold values.
type swap struct {
	headers http.Header
	query   string
	grants  []int  // whose values they are
	item    string // the first value's
}

// findSwaps puts the values of the keyed grants in place of their stand-ins.
//
// Where a value would be swapped, any other credential is refused: the command
// could use an account of its own at the same service to carry data out.
func (s *session) findSwaps(r *http.Request, keyed []int) (swap, error) {
	sw := swap{headers: http.Header{}, query: r.URL.RawQuery}
	keyed = slices.DeleteFunc(slices.Clone(keyed), func(i int) bool {
		return len(s.Grants[i].Credentials) == 0 && s.Grants[i].ClientCert == nil
	})
	if len(keyed) == 0 {
		return sw, nil
	}
	// replace returns one header or parameter as it is to be sent.
	replace := func(text string, known bool, listed func(int) bool, fill func(string, Credential) (string, bool)) (string, error) {
		if !known && !slices.ContainsFunc(keyed, listed) {
			return text, nil
		}
		for i, g := range s.Grants {
			for _, c := range g.Credentials {
				filled, ok := fill(text, c)
				if ok && slices.Contains(keyed, i) && listed(i) {
					sw.grants, sw.item = append(sw.grants, i), cmp.Or(sw.item, c.Item)
					return filled, nil
				}
				if ok {
					return text, nil // a stand-in out of place is just worthless
				}
			}
		}
		return "", errOwnKey
	}

	for name, values := range r.Header {
		listed := func(i int) bool {
			return slices.ContainsFunc(s.Set.Grants[i].SwapHeaders(), func(h string) bool { return fold(h) == fold(name) })
		}
		for n, value := range values {
			filled, err := replace(value, carriesKey(name), listed, fillHeader)
			if err != nil {
				return sw, err
			}
			if filled == value {
				continue
			}
			if strings.ContainsFunc(filled, unicode.IsControl) {
				return sw, errNotHeader
			}
			if sw.headers[name] == nil {
				sw.headers[name] = slices.Clone(values)
			}
			sw.headers[name][n] = filled
		}
	}

	pairs := strings.Split(r.URL.RawQuery, "&")
	for n, pair := range pairs {
		rawName, value, _ := strings.Cut(pair, "=")
		name, _ := url.QueryUnescape(rawName)
		listed := func(i int) bool { return slices.Contains(s.Set.Grants[i].Query, name) }
		filled, err := replace(value, carriesKey(name), listed, fillParameter)
		if err != nil {
			return sw, err
		}
		if filled != value {
			pairs[n] = rawName + "=" + filled
		}
	}
	sw.query = strings.Join(pairs, "&")
	return sw, nil
}

// carriesKey reports whether a header or parameter is a usual place for a
// credential, and so must not hold a foreign one even if the grant swaps elsewhere.
func carriesKey(name string) bool {
	switch strings.TrimPrefix(fold(name), "x-") {
	case "authorization", "api-key", "apikey", "goog-api-key", "auth-token", "access-token",
		"private-token", "job-token", "deploy-token", "vault-token":
		return true
	}
	return false
}

func fillParameter(text string, c Credential) (string, bool) {
	if decoded, _ := url.QueryUnescape(text); decoded != c.StandIn {
		return "", false
	}
	return url.QueryEscape(c.text()), true
}

// fillHeader accepts the stand-in alone, after a scheme as in "Bearer X" or
// `Token token="X"`, or as the whole user or password of Basic.
func fillHeader(text string, c Credential) (string, bool) {
	if scheme, encoded, _ := strings.Cut(text, " "); strings.EqualFold(scheme, "Basic") {
		if decoded, err := base64.StdEncoding.DecodeString(strings.TrimSpace(encoded)); err == nil {
			user, password, _ := strings.Cut(string(decoded), ":")
			if user != c.StandIn && password != c.StandIn {
				return "", false
			}
			if password == c.StandIn {
				password = c.text()
			} else {
				user = c.text()
			}
			return scheme + " " + base64.StdEncoding.EncodeToString([]byte(user+":"+password)), true
		}
	}
	before, after, found := strings.Cut(text, c.StandIn)
	lead := before
	if after == `"` && strings.HasSuffix(lead, `="`) {
		lead = lead[:len(lead)-1]
	} else if after != "" {
		return "", false
	}
	scheme, parameter, spaced := strings.Cut(lead, " ")
	name, assigned := strings.CutSuffix(strings.TrimLeft(parameter, " "), "=")
	if !found || lead != "" && (!spaced || !isWord(scheme) || !isWord(name) || assigned == (name == "")) {
		return "", false
	}
	return before + c.text() + after, true
}

func isWord(text string) bool {
	return !strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsLetter(r) && !strings.ContainsRune("-_0123456789", r) })
}

// text returns the value without the line end that a file may have given it.
func (c Credential) text() string { return strings.TrimRight(string(c.Value.Reveal()), "\r\n") }

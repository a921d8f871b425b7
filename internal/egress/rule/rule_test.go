package rule

import (
	"fmt"
	"math/rand/v2"
	"net/url"
	"slices"
	"strings"
	"testing"

	"github.com/pelletier/go-toml/v2"
)

func keys(t testing.TB, text string) *Keys {
	t.Helper()
	var k Keys
	if err := toml.Unmarshal([]byte(text), &k); err != nil {
		t.Fatal(err)
	}
	return &k
}

// judge decides "METHOD URL", and returns false if the path itself is refused.
func judge(s Set, line string) (Verdict, bool) {
	method, target, _ := strings.Cut(line, " ")
	scheme, rest, _ := strings.Cut(target, "://")
	host, raw, _ := strings.Cut(rest, "/")
	dest, err := ParseDest(host)
	if err != nil {
		dest, _ = newDest(host, DefaultPort(scheme == "https"))
	}
	path, err := ParsePath("/" + raw)
	if err != nil {
		return Verdict{}, false
	}
	v := s.Decide(Request{method, scheme == "https", dest, path})
	return v, v.Refused == ""
}

func TestDecide(t *testing.T) {
	s := Set{Grants: []Grant{{"g", keys(t, `
		http = ["GET, HEAD https://API.test/ok/**", "https://api.test/any/*/leaf", "PUT https://api.test/@acme%2f*", "https://api.test/rw/**"]
		deny = ["https://api.test/ok/*/keys/**", "https://api.test/ok/admin", "DELETE https://api.test/rw/**", "https://bad.cdn.test/**"]
		public = ["GET https://*.cdn.test/**", "GET https://*.test/public", "http://plain.example:8080/"]`)}}}
	for line, want := range map[string]bool{
		"GET https://api.test/ok":                  true,
		"GET https://api.test/ok/":                 true,
		"HEAD https://api.test:443/ok/a/b%2fc":     true,
		"GET https://api.test/%6fk//./a":           true,
		"POST https://api.test/any/a%2Fb/leaf":     true,
		"PUT https://api.test/@acme%2Fname":        true,
		"GET https://a.b.cdn.test/x":               true,
		"GET http://plain.example:8080/":           true,
		"POST https://api.test/ok":                 false,
		"GET https://api.test/okay":                false,
		"GET https://api.test/OK":                  false,
		"GET https://api.test/ok%2fa":              false,
		"GET https://api.test:8443/ok":             false,
		"GET http://api.test:443/ok":               false,
		"GET https://api.test/any/a/b/leaf":        false,
		"GET https://api.test/any//leaf":           false,
		"PUT https://api.test/@acme2%2fname":       false,
		"GET https://api.test/public":              false,
		"GET https://cdn.test/x":                   false,
		"GET https://xcdn.test/x":                  false,
		"GET https://bad.cdn.test/x":               false,
		"GET https://api.test/ok/../secret":        false,
		"GET https://api.test/ok/%2e%2e/secret":    false,
		"GET https://api.test/ok/..%2fsecret":      false,
		"GET https://api.test/ok/..%5csecret":      false,
		"GET https://api.test/ok/..;/secret":       false,
		"GET https://api.test/ok/%252e%252e/x":     false,
		"GET https://api.test/ok/a%00":             false,
		"GET https://api.test/ok/admin":            false,
		"GET https://api.test/ok/admin/":           false,
		"GET https://api.test/ok//%61dmin":         false,
		"GET https://api.test/ok/ADMIN;v=1":        false,
		"GET https://api.test/ok/a%2fkeys":         false,
		"GET https://api.test/ok/a%2fb/keys/1":     false,
		"GET https://api.test/ok/a/key%C5%BF":      false,
		"DELETE https://api.test/rw/a":             false,
		"delete https://api.test/rw/a":             false,
		"TRACE https://api.test/rw/a":              false,
		"CONNECT https://api.test/rw/a":            false,
		"PROPFIND https://api.test/rw/a%20b/c.txt": true,
	} {
		if v, got := judge(s, line); got != want {
			t.Errorf("%s: allowed %v (%s)", line, got, v.Refused)
		}
	}
	if v, _ := judge(s, "GET https://api.test/ok/admin"); !strings.Contains(v.Refused, `"https://api.test/ok/admin"`) {
		t.Errorf("the refusal does not name the rule: %s", v.Refused)
	}
	if v, _ := judge(s, "GET https://a.cdn.test/"); len(v.Keyed) > 0 {
		t.Error("a public rule lets a credential go")
	}
}

func TestCanonicalPath(t *testing.T) {
	for raw, want := range map[string]string{
		"/": "/", "/@scope%2fname": "/@scope%2fname", "/a/%2E%2e/b/.": "/b/", "/../a//b": "/a/b",
		"/%7Eu/a%20b": "/~u/a%20b", `/a"b{é}`: "/a%22b%7B%C3%A9%7D", "/main...topic": "/main...topic",
	} {
		if got, err := ParsePath(raw); err != nil || got.String() != want {
			t.Errorf("%s: got %s, %v", raw, got, err)
		}
	}
}

func TestBadRulesAreRefusedWithoutEcho(t *testing.T) {
	for _, text := range []string{
		"", "canary.test", "get https://canary.test/", "ftp://canary.test/", "https://u:canary@a.test/",
		"https://a.test/?canary", "https://a.test/**/canary", "https://a.test/canary**", "https://*/canary",
		"https://a*.test/canary", "https://a.test:0/canary", "https://[::1]/canary", "https://0x7f.1/canary",
		"https://2130706433/canary", "https://0.0.0.0/canary", "https://é.test/canary", "https://a.test/%canary%",
		"https://a.test/ https://canary.test/",
	} {
		if _, err := Parse(text); err == nil || strings.Contains(err.Error(), "canary") {
			t.Errorf("%q: %v", text, err)
		}
	}
}

func TestCheck(t *testing.T) {
	const api = "http = ['https://a.test/**']\n"
	for text, want := range map[string]string{
		api + "public = ['https://*.test/**']\nconnect = ['a.test:22']\nheaders = ['X-Api_Key2']": "",

		"http = ['http://a.test/**']":                              "http",
		"http = ['https://*.a.test/**']":                           "http",
		api + "public = ['https://a.test/x']":                      "public",
		api + "connect = ['a.test:443']":                           "connect",
		"connect = ['*.test:443']\ndeny = ['https://b.test/x']":    "connect",
		"public = ['https://a.test:81/', 'http://a.test:81/path']": "http",
		api + "headers = ['Host']":                                 "headers",
		api + "headers = ['A: b']":                                 "headers",
		api + "query = ['']":                                       "query",
		"query = ['key']":                                          "query",
	} {
		got := ""
		if p := keys(t, text).Check(true); p != nil {
			got = p.Key
		}
		if got != want {
			t.Errorf("%s: fault in %q, want %q", text, got, want)
		}
	}
	if keys(t, "http = ['http://*.a.test/**']").Check(false) != nil || keys(t, api+"headers = ['X']").Check(false) == nil {
		t.Error("wrong for a grant that is not brokered")
	}
}

func TestWarnings(t *testing.T) {
	for text, want := range map[string]string{
		"http = ['GET https://a.test/**']":                                  "",
		"http = ['POST https://a.test/v2/graphql']":                         "GraphQL",
		"http = ['POST https://a.test/api/**']":                             "GraphQL",
		"http = ['https://a.test/api/**']\ndeny = ['https://a.test/api/*']": "",
		"http = ['GET https://a.test']":                                     "only the path /",
		"http = ['GET https://a.test/x']\ndeny = ['https://b.test/x']":      "denies nothing",
	} {
		if got := strings.Trim(fmt.Sprint(keys(t, text).Warnings(true)), "[]"); !strings.Contains(got, want) || (got == "") != (want == "") {
			t.Errorf("%s: got %q", text, got)
		}
	}
}

// Adding a secret to a run never widens what a real value can reach. A value in
// the sandbox goes wherever the run does; a brokered one, where it is swapped.
func TestAnotherSecretNeverWidensReach(t *testing.T) {
	random := rand.New(rand.NewPCG(4, 4))
	pick := func(from ...string) string { return from[random.IntN(len(from))] }
	rules := func() (all []Rule) {
		for range random.IntN(3) {
			r, _ := Parse(pick("", "GET ", "POST ") + pick("https", "https", "http") + "://" +
				pick("a.test", "x.a.test", "*.a.test", "*.test") + ":443" + pick("/**", "/**", "/p/**", "/*", "/p/q"))
			all = append(all, r)
		}
		return all
	}
	grant := func(brokered bool) Grant {
		for {
			k := &Keys{HTTP: rules(), Public: rules(), Deny: rules()}
			if random.IntN(3) == 0 {
				k.Connect = []Dest{{pick("a.test", "x.a.test", "*.a.test", "*.test"), 443}}
			}
			if k.Check(brokered) == nil {
				return Grant{"g", k}
			}
		}
	}
	allowed := 0
	for range 20000 {
		separate := random.IntN(2) == 0
		after := Set{Separate: separate}
		for range 2 + random.IntN(2) {
			after.Grants = append(after.Grants, grant(separate))
		}
		// The last secret may also be what ends the exception.
		before := Set{after.Grants[:len(after.Grants)-1], separate}
		after.Separate = separate && random.IntN(4) > 0
		dest := Dest{pick("a.test", "x.a.test", "y.a.test"), 443}
		line := pick("GET", "POST") + " " + pick("https", "https", "http") + "://" + dest.String() + pick("/p", "/p/q", "/r")
		was, wasOK := judge(before, line)
		now, nowOK := judge(after, line)
		if nowOK {
			allowed++
		}
		for i := range before.Grants {
			if slices.Contains(now.Keyed, i) && !slices.Contains(was.Keyed, i) {
				t.Fatalf("%s: a credential goes further under %+v", line, after)
			}
		}
		if after.Separate {
			continue
		}
		if nowOK && !wasOK || after.Reach(dest) != Closed && before.Reach(dest) == Closed ||
			after.Reach(dest) == Opaque && before.Reach(dest) != Opaque || after.Exact(dest) && !before.Exact(dest) {
			t.Fatalf("%s: the run reaches further under %+v", line, after)
		}
	}
	if allowed < 2000 {
		t.Errorf("only %d requests were allowed, which tests too little", allowed)
	}
}

func FuzzRule(f *testing.F) {
	f.Add("GET,HEAD https://a.test/ok/**", "/ok/%2e%2e/@a%2fb;c")
	f.Add("https://*.a.test:8443/*/x*y", "/a//./x%41y")
	f.Fuzz(func(t *testing.T, text, raw string) {
		path, err := ParsePath(raw)
		if err != nil {
			return
		}
		again, err := ParsePath(path.String())
		if err != nil || again.String() != path.String() || !slices.Equal(again.segments, path.segments) {
			t.Fatalf("%q is not canonical: %q, %v", path, again, err)
		}
		if sent, err := url.ParseRequestURI(path.String()); err != nil || sent.RequestURI() != path.String() {
			t.Fatalf("%q would not be sent as judged", path)
		}
		if r, err := Parse(text); err == nil {
			if req := (Request{"GET", r.tls, r.dest, path}); r.allows(req) && !r.denies(req) {
				t.Fatalf("as a deny rule, %q misses %q", text, raw)
			}
		}
	})
}

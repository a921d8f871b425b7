package rule

import (
	"fmt"
	"net/netip"
	"net/textproto"
	"slices"
	"strings"
)

// Keys are the network keys of one grant.
type Keys struct {
	HTTP       []Rule   `toml:"http"`
	Deny       []Rule   `toml:"deny"`
	Public     []Rule   `toml:"public"`
	Connect    []Dest   `toml:"connect"`
	Headers    []string `toml:"headers"`
	Query      []string `toml:"query"`
	CAFile     string   `toml:"ca_file"`
	ClientCert string   `toml:"client_cert"`
}

// Network is the policy's [network] table.
type Network struct {
	CAFiles []string          `toml:"ca_files"`
	Hosts   map[string]string `toml:"hosts"`
}

// A Problem is a fault in the key that it names.
type Problem struct{ Key, Text string }

func (p *Problem) Error() string { return p.Key + ": " + p.Text }

func problem(key string, index int, text string) *Problem {
	return &Problem{key, fmt.Sprintf("entry %d %s", index+1, text)}
}

// Check returns the first fault in n, or nil.
func (n *Network) Check() *Problem {
	if i := slices.Index(n.CAFiles, ""); i >= 0 {
		return problem("ca_files", i, "is empty")
	}
	for host, address := range n.Hosts {
		if name, ok := Name(host); !ok || name != host {
			return &Problem{"hosts", "want exact host names in lower case"}
		}
		if _, err := netip.ParseAddr(address); err != nil {
			return &Problem{"hosts", "want an IP address, with no port, for " + host}
		}
	}
	return nil
}

// SwapHeaders returns the headers in which a stand-in is swapped.
func (k *Keys) SwapHeaders() []string {
	if k.Headers == nil {
		return []string{"Authorization"}
	}
	return k.Headers
}

// Check returns the first fault in k, or nil.
func (k *Keys) Check(brokered bool) *Problem {
	// A table in place of a string decodes to nothing.
	for key, rules := range map[string][]Rule{"http": k.HTTP, "public": k.Public, "deny": k.Deny} {
		if i := slices.IndexFunc(rules, func(r Rule) bool { return r.text == "" }); i >= 0 {
			return problem(key, i, "is not a string")
		}
	}
	if i := slices.Index(k.Connect, Dest{}); i >= 0 {
		return problem("connect", i, "is not a string")
	}
	for i, r := range k.HTTP {
		if (brokered || k.ClientCert != "") && (!r.tls || r.dest.Wild()) {
			return problem("http", i, "needs https and an exact host, since a credential is sent there; public takes the rest")
		}
	}
	for i, r := range k.Public {
		if covering(k.HTTP, r.dest) != nil {
			return problem("public", i, "has a host and port that http names")
		}
	}
	inspected := slices.Concat(k.HTTP, k.Public)
	for _, r := range inspected {
		if slices.ContainsFunc(inspected, func(o Rule) bool { return o.tls != r.tls && o.dest.Covers(r.dest) }) {
			return &Problem{"http", "one host and port cannot take both https and http"}
		}
	}
	for i, d := range k.Connect {
		if covering(inspected, d) != nil {
			return problem("connect", i, "has a host and port that http or public names")
		}
		for _, r := range k.Deny {
			if (d.Covers(r.dest) || r.dest.Covers(d)) && covering(inspected, r.dest) == nil {
				return problem("connect", i, "is opaque TCP, so deny cannot apply to it")
			}
		}
	}
	return k.checkSwap(brokered)
}

func (k *Keys) checkSwap(brokered bool) *Problem {
	if !brokered || len(k.HTTP) == 0 {
		const text = "only a brokered grant with http rules swaps a stand-in"
		if k.Headers != nil {
			return &Problem{"headers", text}
		}
		if k.Query != nil {
			return &Problem{"query", text}
		}
	}
	for i, name := range k.Headers {
		if !isMethod(strings.Map(digitsAsLetters, strings.ToUpper(name))) {
			return problem("headers", i, "is not a header name")
		}
		switch textproto.CanonicalMIMEHeaderKey(name) {
		case "Host", "Connection", "Content-Length", "Transfer-Encoding", "Te", "Trailer", "Upgrade", "Proxy-Authorization":
			return problem("headers", i, "is a header that is not passed on")
		}
	}
	if i := slices.Index(k.Query, ""); i >= 0 {
		return problem("query", i, "is empty")
	}
	return nil
}

func digitsAsLetters(r rune) rune {
	if strings.ContainsRune("0123456789_.", r) {
		return 'X'
	}
	return r
}

// Warnings returns the places where k allows more, or less, than it seems to.
func (k *Keys) Warnings(brokered bool) []Problem {
	var all []Problem
	warn := func(key string, r Rule, text string) { all = append(all, Problem{key, fmt.Sprintf("%q %s", r, text)}) }
	for _, r := range k.HTTP {
		switch {
		case len(r.methods) == 0 && slices.Equal(r.path, []string{"**"}) && len(k.Deny) == 0:
			warn("http", r, "allows every request, also GraphQL and any that mints a new credential: list methods and paths, or add deny")
		case k.reachesRPC(r):
			warn("http", r, "can reach an endpoint, such as GraphQL, that takes its action from the body: only the token's own scopes limit that")
		}
	}
	for key, rules := range map[string][]Rule{"http": k.HTTP, "public": k.Public} {
		for _, r := range rules {
			if slices.Equal(r.path, []string{""}) {
				warn(key, r, "matches only the path /: end it with /** for more")
			}
			if !brokered && (!r.tls || r.dest.Wild()) {
				warn(key, r, "lets the value leave in clear text or for any host under a wildcard")
			}
		}
	}
	inspected := slices.Concat(k.HTTP, k.Public)
	for _, r := range k.Deny {
		if !slices.ContainsFunc(inspected, func(o Rule) bool { return o.dest.Covers(r.dest) || r.dest.Covers(o.dest) }) {
			warn("deny", r, "denies nothing: no http or public rule has its host and port")
		} else if slices.Equal(r.path, []string{""}) {
			warn("deny", r, "denies only the path /: end it with /** for more")
		}
	}
	if len(k.Query) > 0 {
		all = append(all, Problem{"query", "puts the value in URLs, which servers often log"})
	}
	return all
}

// reachesRPC reports whether r names an endpoint that is known to serve every
// action at one URL, or covers a usual place of one, and no deny rule closes it.
func (k *Keys) reachesRPC(r Rule) bool {
	candidates := [][]string{{"graphql"}, {"api", "graphql"}}
	if slices.ContainsFunc(lax(r.path, false), func(s string) bool {
		return strings.Contains(s, "graphql") || slices.Contains([]string{"gql", "rpc", "jsonrpc", "xmlrpc", "mcp"}, s)
	}) {
		candidates = append(candidates, r.path)
	}
	return slices.ContainsFunc(candidates, func(segments []string) bool {
		req := Request{"POST", r.tls, r.dest, Path{segments: segments}}
		return r.allows(req) && !slices.ContainsFunc(k.Deny, func(d Rule) bool { return d.denies(req) })
	})
}

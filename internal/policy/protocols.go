package policy

import (
	"slices"
	"strings"

	"abadge-sandbox/internal/egress/rule"
	"abadge-sandbox/internal/pattern"
	"abadge-sandbox/internal/policy/protocol"
)

// ProtocolKeys are exported so that the TOML library fills them in.
type ProtocolKeys struct {
	SSH      *protocol.SSHConfig      `toml:"ssh"`
	AWS      *protocol.AWSConfig      `toml:"aws"`
	Postgres *protocol.PostgresConfig `toml:"postgres"`
}

// Protocol is what the keeper speaks with a grant's item, other than HTTP. At
// most one of the rules is set.
type Protocol struct {
	SSH        *protocol.SSH
	AWS        *protocol.AWS
	Postgres   *protocol.Postgres
	KnownHosts string // a key of Policy.Sources
}

func (c *compiler) protocol(key Key, g *Grant, keys grantKeys, params pattern.Params) {
	names := slices.DeleteFunc([]string{"ssh", "aws", "postgres"}, func(name string) bool { return !c.has(key.With(name)) })
	if keys.ClientCert != "" && len(keys.HTTP) == 0 && keys.AWS == nil && keys.Postgres == nil {
		c.fail(key.With("client_cert"), "needs an http rule, aws or postgres to say where it is presented")
	}
	if len(names) == 0 {
		return
	}
	at := key.With(names[0])
	for _, other := range append(names[1:], "http", "field") {
		if c.has(key.With(other)) {
			c.fail(key.With(other), "not allowed beside %s, which uses the whole item", names[0])
		}
	}
	var rules interface{ Destinations() []string }
	var err error
	switch {
	case g.Level != Brokered:
		c.fail(at, "not allowed at the level %s", g.Level)
		return
	case keys.SSH != nil:
		g.SSH, err = keys.SSH.Compile(params)
		rules, g.KnownHosts = g.SSH, c.publicSource(at.With("known_hosts"), keys.SSH.KnownHosts)
	case keys.AWS != nil:
		g.AWS, err = keys.AWS.Compile()
		rules = g.AWS
	case keys.Postgres != nil:
		g.Postgres, err = keys.Postgres.Compile()
		rules = g.Postgres
	default:
		c.fail(at, "is empty")
		return
	}
	if err != nil {
		// Compile's errors start with the key at fault.
		name, problem, _ := strings.Cut(err.Error(), ": ")
		c.fail(at.With(name), "%s", problem)
		return
	}
	g.WholeItem = true
	denied := (&rule.Keys{Public: keys.Deny}).Dests()
	for _, text := range rules.Destinations() {
		dest, err := rule.ParseDest(text)
		if err != nil {
			c.fail(at, "%v", err)
			return
		}
		// Neither may look as if it limited what the broker does.
		if slices.Contains(g.Rules.Dests(), dest) || slices.ContainsFunc(denied, func(d rule.Dest) bool {
			return (d.Covers(dest) || dest.Covers(d)) && !slices.Contains(g.Rules.Dests(), d)
		}) {
			c.fail(at, "serves %s, where public, connect and deny have no effect", dest)
			return
		}
		g.Dests = append(g.Dests, dest)
	}
	c.adviseProtocol(at, keys)
}

func (c *compiler) adviseProtocol(at Key, keys grantKeys) {
	if keys.AWS != nil && keys.AWS.SessionPolicy == "" && keys.AWS.Endpoint == "" {
		c.warn(at, "with no role_arn and session_policy, the agent can do in these services all that IAM lets the item do")
	}
	if keys.SSH == nil {
		return
	}
	if keys.SSH.Commands == nil {
		c.warn(at, "with no commands, the agent can do all that the remote account can, such as adding a key of its own")
	}
	for _, words := range keys.SSH.Commands {
		if program := interpreter(words[0]); program != "" {
			c.warn(at.With("commands"), "%s is a shell or interpreter: a parameter or stdin may become any remote command", program)
			break
		}
	}
}

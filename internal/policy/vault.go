package policy

import (
	"fmt"
	"net/url"
	"slices"

	"abadge-sandbox/internal/egress/rule"
	"abadge-sandbox/internal/policy/upstream"
)

// Vault is the server that items with the key vault are read from.
type Vault struct {
	upstream.VaultSettings
	Credential, CA string // keys of Policy.Sources, or empty
	Fingerprint    string
}

// upstream checks a URL that the keeper itself sends a credential to, and
// returns what [network] says of its host.
func (c *compiler) upstream(key Key, address string) string {
	u, _ := url.Parse(address) // the table's own check has passed it
	dest, err := rule.ParseDest(u.Hostname() + ":443")
	if err != nil || dest.Wild() {
		c.fail(key, "want a name or an IPv4 address as the host")
	}
	if u.Scheme == "http" {
		c.warn(key, "with http, any account that binds the port while its server is down receives the credential; prefer https")
	}
	return c.Network.Hosts[dest.Host]
}

func (c *compiler) vault() {
	key, s := Key{"vault"}, c.doc.Vault
	if s == nil {
		return
	}
	var route string
	if err := s.Check(); err != nil {
		c.fail(key, "%v", err)
	} else {
		route = c.upstream(key.With("address"), s.Address)
	}
	v := &Vault{VaultSettings: *s}
	switch {
	case s.TokenFile != "":
		v.Credential = c.source(key.With("token_file"), s.TokenFile)
	case s.AppRole.SecretIDFile != "":
		v.Credential = c.source(key.With("approle", "secret_id_file"), s.AppRole.SecretIDFile)
	case s.JWT.File != "":
		v.Credential = c.source(key.With("jwt", "file"), s.JWT.File)
	case s.JWT.Env != "" && !isIdentifier(s.JWT.Env):
		c.fail(key.With("jwt", "env"), "want the name of a variable")
	}
	if s.CAFile != "" {
		v.CA = c.publicSource(key.With("ca_file"), s.CAFile)
	}
	for name, g := range c.doc.Grant {
		if s.JWT.Env != "" && slices.Contains(g.PassEnv, s.JWT.Env) {
			c.fail(Key{"grant", name, "pass_env"}, "%s holds the credential for Vault", s.JWT.Env)
		}
	}
	v.Fingerprint = fingerprint([]string{fingerprint(s), c.Sources[v.Credential].Path, c.Sources[v.CA].Path, route})
	c.Vault = v
}

func (c *compiler) vaultItem(key Key, it *Item, at upstream.Location) {
	if err := at.Check(); err != nil {
		c.fail(key, "%v", err)
	} else if c.Vault == nil {
		c.fail(key, "needs a [vault] table")
	} else {
		it.Vault, it.Fingerprint = &at, it.Fingerprint+c.Vault.Fingerprint
	}
}

// Terms sums up who may use the secret at a location in Vault, and how. A value
// read under other terms does not stand in during an outage.
func (p *Policy) Terms(at upstream.Location) string {
	var terms []string
	for _, it := range p.Items {
		if it.Vault == nil || *it.Vault != at {
			continue
		}
		terms = append(terms, it.ID+it.Fingerprint)
		for _, a := range p.Agents {
			for _, g := range a.GrantsFor(it.Ref) {
				terms = append(terms, fmt.Sprintln(g.Name, g.Fingerprint, g.Expires, g.MaxUses, g.Rate))
			}
		}
		for _, plugin := range p.Plugins {
			if plugin.Target.ID == it.ID || plugin.Target.String() == it.String() {
				terms = append(terms, fmt.Sprintln(plugin.Name, plugin.Fingerprint, plugin.Enabled, plugin.Rate))
			}
		}
	}
	slices.Sort(terms)
	return fingerprint(terms)
}

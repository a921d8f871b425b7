package policy

import (
	"fmt"
	"maps"
	"slices"
	"strconv"

	"abadge-sandbox/internal/egress/rule"
	"abadge-sandbox/internal/item"
)

// Network is what the whole policy says of upstreams.
type Network struct {
	Hosts   map[string]string // fixed addresses
	CAFiles []string          // keys of Policy.Sources
}

// Reach is the network of one grant.
type Reach struct {
	Rules *rule.Keys
	// Dests are all the destinations: those of Rules, and a protocol broker's.
	Dests      []rule.Dest
	CAFile     string   // a key of Policy.Sources
	ClientCert item.Ref // zero if there is none
	// WholeItem means that the keeper uses the item's fields together, so that no
	// one of them is picked and none is swapped for a stand-in.
	WholeItem bool
}

// Set returns the network rules of p's grants, in their order.
func (p *Plan) Set() rule.Set {
	set := rule.Set{Separate: p.Level == Brokered && p.Output}
	for _, g := range p.Grants {
		set.Grants = append(set.Grants, rule.Grant{Name: g.Name, Keys: g.Rules})
	}
	return set
}

func (c *compiler) network() {
	key := Key{"network"}
	if problem := c.doc.Network.Check(); problem != nil {
		c.fail(key.With(problem.Key), "%s", problem.Text)
	}
	c.Network.Hosts = c.doc.Network.Hosts
	for i, path := range c.doc.Network.CAFiles {
		c.Network.CAFiles = append(c.Network.CAFiles, c.publicSource(key.With("ca_files", strconv.Itoa(i+1)), path))
	}
}

// mergeNetwork adds one file's keys. decode has refused what two files both set.
func (c *compiler) mergeNetwork(more rule.Network) {
	n := &c.doc.Network
	n.CAFiles = append(n.CAFiles, more.CAFiles...)
	if more.Hosts != nil {
		n.Hosts = more.Hosts
	}
}

// networkOf returns the part of [network] that bears on g's runs.
func (c *compiler) networkOf(g *Grant) string {
	if len(g.Dests) == 0 {
		return ""
	}
	hosts := maps.Clone(c.Network.Hosts)
	maps.DeleteFunc(hosts, func(host, _ string) bool {
		return !slices.ContainsFunc(g.Dests, func(d rule.Dest) bool { return d.Covers(rule.Dest{Host: host, Port: d.Port}) })
	})
	return fmt.Sprint(c.doc.Network.CAFiles, hosts)
}

// publicSource is source for a file that is no secret, but must not be forged.
func (c *compiler) publicSource(key Key, path string) string {
	name := c.source(key, path)
	source := c.Sources[name]
	source.Public = true
	c.Sources[name] = source
	return name
}

func (c *compiler) reach(key Key, g *Grant, keys grantKeys) {
	rules, brokered := &keys.Keys, g.Level == Brokered
	g.Rules, g.Dests = rules, rules.Dests()
	if problem := rules.Check(brokered); problem != nil {
		c.fail(key.With(problem.Key), "%s", problem.Text)
		return
	}
	for _, warning := range rules.Warnings(brokered) {
		c.warn(key.With(warning.Key), "%s", warning.Text)
	}
	if rules.CAFile != "" {
		g.CAFile = c.publicSource(key.With("ca_file"), rules.CAFile)
	}
	if rules.ClientCert != "" {
		var err error
		if g.ClientCert, err = item.ParseRef(rules.ClientCert); err != nil {
			c.fail(key.With("client_cert"), "%v", err)
		}
		if g.WholeItem = g.ClientCert == g.Target; g.WholeItem && !brokered {
			c.fail(key.With("client_cert"), "names the item that this grant puts into the sandbox; make the grant brokered")
		}
	}
}

// adviseReach follows everything that can add to g.Dests.
func (c *compiler) adviseReach(key Key, g *Grant) {
	if g.Level == Brokered && len(g.Rules.HTTP) == 0 && len(g.Dests) == len(g.Rules.Dests()) {
		c.warn(key.With("level"), "no http rule or broker uses the value, so the stand-in works nowhere")
	}
	if g.Level != Brokered && slices.ContainsFunc(g.Rules.Connect, rule.Dest.Wild) {
		c.warn(key.With("connect"), "lets the value leave for any host under a wildcard")
	}
}

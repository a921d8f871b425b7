package policy

import (
	"cmp"
	"time"

	"abadge-sandbox/internal/item"
	"abadge-sandbox/internal/policy/upstream"
)

// A key that is tagged json:"-" stays out of the plugin's fingerprint.
type pluginKeys struct {
	upstream.PluginSettings
	Agent   string `toml:"agent"`
	Enabled *bool  `toml:"enabled" json:"-"`
	Rate    string `toml:"rate" json:"-"`
	Timeout string `toml:"timeout" json:"-"`
}

// Plugin lets one agent call some tools of another MCP server.
type Plugin struct {
	upstream.PluginSettings
	Name    string
	Agent   *Agent
	Enabled bool
	Target  item.Ref // the credential: its own item, or its grant's
	Under   *Grant   // what a command runs under; nil with a url
	CA      string   // a key of Policy.Sources, or empty
	Rate    Rate
	Timeout time.Duration // of one call
	// Fingerprint changes with the connection, the account or the tools, and such
	// a change ends the calls in progress.
	Fingerprint string
}

func (c *compiler) plugin(name string, keys pluginKeys) {
	key := Key{"plugin", name}
	p := &Plugin{PluginSettings: keys.PluginSettings, Name: name, Agent: c.Agents[keys.Agent], Enabled: *cmp.Or(keys.Enabled, new(true))}
	if err := cmp.Or(upstream.CheckPluginName(name), keys.Check()); err != nil {
		c.fail(key, "%v", err)
		return
	}
	if p.Agent == nil {
		c.fail(key.With("agent"), "want the name of an [agent.NAME] table")
		return
	}
	p.Rate = c.rate(key.With("rate"), cmp.Or(keys.Rate, "600/m"))
	var err error
	if p.Timeout, err = time.ParseDuration(cmp.Or(keys.Timeout, "10m")); err != nil || p.Timeout <= 0 {
		c.fail(key.With("timeout"), `want a duration such as "90s", "10m" or "2h"`)
	}
	p.Fingerprint = fingerprint(keys) + fingerprint(c.doc.Agent[keys.Agent])
	if p.URL == "" {
		c.pluginGrant(key.With("grant"), p)
	} else {
		c.pluginConnection(key, p)
	}
	c.Plugins[name] = p
}

func (c *compiler) pluginConnection(key Key, p *Plugin) {
	var err error
	if p.Target, err = item.ParseRef(p.Item); err != nil {
		c.fail(key.With("item"), "%v", err)
	}
	route := []string{c.upstream(key.With("url"), p.URL)}
	if p.OAuth2 != nil {
		route = append(route, c.upstream(key.With("oauth2", "token_url"), p.OAuth2.TokenURL))
	}
	if p.CAFile != "" {
		p.CA = c.publicSource(key.With("ca_file"), p.CAFile)
	} else {
		route = append(route, c.doc.Network.CAFiles...)
	}
	p.Fingerprint += fingerprint(route)
}

func (c *compiler) pluginGrant(key Key, p *Plugin) {
	g := c.Grants[p.Grant]
	switch {
	case g == nil || g.Agent != p.Agent:
		c.fail(key, "want the name of one of the agent's grants")
		return
	case g.Level != Brokered || !g.Output:
		c.fail(key, "want a brokered grant with output = true, since the model reads what the command writes")
	case c.doc.Grant[g.Name].Item == "":
		c.fail(key, "want a grant of one item, not of a profile")
	case g.Stdin || len(g.Commands) == 0:
		c.warn(key, "the agent can use this grant itself, which tools does not limit; give the grant commands and stdin = false")
	}
	p.Under, p.Target, p.Field, p.Fingerprint = g, g.Target, g.Field, p.Fingerprint+g.Fingerprint
}

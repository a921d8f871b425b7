package keeper

import (
	"fmt"
	"slices"

	"abadge-sandbox/internal/policy"
	"abadge-sandbox/internal/wire"
)

// listGrants describes the same Grant values that the gate decides by.
func (k *Keeper) listGrants(c *call, _ wire.None) (wire.Grants, error) {
	result := wire.Grants{Agent: c.agent.Name, Workspace: c.agent.Workspace, Grants: []wire.Grant{}}
	if k.singleUser() {
		result.Notes = append(result.Notes, SingleUserWarning)
	}
	usage := k.usage()
	for _, g := range c.agent.Grants {
		entry := describe(g, usage)
		if err := k.unusable(c.policy, g, usage); err != nil {
			entry.Usable, entry.Reason = false, k.public(err).Message
		}
		result.Grants = append(result.Grants, entry)
	}
	result.Plugins = k.describePlugins(c)
	return result, nil
}

func describe(g *policy.Grant, usage policy.Usage) wire.Grant {
	entry := wire.Grant{
		Name: g.Name, Level: g.Level.String(), Description: g.Description, Usable: true,
		Delivery: g.Delivery, Env: g.Env, Field: g.Field, Params: g.Params, Stdin: g.Stdin, PassEnv: g.PassEnv,
		Workspace: g.Workspace.String(), Keep: g.Keep, Output: g.Output, Rate: g.Rate.Text, TimeoutSeconds: g.Timeout.Seconds(),
	}
	entry.HTTP, entry.Deny, entry.Public, entry.Connect = texts(g.Rules.HTTP), texts(g.Rules.Deny), texts(g.Rules.Public), texts(g.Rules.Connect)
	if g.Level == policy.Brokered && len(entry.HTTP) > 0 && !g.WholeItem {
		entry.Headers, entry.Query = g.Rules.SwapHeaders(), g.Rules.Query
	}
	describeProtocol(g, &entry)
	if entry.Item = g.Target.String(); isProfile(g.Target) {
		entry.Profile = g.Target.Profile
	}
	for _, command := range g.Commands {
		entry.Commands = append(entry.Commands, command.Words)
	}
	if !g.Expires.IsZero() {
		entry.Expires = wire.Timestamp(g.Expires)
	}
	if g.MaxUses > 0 {
		entry.UsesLeft = new(max(0, g.MaxUses-usage.Uses(g)))
	}
	return entry
}

func texts[T fmt.Stringer](list []T) (all []string) {
	for _, v := range list {
		all = append(all, v.String())
	}
	return all
}

// unusable says why every call under g would be refused now, or returns nil.
func (k *Keeper) unusable(p *policy.Policy, g *policy.Grant, usage policy.Usage) error {
	if err := g.Lapsed(usage); err != nil {
		return err
	}
	if k.locked.Load() {
		return errLocked()
	}
	items, err := k.targeted(p, g.Target)
	if err == nil && !slices.ContainsFunc(items, func(f found) bool { return f.exists }) {
		return wire.Fault("there is no such item, or none in the profile")
	}
	return err
}

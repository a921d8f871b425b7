package keeper

import (
	"bytes"
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"golang.org/x/time/rate"

	"abadge-sandbox/internal/audit"
	"abadge-sandbox/internal/item"
	"abadge-sandbox/internal/plugin"
	"abadge-sandbox/internal/policy"
	"abadge-sandbox/internal/policy/upstream"
	"abadge-sandbox/internal/secret"
	"abadge-sandbox/internal/source"
	"abadge-sandbox/internal/store"
	"abadge-sandbox/internal/wire"
)

// maxPluginCalls keeps one slow plugin from taking all of an agent's connections.
const maxPluginCalls = 32

// plugins are the clients of those plugins that have been listed or called.
type plugins struct {
	mu         sync.Mutex
	open       map[string]*livePlugin
	refreshing map[string]*sync.Mutex // by item id
}

// A livePlugin is a client, and what it was opened on the strength of.
type livePlugin struct {
	*plugin.Client
	policy   *policy.Plugin
	item     found
	calls    chan struct{}
	listings *rate.Limiter
	server   atomic.Pointer[run] // a command's latest
	suspect  bool                // the last sweep found it lapsed
}

// openPlugin is the part of the gate that listing and calling share. It returns
// the plugin's client under the policy of this moment.
func (k *Keeper) openPlugin(agent, name string) (*livePlugin, error) {
	k.plugins.mu.Lock()
	defer k.plugins.mu.Unlock()
	v := k.newReview()
	p := v.policy.Plugins[name]
	switch {
	case p == nil || p.Agent.Name != agent:
		return nil, errNoTool(agent)
	case !p.Enabled:
		return nil, wire.Refuse(wire.PermissionDenied, "the plugin %q is turned off", name).WithHint("trying again will not help; ask the operator")
	case k.locked.Load():
		return nil, errLocked()
	case k.ctx.Err() != nil:
		return nil, k.ctx.Err()
	}
	if p.Under != nil {
		if err := p.Under.Lapsed(k.usage()); err != nil {
			return nil, err
		}
	}
	if l := k.plugins.open[name]; l != nil && v.pluginStands(l) {
		return l, nil
	} else if l != nil {
		k.closePlugin(l)
	}

	f, err := k.lookUp(v.policy, p.Target)
	if err != nil {
		return nil, err
	} else if !f.exists {
		return nil, wire.Refuse(wire.ItemNotFound, "the item %s of the plugin %q does not exist", p.Target, name).WithHint("ask the operator to add it")
	}
	// Even a listing sends the credential, so this comes first.
	if err := k.record(pluginRow(audit.Row{Agent: agent}, "plugin.open", p, f)); err != nil {
		return nil, err
	}
	if k.plugins.open == nil {
		k.plugins.open, k.plugins.refreshing = map[string]*livePlugin{}, map[string]*sync.Mutex{}
	}
	if k.plugins.refreshing[f.ID] == nil {
		k.plugins.refreshing[f.ID] = new(sync.Mutex)
	}
	l := &livePlugin{policy: p, item: f, calls: make(chan struct{}, maxPluginCalls), listings: rate.NewLimiter(1, 60)}
	host := plugin.Host{
		Transport: k.transport(p.CA), Refreshing: k.plugins.refreshing[f.ID],
		Start: func(ctx context.Context) (plugin.Process, error) { return k.startServer(ctx, l) },
	}
	if f.definition == nil {
		host.SaveRefreshToken = func(old, rotated secret.Value) error { return k.saveRefreshToken(l, old, rotated) }
	}
	l.Client = plugin.New(name, p.PluginSettings, host)
	k.plugins.open[name] = l
	k.wakeSweeper()
	return l, nil
}

// errNoTool must not depend on whether another agent has such a plugin.
func errNoTool(agent string) error {
	return wire.Refuse(wire.PermissionDenied, "no plugin offers agent %q that tool", agent).
		WithHint("list the tools again; list_grants says why a plugin cannot be used")
}

func pluginRow(row audit.Row, event string, p *policy.Plugin, f found) audit.Row {
	row.Event, row.Result, row.Meta.Plugin, row.Meta.Grant = event, audit.Allowed, p.Name, p.Grant
	row.ItemID, row.Item, row.Profile, row.Field = f.ID, f.String(), item.ProfileID(f.Profile), p.Field
	return row
}

func (v *review) pluginStands(l *livePlugin) bool {
	p := v.policy.Plugins[l.policy.Name]
	if v.void || p == nil || !p.Enabled || p.Fingerprint != l.policy.Fingerprint || p.Agent.UID != l.policy.Agent.UID ||
		p.Under != nil && p.Under.Expired(v.now) {
		return false
	}
	// The label may have passed to another item, in the store or in the policy.
	f, err := v.k.lookUp(v.policy, p.Target)
	return err == nil && f.ID == l.item.ID && v.exists(l.item)
}

// closePlugin ends l's calls and its process. The caller holds k.plugins.mu.
func (k *Keeper) closePlugin(l *livePlugin) {
	delete(k.plugins.open, l.policy.Name)
	l.Close()
}

func (k *Keeper) closePlugins() {
	k.plugins.mu.Lock()
	defer k.plugins.mu.Unlock()
	for _, l := range k.plugins.open {
		k.closePlugin(l)
	}
}

// stopUpstreams lets a refresh token that is on its way reach the store.
func (k *Keeper) stopUpstreams() {
	k.vault.use((*source.Vault).Close)
	k.closePlugins()
	for _, refreshing := range k.plugins.refreshing {
		refreshing.Lock()
		defer refreshing.Unlock()
	}
}

// sweepPlugins closes what two sweeps in a row find lapsed, and reports whether any is left.
func (k *Keeper) sweepPlugins() bool {
	k.plugins.mu.Lock()
	defer k.plugins.mu.Unlock()
	v := k.newReview()
	for _, l := range k.plugins.open {
		lapsed := !v.pluginStands(l)
		if lapsed && l.suspect {
			k.closePlugin(l)
		}
		l.suspect = lapsed
	}
	return len(k.plugins.open) > 0
}

// ownCall is a call that the keeper makes for a plugin, as the plugin's agent.
func (l *livePlugin) ownCall(ctx context.Context) *call {
	row := audit.Row{Agent: l.policy.Agent.Name, Surface: audit.MCP, Meta: wire.EntryMeta{Plugin: l.policy.Name}}
	return &call{ctx: ctx, uid: l.policy.Agent.UID, row: row}
}

// credential returns the function that reads l's item for each listing and call.
func (k *Keeper) credential(l *livePlugin) plugin.Fetch {
	return func(ctx context.Context) (secret.Fields, error) {
		fields, err := k.fetch(l.ownCall(ctx), l.item)
		if err != nil {
			return nil, k.public(err)
		} else if !k.newReview().pluginStands(l) {
			// What was read may be meant for the plugin's new address.
			fields.Wipe()
			return nil, errChanged()
		}
		if g := l.policy.Under; g != nil && g.ClientCert != (item.Ref{}) && g.ClientCert != g.Target {
			return k.withClientCert(l.ownCall(ctx), g.ClientCert, fields)
		} else if g != nil || l.policy.OAuth2 != nil {
			return fields, nil
		}
		name, names := l.policy.Field, fields.Names()
		if name == "" && len(names) == 1 {
			name = names[0]
		}
		value, ok := fields[name]
		delete(fields, name)
		fields.Wipe()
		if ok {
			return secret.Fields{name: value}, nil
		}
		refusal := wire.Refuse(wire.FieldNotFound, "the item %s has no such field", l.item.Ref)
		if name == "" && len(names) > 1 {
			refusal = wire.Refuse(wire.MultiFieldItem, "the item %s has several fields", l.item.Ref)
		}
		return nil, refusal.WithHint("ask the operator to set field in the plugin %q to one of the item's", l.policy.Name)
	}
}

// saveRefreshToken never overwrites a token that the operator stored meanwhile.
func (k *Keeper) saveRefreshToken(l *livePlugin, old, rotated secret.Value) error {
	err := k.store.Change(func(tx store.Tx) error {
		content, err := tx.Read(l.item.ID)
		if err != nil {
			return err
		}
		stored := content.Fields[upstream.FieldRefreshToken]
		defer stored.Wipe()
		defer content.Fields.Wipe()
		if !bytes.Equal(stored.Reveal(), old.Reveal()) {
			return errors.New("the item has changed")
		}
		content.Fields[upstream.FieldRefreshToken] = secret.New(bytes.Clone(rotated.Reveal()))
		_, err = tx.Put(l.item.Ref, content)
		return err
	})
	if err != nil {
		k.log.Error("a new refresh token was not stored", "plugin", l.policy.Name, "error", err)
		return err
	}
	k.note(pluginRow(audit.Row{Agent: l.policy.Agent.Name}, "item.rotate", l.policy, l.item))
	return nil
}

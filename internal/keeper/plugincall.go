package keeper

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"abadge-sandbox/internal/audit"
	"abadge-sandbox/internal/plugin"
	"abadge-sandbox/internal/policy"
	"abadge-sandbox/internal/wire"
)

// callPlugin makes one call. As with a run, whatever can refuse comes before the
// audit row, and nothing is sent before the row is on disk. A row that a crash
// leaves without an outcome becomes unknown; nothing keeps a call to send later.
func (k *Keeper) callPlugin(c *call, args wire.CallPlugin) (wire.PluginResult, error) {
	if len(args.Arguments) == 0 || string(args.Arguments) == "null" {
		args.Arguments = json.RawMessage("{}")
	}
	c.row.Event, c.row.Meta.Argv = "access.plugin", []string{args.Tool, string(args.Arguments)}
	l, p, err := k.admitPluginCall(c, args)
	if err != nil {
		return wire.PluginResult{}, err
	}
	defer func() { <-l.calls }()
	// Its place in l.calls bounds the request now, and a slow plugin must hold up no other.
	c.releaseRequest()

	ctx, cancel := context.WithTimeout(c.ctx, p.Timeout)
	defer cancel()
	var runID string
	began := time.Now()
	result, err := l.Call(ctx, k.credential(l), plugin.Call{
		Tool: args.Tool, Fingerprint: args.Fingerprint, Arguments: args.Arguments,
		Commit: func() (err error) {
			if runID, err = k.commitPluginCall(c, l, p); err != nil {
				return k.public(err)
			}
			return nil
		},
	})
	if runID != "" {
		k.finishPluginCall(c.row, runID, began, result, err)
	}
	if err != nil {
		refusal := l.refusal(err)
		refusal.Meta.RunID = runID
		return wire.PluginResult{}, refusal
	}
	return wire.PluginResult{Result: result.JSON, Fingerprint: result.Fingerprint}, nil
}

// admitPluginCall takes a place among l.calls, unless it fails.
func (k *Keeper) admitPluginCall(c *call, args wire.CallPlugin) (*livePlugin, *policy.Plugin, error) {
	name, tool, _ := strings.Cut(args.Tool, "__")
	p := c.policy.Plugins[name]
	if p == nil || p.Agent != c.agent {
		return nil, nil, errNoTool(c.agent.Name)
	}
	if c.row.Meta.Plugin = name; !p.MayOffer(tool) {
		return nil, nil, errNoTool(c.agent.Name)
	}
	if !bytes.HasPrefix(args.Arguments, []byte("{")) {
		return nil, nil, wire.Invalid("want one JSON object")
	}
	l, err := k.openPlugin(c.agent.Name, name)
	if err != nil {
		return nil, nil, err
	}
	c.row = pluginRow(c.row, c.row.Event, p, l.item)
	limits := []rateKey{{"plugin", name, p.Rate}}
	if p.Under != nil {
		limits = append(limits, rateKey{"grant", p.Grant, p.Under.Rate})
	}
	if err := k.spend(limits); err != nil {
		return nil, nil, err
	}
	select {
	case l.calls <- struct{}{}:
		return l, p, nil
	default:
		return nil, nil, wire.Refuse(wire.RateLimited, "past the limit of %d calls at once to one plugin", maxPluginCalls).WithHint("wait for calls to finish")
	}
}

func (k *Keeper) commitPluginCall(c *call, l *livePlugin, p *policy.Plugin) (runID string, err error) {
	// Connecting and listing can take a while.
	if !k.newReview().pluginStands(l) {
		return "", errChanged()
	}
	maxUses := map[string]int{}
	if p.Under != nil && p.Under.MaxUses > 0 {
		maxUses[p.Grant] = p.Under.MaxUses
	}
	row := c.row
	row.Meta.RunID, row.Meta.Argv = audit.NewRunID(), audit.ClipArgv(row.Meta.Argv, recordedArgv)
	err = k.audit.Begin(audit.Call{RunID: row.Meta.RunID, Agent: row.Agent}, maxUses, []audit.Row{row})
	if _, spent := errors.AsType[audit.UsedUpError](err); spent {
		return "", p.Under.UsedUp()
	} else if err != nil {
		return "", fmt.Errorf("%w: %w", errAudit, err)
	}
	return row.Meta.RunID, nil
}

// finishPluginCall records an outcome as for a run: exit code 1 is a tool's own
// error, and cancelled is a call that the upstream proved it did not take.
func (k *Keeper) finishPluginCall(row audit.Row, runID string, began time.Time, result plugin.Result, err error) {
	outcome := wire.Run{RunID: runID, Status: wire.Exited, ExitCode: new(0)}
	switch {
	case errors.Is(err, plugin.ErrOutcomeUnknown):
		outcome = audit.UnknownRun(runID)
	case err != nil:
		outcome.Status, outcome.ExitCode = wire.Cancelled, nil
	case result.IsError:
		outcome.ExitCode = new(1)
	}
	outcome.DurationMs = time.Since(began).Milliseconds()
	row.Event = audit.RunEnd
	row.Meta = wire.EntryMeta{RunID: runID, Plugin: row.Meta.Plugin, Status: outcome.Status, ExitCode: outcome.ExitCode, DurationMs: outcome.DurationMs}
	if err != nil {
		row.Meta.Reason = audit.Clip(err.Error(), recordedText)
	}
	if err := k.audit.Finish(outcome, row); err != nil {
		k.log.Error("an outcome was not recorded", "run", runID, "error", err)
	}
}

// refusal words an error of l's client for the agent.
func (l *livePlugin) refusal(err error) *wire.Error {
	if known, ok := errors.AsType[*wire.Error](err); ok {
		return new(*known) // a listing's error is shared
	}
	text := fmt.Sprintf("the plugin %q: %v", l.policy.Name, err)
	if r := l.server.Load(); r != nil && errors.Is(err, plugin.ErrExited) {
		if outcome := r.result(); outcome.Status == wire.Exited {
			text += fmt.Sprintf(" with exit code %d", *outcome.ExitCode)
		}
		text += "; read_output has the stderr of its run " + r.id
	}
	switch {
	case errors.Is(err, plugin.ErrOutcomeUnknown):
		return wire.Refuse(wire.OutcomeUnknown, "%s", text).WithHint(wire.LostHint)
	case errors.Is(err, plugin.ErrSchemaChanged):
		return wire.Refuse(wire.SchemaChanged, "%s", text).
			WithHint("nothing was sent; have your client list the tools again (tools/list, or reconnect), then plan the call anew")
	}
	return wire.Refuse(wire.SourceUnavailable, "%s", text).WithHint("the plugin did not take the call; call again later, or tell the operator")
}

// An offer is what one plugin has now, or why it has nothing.
type offer struct {
	plugin.Offer
	policy *policy.Plugin
	err    *wire.Error
}

// offers asks all of an agent's plugins at once, or every agent's if it is nil.
func (k *Keeper) offers(c *call, agent *policy.Agent) []*offer {
	var offers []*offer
	var asking sync.WaitGroup
	for _, name := range slices.Sorted(maps.Keys(c.policy.Plugins)) {
		o := &offer{policy: c.policy.Plugins[name]}
		if o.policy.Agent != cmp.Or(agent, o.policy.Agent) {
			continue
		}
		offers = append(offers, o)
		l, err := k.openPlugin(o.policy.Agent.Name, name)
		if err != nil {
			o.err = k.public(err)
			continue
		}
		asking.Go(func() {
			list := l.LastOffer
			if !c.noWait && l.listings.Allow() {
				list = l.Offer
			}
			if o.Offer, err = list(k.credential(l)); err != nil {
				o.err = l.refusal(err)
			}
		})
	}
	asking.Wait()
	return offers
}

// listPluginTools never refuses: fronts poll it, which would fill the log.
func (k *Keeper) listPluginTools(c *call, _ wire.None) (result wire.PluginTools, _ error) {
	if valid := k.identify(c) == nil; !valid {
		return result, nil
	}
	digest := sha256.New()
	if c.agent != nil {
		for _, o := range k.offers(c, c.agent) {
			for _, t := range o.Tools {
				annotations, _ := json.Marshal(t.Annotations) // four flags always encode
				fmt.Fprintf(digest, "%q %q %s\n", t.Name, t.Description, t.Fingerprint)
				digest.Write(annotations)
				result.Tools = append(result.Tools, wire.PluginTool{
					Name: t.Name, Description: t.Description, InputSchema: t.InputSchema, Annotations: annotations, Fingerprint: t.Fingerprint,
				})
			}
		}
	}
	if result.Digest = fmt.Sprintf("%.16x", digest.Sum(nil)); c.noWait {
		result.Tools = nil
	}
	return result, nil
}

// describePlugins is list_grants' part on plugins.
func (k *Keeper) describePlugins(c *call) (described []wire.Plugin) {
	for _, o := range k.offers(c, c.agent) {
		entry := wire.Plugin{Name: o.policy.Name, Usable: o.err == nil, Tools: []string{}, Rate: o.policy.Rate.Text, TimeoutSeconds: o.policy.Timeout.Seconds()}
		if o.err != nil {
			entry.Reason = o.err.Message
		}
		for _, t := range o.Tools {
			entry.Tools = append(entry.Tools, t.Name)
		}
		for _, omitted := range o.Omitted {
			entry.Omitted = append(entry.Omitted, wire.OmittedTool(omitted))
		}
		described = append(described, entry)
	}
	return described
}

// upstreamWarnings is status' part on Vault and plugins: all of them for the
// store's owner, its own for an agent, and nothing for anyone else.
func (k *Keeper) upstreamWarnings(c *call) []string {
	valid := k.identify(c) == nil
	agent := c.agent
	if k.isOwner(c.uid) {
		agent = nil
	} else if agent == nil {
		return nil
	}
	warnings := k.vaultTrouble()
	if !valid {
		return warnings
	}
	for _, o := range k.offers(c, agent) {
		if o.err != nil {
			warnings = append(warnings, fmt.Sprintf("%s__* cannot be used: %s", o.policy.Name, o.err.Message))
		}
		for _, omitted := range o.Omitted {
			warnings = append(warnings, fmt.Sprintf("%s cannot be used: %s", omitted.Tool, omitted.Reason))
		}
	}
	return warnings
}

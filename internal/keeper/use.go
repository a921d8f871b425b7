package keeper

import (
	"context"
	"errors"
	"fmt"
	"time"

	"abadge-sandbox/internal/audit"
	"abadge-sandbox/internal/ns"
	"abadge-sandbox/internal/policy"
	"abadge-sandbox/internal/wire"
)

func (k *Keeper) useSecret(c *call, args wire.UseSecret) (wire.Run, error) {
	c.row = about(c.row, policy.Use{Delivery: args.Delivery})
	c.row.Purpose = audit.Clip(args.Purpose, recordedText)
	c.row.Meta = wire.EntryMeta{Argv: append([]string{args.Command}, args.Args...), CallID: audit.Clip(args.CallID, maxCallID)}
	if err := checkArguments(args); err != nil {
		return wire.Run{}, err
	}
	entry := audit.Call{Agent: c.agent.Name, CallID: args.CallID, Digest: digest(args, c.stdin(args))}
	r, earlier, err := k.startOnce(c, args, entry)
	if err != nil {
		return wire.Run{}, err
	}
	var result wire.Run
	switch {
	case r == nil && args.Background:
		result, err = k.await(c, earlier, 0)
	case r == nil:
		result, err = k.await(c, earlier, forever)
	case args.Background:
		result = r.result()
	default:
		stop := context.AfterFunc(c.ctx, func() { r.stop(wire.Cancelled) })
		<-r.done
		stop()
		result = r.result()
		r.output.replay(c, &result)
	}
	if result.Status == wire.Unknown {
		lost := wire.Lost()
		lost.Meta.RunID = result.RunID
		return result, lost
	}
	return result, err
}

// startOnce starts a run, unless its callId has been used: then it returns the
// id of the earlier run.
func (k *Keeper) startOnce(c *call, args wire.UseSecret, entry audit.Call) (r *run, earlier string, err error) {
	if entry.CallID != "" {
		release, err := k.reserve(c, entry.CallID)
		if err != nil {
			return nil, "", err
		}
		defer release()
		first, result, err := k.audit.Lookup(entry)
		if err == nil && first != entry.Digest {
			return nil, "", wire.Refuse(wire.Conflict, "that callId was used for a call with other arguments").
				WithHint("use a new callId for a new call, or get_run for the result of the first")
		} else if !errors.Is(err, audit.ErrNoRun) {
			return nil, result.RunID, err
		}
	}
	r, err = k.start(c, args, entry)
	return r, "", err
}

// reserve makes calls with one callId take turns until one of them has begun.
func (k *Keeper) reserve(c *call, callID string) (release func(), err error) {
	state := k.state(c.agent.Name)
	for {
		k.mu.Lock()
		other, mine := state.starting[callID], make(chan struct{})
		if other == nil {
			state.starting[callID] = mine
		}
		k.mu.Unlock()
		if other == nil {
			return func() {
				k.mu.Lock()
				defer k.mu.Unlock()
				delete(state.starting, callID)
				close(mine)
			}, nil
		}
		select {
		case <-other:
		case <-c.ctx.Done():
			return nil, c.ctx.Err()
		}
	}
}

// takeSlot waits for one of the agent's runs to be free.
func (k *Keeper) takeSlot(c *call, args wire.UseSecret) (free func(), err error) {
	if c.server != nil {
		return func() {}, nil
	}
	state := k.state(c.agent.Name)
	free = func() { <-state.slots }
	select {
	case state.slots <- struct{}{}:
		return free, nil
	default:
	}
	// A call that would be refused need not wait to hear so.
	trial := &admission{}
	err = k.decide(c, args, trial)
	trial.wipe()
	if err != nil {
		return nil, err
	}
	add := func(n int) int {
		k.mu.Lock()
		defer k.mu.Unlock()
		state.waiting += n
		return state.waiting
	}
	defer add(-1)
	if add(1) > maxWaiting {
		return nil, wire.Refuse(wire.RateLimited, "past the limit of %d runs at once and %d waiting", maxRuns, maxWaiting).
			WithHint("wait for runs to end, or end some with cancel_run")
	}
	select {
	case state.slots <- struct{}{}:
		return free, nil
	case <-c.ctx.Done():
		return nil, c.ctx.Err()
	}
}

// start takes a call from its slot to a running command. Whatever can refuse
// comes before the audit row, so a refusal spends neither a callId nor a use,
// and nothing runs before the row is on disk.
func (k *Keeper) start(c *call, args wire.UseSecret, entry audit.Call) (r *run, err error) {
	free, err := k.takeSlot(c, args)
	if err != nil {
		return nil, err
	}
	a := &admission{}
	release := func() {
		a.wipe()
		free()
	}
	defer func() {
		if err == nil {
			return
		}
		if a.sandbox != nil {
			if unused, err := a.sandbox(); err == nil {
				unused.Close()
			}
		}
		release()
	}()
	if err := k.admit(c, args, a); err != nil {
		return nil, err
	}
	command, err := a.command(c)
	defer func() {
		for _, entry := range command.Env {
			clear(entry)
		}
	}()
	if err != nil {
		return nil, err
	}
	sandbox, err := a.sandbox()
	if err != nil {
		return nil, err
	}
	stdin := c.stdin(args)
	command.Stdin = len(stdin) > 0 || c.server != nil
	// Init works on this while the row goes to disk.
	if err := sandbox.Prepare(command); err != nil {
		return nil, err
	}
	entry.RunID = audit.NewRunID()
	r = k.newRun(c, args, a, entry, sandbox)
	if err := k.commit(c, a, r, entry); err != nil {
		k.forget(r)
		r.abandon()
		return nil, err
	}
	k.busy.Go(func() { k.execute(r, stdin, release) })
	<-r.started
	return r, nil
}

func (k *Keeper) claim(grants []*policy.Grant) (*ns.Sandbox, error) {
	var refs []ns.GrantRef
	for _, g := range grants {
		refs = append(refs, ns.GrantRef{Name: g.Name, Fingerprint: g.Fingerprint})
	}
	sandbox, err := k.launcher.Claim(refs)
	if failure, ok := errors.AsType[*ns.Error](err); ok && failure.Changed {
		return nil, errChanged()
	}
	return sandbox, err
}

func errChanged() error {
	return wire.Refuse(wire.PermissionDenied, "a grant, item or mount of this call changed while it was starting; nothing ran").
		WithHint("see list_grants, then call again")
}

// commit is the point of no return: it makes r known, and records it.
func (k *Keeper) commit(c *call, a *admission, r *run, entry audit.Call) error {
	// Fetching a value or building a sandbox can take a while.
	if !k.track(r) || k.newReview().lapsed(r.holds) != "" {
		return errChanged()
	} else if err := c.ctx.Err(); err != nil {
		return err
	}
	maxUses := map[string]int{}
	for _, g := range a.Grants {
		if g.MaxUses > 0 && c.server == nil {
			maxUses[g.Name] = g.MaxUses
		}
	}
	var rows []audit.Row
	for i, s := range a.secrets {
		row := about(c.row, s.Use)
		row.Result, row.Meta = audit.Allowed, wire.EntryMeta{RunID: r.id, Grant: s.Grant, Level: a.Grant(s.Use).Level.String()}
		if s.mount != nil {
			row.Meta.MountID = s.mount.id
		}
		if i == 0 {
			row.Meta.Argv = audit.ClipArgv(append([]string{a.Argv[0]}, c.row.Meta.Argv[1:]...), recordedArgv)
			row.Meta.CallID, row.Meta.Cwd = entry.CallID, audit.Clip(a.dir, recordedText)
		}
		rows = append(rows, row)
	}
	if c.shell != nil && (c.shell.Debug || c.shell.Agent != "") {
		rows = append(rows, audit.Row{
			Surface: audit.Shell, Event: "run.debug", Result: audit.Allowed, Meta: wire.EntryMeta{RunID: r.id},
			Detail: fmt.Sprintf("uid %d ran it as the agent %s; output shown whatever the grant says: %t", c.uid, r.agent, c.shell.Debug),
		})
	}
	err := k.audit.Begin(entry, maxUses, rows)
	if spent, ok := errors.AsType[audit.UsedUpError](err); ok {
		return c.policy.Grants[spent.Grant].UsedUp()
	} else if err != nil {
		return fmt.Errorf("%w: %w", errAudit, err)
	}
	return nil
}

const (
	forever = time.Duration(1<<63 - 1)
	maxWait = 10 * time.Minute
)

// await returns the result of the caller's run, waiting a while for it to end.
func (k *Keeper) await(c *call, runID string, wait time.Duration) (wire.Run, error) {
	r := k.liveRun(c, runID)
	if r == nil {
		return k.pastRun(audit.Call{Agent: c.agent.Name, RunID: runID})
	}
	timer := time.NewTimer(wait)
	defer timer.Stop()
	select {
	case <-r.done:
	case <-timer.C:
	case <-c.ctx.Done():
		if k.ctx.Err() != nil {
			<-r.done
		}
	}
	return r.result(), nil
}

func (k *Keeper) liveRun(c *call, runID string) *run {
	k.mu.Lock()
	defer k.mu.Unlock()
	if r := k.runs[runID]; r != nil && r.agent == c.agent.Name {
		return r
	}
	return nil
}

func (k *Keeper) pastRun(want audit.Call) (wire.Run, error) {
	_, result, err := k.audit.Lookup(want)
	if errors.Is(err, audit.ErrNoRun) {
		err = wire.Refuse(wire.RunNotFound, "this agent has no such run").
			WithHint("a call that was refused, or is still waiting its turn, has no run; repeating a call with its callId is always safe")
	}
	return result, err
}

func (k *Keeper) getRun(c *call, args wire.GetRun) (wire.Run, error) {
	switch {
	case (args.RunID == "") == (args.CallID == ""):
		return wire.Run{}, wire.Invalid("want one of runId and callId")
	case args.WaitSeconds < 0 || args.WaitSeconds > maxWait.Seconds():
		return wire.Run{}, wire.Invalid("waitSeconds: want 0 to %.0f", maxWait.Seconds())
	case args.CallID != "":
		result, err := k.pastRun(audit.Call{Agent: c.agent.Name, CallID: args.CallID})
		if err != nil {
			return result, err
		}
		args.RunID = result.RunID
	}
	return k.await(c, args.RunID, time.Duration(args.WaitSeconds*float64(time.Second)))
}

func (k *Keeper) cancelRun(c *call, args wire.CancelRun) (wire.Run, error) {
	if args.RunID == "" {
		return wire.Run{}, wire.Invalid("runId is required")
	}
	if r := k.liveRun(c, args.RunID); r != nil {
		r.stop(wire.Cancelled)
	}
	return k.await(c, args.RunID, forever)
}

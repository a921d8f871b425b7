package keeper

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"abadge-sandbox/internal/audit"
	"abadge-sandbox/internal/ns"
	"abadge-sandbox/internal/wire"
)

// A run is one admitted command in one sandbox.
type run struct {
	id, agent string
	row       audit.Row // its first secret's, to model later rows on
	holds     []hold
	mounts    map[*mount]string // where each one's file is
	timeout   time.Duration
	sandbox   *ns.Sandbox
	output    *output
	network   *network
	started   chan struct{} // closed once init has the command
	done      chan struct{} // closed once the outcome is final and on record

	// ctx ends with the command, or when it is to be stopped; its cause then says why.
	ctx context.Context
	end context.CancelCauseFunc

	mu      sync.Mutex
	outcome wire.Run
	began   time.Time
	ended   time.Time
	suspect bool // the last sweep found it lapsed
}

// stopped is why a run was stopped.
type stopped wire.RunStatus

func (s stopped) Error() string { return string(s) }

func (k *Keeper) newRun(c *call, args wire.UseSecret, a *admission, entry audit.Call, sandbox *ns.Sandbox) *run {
	r := &run{
		id: entry.RunID, agent: entry.Agent, row: about(c.row, a.secrets[0].Use), mounts: map[*mount]string{},
		timeout: a.Timeout, sandbox: sandbox, output: newOutput(c, a, args.Background),
		started: make(chan struct{}), done: make(chan struct{}), began: time.Now(),
		outcome: wire.Run{RunID: entry.RunID, Status: wire.Running, Hint: hintRunning},
	}
	r.ctx, r.end = context.WithCancelCause(k.ctx)
	r.row.Meta = wire.EntryMeta{RunID: r.id, CallID: entry.CallID}
	r.network, r.holds = a.network, a.network.holds
	r.network.traffic.row = r.row
	if args.ProfileID != "" || len(a.secrets) > 1 {
		r.outcome.InjectedCount = len(a.secrets)
	}
	for _, s := range a.secrets {
		r.holds = append(r.holds, newHold(a.Grant(s.Use), s.item))
		if s.mount != nil {
			r.mounts[s.mount] = s.path
		}
	}
	return r
}

// stop has r killed, unless it has ended or is being stopped already.
func (r *run) stop(why wire.RunStatus) { r.end(stopped(why)) }

// abandon ends a run that never began.
func (r *run) abandon() {
	r.stop(wire.Cancelled)
	close(r.started)
	close(r.done)
}

func (r *run) result() wire.Run {
	r.mu.Lock()
	defer r.mu.Unlock()
	result := r.outcome
	if result.Status == wire.Running {
		result.DurationMs, result.Blocked = time.Since(r.began).Milliseconds(), r.network.traffic.refused()
	}
	return result
}

// track makes r known to the sweeper, if its mounts are all still there.
func (k *Keeper) track(r *run) bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	for m := range r.mounts {
		if k.mounts[m.id] == nil {
			return false
		}
	}
	k.runs[r.id] = r
	k.wakeSweeper()
	return true
}

func (k *Keeper) forget(r *run) {
	k.mu.Lock()
	delete(k.runs, r.id)
	k.mu.Unlock()
	r.output.drop()
}

// replyTime lets a reply reach its caller before the kernel's teardown of the
// emptied sandbox competes with it.
const replyTime = time.Millisecond

// execute runs the command to its end and records how that came.
func (k *Keeper) execute(r *run, stdin []byte, release func()) {
	defer func() { time.AfterFunc(replyTime, r.sandbox.Close) }()
	deadline := time.AfterFunc(r.timeout, func() { r.stop(wire.Timeout) })
	defer deadline.Stop()
	unwatch := context.AfterFunc(r.ctx, func() { _ = r.sandbox.Kill() })
	began := time.Now()
	streams, err := r.sandbox.Start()
	close(r.started)
	startedForSure := err == nil
	var exit ns.Exit
	drained, disconnect := func() {}, func() {}
	if streams != nil {
		disconnect = r.network.serve(r.ctx, streams.Listeners)
		drained = r.output.drain(r.ctx, streams, stdin)
	}
	if err == nil {
		exit, err = r.sandbox.Wait()
	}
	unwatch()
	outcome := r.result()
	outcome.Status, outcome.DurationMs = wire.Exited, time.Since(began).Milliseconds()
	why, wasStopped := errors.AsType[stopped](context.Cause(r.ctx))
	if err == nil && wasStopped && (exit.Code != 0 || wire.RunStatus(why) == wire.Revoked) {
		// Stopping a run cuts its connections, which can end the command before the kill does.
		outcome.Status = wire.RunStatus(why)
	} else if err != nil {
		exit = ns.Exit{Code: 128 + 9}
		if r.sandbox.Kill() != nil || k.ctx.Err() != nil || !wasStopped && !startedForSure {
			outcome.Status = wire.Unknown
		} else if wasStopped {
			outcome.Status = wire.RunStatus(why)
		}
	}
	drained()
	disconnect()
	outcome.Blocked = r.network.traffic.refused()
	r.end(nil)
	r.output.finish(&outcome, exit)
	if outcome.ExitCode, outcome.Hint = &exit.Code, hint(outcome.Status, exit, r.output); outcome.Status == wire.Unknown {
		outcome = audit.UnknownRun(r.id)
	}
	release()
	k.finish(r, outcome)
}

func (k *Keeper) finish(r *run, outcome wire.Run) {
	row := r.row
	row.Event, row.Result = audit.RunEnd, audit.Allowed
	row.Meta.Status, row.Meta.ExitCode, row.Meta.DurationMs = outcome.Status, outcome.ExitCode, outcome.DurationMs
	if outcome.Status == wire.Revoked {
		row.Result = audit.Revoked
	}
	if outcome.Hint == hintWithheld || outcome.Hint == troubleHints[ns.KeepWithheld] {
		row.Meta.Reason = outcome.Hint
	}
	if err := k.audit.Finish(outcome, row); err != nil {
		// The caller still learns it. Anyone who asks later is told "unknown".
		k.log.Error("an outcome was not recorded", "run", r.id, "error", err)
	}
	r.mu.Lock()
	r.outcome, r.ended = outcome, time.Now()
	r.mu.Unlock()
	if !r.output.granted || outcome.Status == wire.Revoked {
		k.mu.Lock()
		delete(k.runs, r.id)
		k.mu.Unlock()
	}
	close(r.done)
	if r.output.granted {
		k.trimOutput(r.agent)
	}
}

// Hints are fixed texts: nothing that a command chose goes into one.
const (
	hintRunning  = "call get_run with this runId and waitSeconds for the result"
	hintWithheld = "the output held the secret, so all of it is withheld"
)

var troubleHints = map[ns.Trouble]string{
	ns.NoProgram:        `there is no such program in the sandbox; command is one program, started with no shell, so for shell syntax use command "sh" and args ["-c", "…"]`,
	ns.CannotExecute:    "the program cannot be executed; check its mode, and that a script starts with #!",
	ns.NoDirectory:      "nothing ran: cwd is not a directory in the workspace",
	ns.ArgumentsTooLong: "nothing ran: the arguments and variables together are past the kernel's limit",
	ns.CannotPrepare:    "nothing ran: the sandbox's files or listeners could not be made; the grant's scratch may be too small",
	ns.KeepWithheld:     "a file to be kept held the secret, so none was kept",
	ns.KeepFailed:       "not every file could be kept; check that no link or file stands where a directory should",
}

func hint(status wire.RunStatus, exit ns.Exit, o *output) string {
	switch {
	case status == wire.Timeout:
		return "the command was killed at its time limit; it may have had part of its effect"
	case status == wire.Cancelled:
		return "the command was killed on request; it may have had part of its effect"
	case status == wire.Revoked:
		return "the command was killed because its grant or item was withdrawn or locked; see list_grants"
	case exit.Trouble != ns.NoTrouble:
		return cmp.Or(troubleHints[exit.Trouble], "the sandbox failed")
	case o.withheld:
		return hintWithheld
	case exit.Code == 128+9:
		return "the command was killed, perhaps for passing the grant's memory cap"
	case exit.Code == 0 || o.toShell:
		return ""
	case o.granted:
		return "the command failed; read_output shows what it wrote"
	}
	return "the command failed, and its output is not shown under this grant; try it without the secret, or ask the operator to use 'abadge-sandbox run --debug'"
}

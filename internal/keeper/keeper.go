// Package keeper is the process that holds the secrets. It knows a caller by
// its uid alone, passes every use through one gate, and records it before
// anything runs.
package keeper

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/time/rate"

	"abadge-sandbox/internal/audit"
	"abadge-sandbox/internal/egress"
	"abadge-sandbox/internal/ns"
	"abadge-sandbox/internal/policy"
	"abadge-sandbox/internal/policyfs"
	"abadge-sandbox/internal/sqlite"
	"abadge-sandbox/internal/store"
	"abadge-sandbox/internal/wire"
)

// Limits for each agent.
const (
	maxRuns    = 16
	maxWaiting = 256
	maxMounts  = 64
	maxSecrets = 256 // in one run
)

// Keeper is the state of a running daemon.
type Keeper struct {
	ctx      context.Context // ends when the daemon stops
	log      hclog.Logger
	setup    policyfs.Setup
	launcher *ns.Launcher
	store    *store.Store // nil in a private daemon
	audit    *audit.Log
	started  time.Time
	locked   atomic.Bool
	policy   livePolicy
	denials  denials
	vault    liveVault
	plugins  plugins
	wake     chan struct{} // has the sweeper look
	busy     sync.WaitGroup
	// authority is the CA that sandboxes trust, made on first use.
	authority func() (*egress.CA, error)

	mu     sync.Mutex
	agents map[string]*agentState
	runs   map[string]*run // those that live, or whose output is kept
	mounts map[string]*mount
	rates  map[rateKey]*rate.Limiter
	shares map[int]*share // by uid
}

// agentState is what an agent holds across changes of the policy.
type agentState struct {
	slots    chan struct{}
	waiting  int
	starting map[string]chan struct{} // by callId; closed once refused or begun
	// chores limits the audited calls that no grant's rate does.
	chores *rate.Limiter
}

func (k *Keeper) state(agent string) *agentState {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.agents[agent] == nil {
		k.agents[agent] = &agentState{
			slots: make(chan struct{}, maxRuns), starting: map[string]chan struct{}{}, chores: rate.NewLimiter(10, 600),
		}
	}
	return k.agents[agent]
}

func (k *Keeper) chore(c *call) error {
	if !k.state(c.agent.Name).chores.Allow() {
		return wire.Refuse(wire.RateLimited, "past the limit of 600 mounts and output reads a minute").WithHint("wait, then call again")
	}
	return nil
}

func (k *Keeper) singleUser() bool { return k.setup.Only != nil }

// usage reads the counters that a decision needs. One that cannot be read
// counts as spent.
func (k *Keeper) usage() policy.Usage {
	return policy.Usage{Now: time.Now(), Uses: func(g *policy.Grant) int {
		count, err := k.audit.Uses(g.Name)
		if err != nil {
			k.log.Error("cannot read a grant's uses", "grant", g.Name, "error", err)
			return g.MaxUses
		}
		return count
	}}
}

// public returns what an agent may be told of err, and logs what it may not.
func (k *Keeper) public(err error) *wire.Error {
	if known, ok := errors.AsType[*wire.Error](err); ok {
		return known
	}
	switch {
	case errors.Is(err, store.ErrLocked):
		return errLocked()
	case errors.Is(err, context.Canceled) || errors.Is(err, ns.ErrGone):
		return wire.Fault("the daemon is stopping; nothing ran")
	}
	k.log.Error("a call failed", "error", err)
	if errors.Is(err, store.ErrIntegrity) || sqlite.Corrupt(err) {
		return wire.Refuse(wire.IntegrityError, "the stored data is damaged").
			WithHint("ask the operator to store the item again, or to restore a backup")
	}
	if failure, ok := errors.AsType[*ns.Error](err); ok {
		return wire.Fault(failure.Public)
	}
	if errors.Is(err, errAudit) {
		return wire.Fault(errAudit.Error() + ", so the call was refused; the disk may be full")
	}
	return wire.Fault("the daemon failed; its log says why")
}

func errLocked() *wire.Error {
	return wire.Refuse(wire.StoreLocked, "the store is locked").WithHint("ask the operator to run 'abadge-sandbox unlock'")
}

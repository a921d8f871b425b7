package keeper

import (
	"slices"
	"strings"
	"sync"

	"abadge-sandbox/internal/audit"
	"abadge-sandbox/internal/broker"
	"abadge-sandbox/internal/policy"
)

const (
	maxBlocked     = 20   // in a result
	maxRefusalRows = 1000 // in a run, so that a loop cannot fill the log
	recordedAction = 2 << 10
)

// traffic records what one run does on the network.
type traffic struct {
	k        *Keeper
	row      audit.Row // the run's, set before it starts
	shown    bool      // the agent may see what the command chose
	exposed  lazyMasker
	brokered []*wanted

	mu       sync.Mutex
	blocked  []string
	refusals int
}

func (k *Keeper) newTraffic(a *admission) *traffic {
	t := &traffic{k: k, shown: a.Output}
	t.exposed.values = a.exposed()
	for _, s := range a.secrets {
		if s.standIn != "" {
			t.brokered = append(t.brokered, s)
		}
	}
	return t
}

// clean makes text that a command chose fit for the log. Brokered values are not
// sought: the command has none, and masking a right guess would confirm it.
func (t *traffic) clean(text string, limit int) string {
	if len(t.exposed.values) > 0 {
		text = string(t.exposed.get().Mask([]byte(text)))
	}
	for _, s := range t.brokered {
		text = strings.ReplaceAll(text, s.standIn, policy.StandIn)
	}
	return audit.Clip(text, limit)
}

// record is a broker.Host's Audit.
func (t *traffic) record(e broker.Event) error {
	row := t.row
	if i := slices.IndexFunc(t.brokered, func(s *wanted) bool { return s.Item.String() == e.Item }); i >= 0 {
		row = about(row, t.brokered[i].Use)
	}
	if len(t.exposed.values) > 0 && t.exposed.get().Contains([]byte(e.Raw)) {
		method, _, _ := strings.Cut(e.Action, " ")
		path, _, _ := strings.Cut(t.clean(e.Raw, len(e.Raw)), "?")
		e.Action = method + " " + path
	}
	row.Event, row.Hidden = "network."+e.Protocol, !t.shown
	row.Meta.Host, row.Meta.Action = t.clean(e.Dest, 2*recordedText), t.clean(e.Action, recordedAction)
	if e.Refused != "" {
		row.Result, row.Meta.Reason = audit.Denied, t.clean(e.Refused, 4*recordedText)
		switch count := t.block(strings.TrimSpace(row.Meta.Host+" "+audit.Clip(row.Meta.Action, recordedText)) + ": " + row.Meta.Reason); {
		case count > maxRefusalRows+1:
			return nil
		case count > maxRefusalRows:
			row.Event, row.Meta.Reason = "audit.suppressed", "further refusals in this run are not recorded"
		}
	}
	return t.k.record(row)
}

// block notes a refusal, and returns how many there have been.
func (t *traffic) block(text string) int {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.shown && len(t.blocked) < maxBlocked && !slices.Contains(t.blocked, text) {
		t.blocked = append(t.blocked, text)
	}
	t.refusals++
	return t.refusals
}

// refused returns what the agent may know of the refusals so far.
func (t *traffic) refused() []string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Clone(t.blocked)
}

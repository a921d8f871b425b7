package keeper

import (
	"cmp"
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"abadge-sandbox/internal/audit"
	"abadge-sandbox/internal/item"
	"abadge-sandbox/internal/policy"
	"abadge-sandbox/internal/wire"
)

var errAudit = errors.New("the audit log cannot be written")

// How much of what a caller wrote goes into a row, in bytes.
const (
	recordedArgv       = 16 << 10
	recordedDeniedArgv = 1 << 10
	recordedText       = 256
	recordedDetail     = 4 << 10
)

// record writes rows durably. What they describe must not happen if it fails.
func (k *Keeper) record(rows ...audit.Row) error {
	for i := range rows {
		row := &rows[i]
		row.Surface, row.Result = cmp.Or(row.Surface, audit.Daemon), cmp.Or(row.Result, audit.Allowed)
		row.Detail = audit.Clip(row.Detail, recordedDetail)
	}
	if err := k.audit.Append(rows...); err != nil {
		return fmt.Errorf("%w: %w", errAudit, err)
	}
	return nil
}

// note records what has happened, or must, whether or not that can be written.
func (k *Keeper) note(row audit.Row) {
	if err := k.record(row); err != nil {
		k.log.Error("an event was not recorded", "event", row.Event, "error", err)
	}
}

// about makes row describe one use.
func about(row audit.Row, use policy.Use) audit.Row {
	row.Event, row.Delivery = "access.mount_env", "mount_env"
	if use.Delivery == policy.ByFile {
		row.Event, row.Delivery = "access.mount_file", "mount_file"
	}
	row.Field, row.Meta.Grant = audit.Clip(use.Field, recordedText), audit.Clip(use.Grant, recordedText)
	row.ItemID, row.Item, row.Profile = cmp.Or(use.Item.ID, use.Item.String()), use.Item.String(), ""
	if use.Item.Profile != "" {
		row.Profile = item.ProfileID(use.Item.Profile)
	}
	return row
}

// denials keeps a flood of refusals from filling the log or pushing older rows
// out of it. Those past an agent's allowance are counted in one row a minute.
type denials struct {
	mu      sync.Mutex
	allowed map[string]*rate.Limiter
	skipped map[string]int
}

func (k *Keeper) deny(c *call, refusal *wire.Error) {
	d, row := &k.denials, c.row
	d.mu.Lock()
	if d.allowed == nil {
		d.allowed, d.skipped = map[string]*rate.Limiter{}, map[string]int{}
	}
	if d.allowed[row.Agent] == nil {
		d.allowed[row.Agent] = rate.NewLimiter(rate.Every(6*time.Second), 300)
	}
	if !d.allowed[row.Agent].Allow() {
		if len(d.skipped) == 0 {
			time.AfterFunc(time.Minute, k.flushDenials)
		}
		d.skipped[row.Agent]++
		d.mu.Unlock()
		return
	}
	d.mu.Unlock()
	row.Result = audit.Denied
	if refusal.Code == wire.PermissionExpired {
		row.Result = audit.Expired
	}
	row.Meta.Code, row.Meta.Reason = refusal.Code, audit.Clip(refusal.Message, recordedText)
	row.Meta.Grant, row.Meta.Argv = refusal.Meta.Grant, audit.ClipArgv(row.Meta.Argv, recordedDeniedArgv)
	if c.agent == nil {
		row.Detail = fmt.Sprintf("uid %d", c.uid)
	}
	k.note(row)
}

func (k *Keeper) flushDenials() {
	d := &k.denials
	d.mu.Lock()
	defer d.mu.Unlock()
	for agent, count := range d.skipped {
		k.note(audit.Row{
			Agent: agent, Event: "audit.suppressed", Result: audit.Denied,
			Meta: wire.EntryMeta{Reason: fmt.Sprintf("%d more calls were refused", count)},
		})
	}
	clear(d.skipped)
}

func (k *Keeper) getAudit(c *call, args wire.GetAudit) (wire.Entries, error) {
	result := wire.Entries{Entries: []wire.Entry{}}
	limit := *cmp.Or(args.Limit, new(50))
	if limit < 1 || limit > 100 {
		return result, wire.Invalid("limit: want 1 to 100")
	}
	var itemID string
	if args.ItemID != "" {
		f, err := k.find(c, args.ItemID)
		if err != nil {
			return result, err
		}
		itemID = cmp.Or(f.ID, f.String())
	}
	rows, err := inTurn(c, c.share.listing, func() ([]audit.Row, error) { return k.audit.Recent(c.agent.Name, itemID, limit) })
	orNull := func(s string) *string {
		if s == "" {
			return nil
		}
		return &s
	}
	for _, r := range rows {
		// The agent wrote these itself, and has a context to spare.
		r.Meta.Argv = audit.ClipArgv(r.Meta.Argv, recordedDeniedArgv)
		result.Entries = append(result.Entries, wire.Entry{
			ID: r.ID, OrganizationID: "local", AgentID: r.Agent, ItemID: orNull(r.ItemID), ProfileID: orNull(r.Profile),
			Surface: r.Surface, EventType: r.Event, Result: r.Result, DeliveryMode: orNull(r.Delivery),
			Field: orNull(r.Field), Purpose: orNull(r.Purpose), Meta: r.Meta, OccurredAt: r.Time,
		})
	}
	return result, err
}

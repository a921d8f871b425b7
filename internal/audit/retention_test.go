package audit

import (
	"errors"
	"os"
	"strings"
	"testing"
	"time"

	"abadge-sandbox/internal/wire"
)

func memoryLog(t *testing.T, retention Retention) *Log {
	t.Helper()
	l, err := OpenPrivate(nil)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { l.Close() })
	l.retention = retention
	return l
}

func fill(t *testing.T, l *Log, rows int) (v Verifier) {
	t.Helper()
	for range rows / 100 {
		if err := l.Append(make([]Row, 100)...); err != nil {
			t.Fatal(err)
		}
	}
	if err := errors.Join(l.Scan(0, v.Add), v.Finish()); err != nil {
		t.Fatal(err)
	}
	return v
}

func TestRetentionBoundsTheLogAndKeepsItVerifiable(t *testing.T) {
	if v := fill(t, memoryLog(t, DefaultRetention), 5000); v.Rows != 5000 {
		t.Errorf("control: %d rows", v.Rows)
	}
	for name, retention := range map[string]Retention{"size": {Age: time.Hour, Bytes: 50_000}, "age": {Age: -time.Hour, Bytes: 1 << 30}} {
		l := memoryLog(t, retention)
		if v := fill(t, l, 5000); v.Rows > 1500 || v.Head.ID < 5000 {
			t.Errorf("by %s: %d rows up to %d", name, v.Rows, v.Head.ID)
		}
		// Pruning is no cover for removing one row more.
		if _, err := l.db.Exec(`DELETE FROM log WHERE id = (SELECT min(id) FROM log)`); err != nil {
			t.Fatal(err)
		}
		var v Verifier
		if err := errors.Join(l.Scan(0, v.Add), v.Finish()); err == nil || !strings.Contains(err.Error(), "rows were removed") {
			t.Errorf("by %s, less a row: %v", name, err)
		}
	}
}

func TestTheJournalHoldsNothingThatACommandChose(t *testing.T) {
	l, call := memoryLog(t, DefaultRetention), Call{RunID: NewRunID()}
	err := errors.Join(l.Begin(call, nil, nil), l.Finish(wire.Run{RunID: call.RunID, Status: wire.Exited, Blocked: []string{"a name"}}, Row{}))
	if _, result, lookupErr := l.Lookup(call); errors.Join(err, lookupErr) != nil || result.Status != wire.Exited || result.Blocked != nil {
		t.Errorf("%+v, %v", result, err)
	}
}

func TestAFailedSyncIsFinalAndSpendsNothingMore(t *testing.T) {
	l := memoryLog(t, DefaultRetention)
	// A pipe cannot be synced.
	pipe, other, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	other.Close()
	if l.journal = pipe; l.Append(Row{}) == nil {
		t.Fatal("the sync did not fail")
	}
	err = l.Begin(Call{RunID: NewRunID()}, map[string]int{"g": 1}, []Row{{}})
	if uses, _ := l.Uses("g"); err == nil || uses != 0 {
		t.Errorf("%d uses, %v", uses, err)
	}
}

func TestCallsAreKeptThirtyDays(t *testing.T) {
	l := memoryLog(t, DefaultRetention)
	calls := map[int]Call{}
	for _, days := range []int{30, 32} {
		calls[days] = Call{RunID: runIDPrefix(time.Now().Add(-time.Duration(days) * 24 * time.Hour)), Agent: "a"}
		if err := errors.Join(l.Begin(calls[days], nil, nil), l.Finish(wire.Run{RunID: calls[days].RunID}, Row{})); err != nil {
			t.Fatal(err)
		}
	}
	fill(t, l, pruneEvery)
	for days, want := range map[int]error{30: nil, 32: ErrNoRun} {
		if _, _, err := l.Lookup(calls[days]); !errors.Is(err, want) {
			t.Errorf("after %d days: %v", days, err)
		}
	}
}

package audit

import (
	"crypto/rand"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"abadge-sandbox/internal/sqlite"
	"abadge-sandbox/internal/wire"
)

// Call is a run's entry in the journal.
type Call struct {
	RunID  string
	Agent  string
	CallID string // may be empty
	Digest string
}

// NewRunID returns an id that sorts by time and cannot be guessed.
func NewRunID() string {
	random := make([]byte, 10)
	_, _ = rand.Read(random)
	return fmt.Sprintf("%s%x", runIDPrefix(time.Now()), random)
}

func runIDPrefix(t time.Time) string { return fmt.Sprintf("%012x", t.UnixMilli()) }

// UsedUpError names the grant that has no use left.
type UsedUpError struct{ Grant string }

func (e UsedUpError) Error() string { return "the grant " + e.Grant + " is used up" }

// Begin records, all or nothing, that call is about to run: its rows, its
// callId, and one use of each grant in maxUses.
func (l *Log) Begin(call Call, maxUses map[string]int, rows []Row) error {
	return l.write(func(tx *sql.Tx) ([]Row, error) {
		for grant, limit := range maxUses {
			var count int
			err := tx.QueryRow(`INSERT INTO uses VALUES (?, 1) ON CONFLICT DO UPDATE SET count = count + 1 RETURNING count`, grant).Scan(&count)
			if err != nil {
				return nil, err
			} else if count > limit {
				return nil, UsedUpError{grant}
			}
		}
		_, err := tx.Exec(`INSERT INTO runs VALUES (?, ?, nullif(?, ''), ?, NULL)`, call.RunID, call.Agent, call.CallID, call.Digest)
		return rows, err
	})
}

// Finish records a run's outcome. Only for a call with a callId, whose repeat must
// get this result, does it wait for the disk. For others that follows in a moment,
// and a power cut before then leaves the run unknown, as one a moment earlier would.
func (l *Log) Finish(result wire.Run, row Row) error {
	err := l.commit(func(tx *sql.Tx) ([]Row, error) { return []Row{row}, setResult(tx, result) })
	if err == nil && row.Meta.CallID != "" {
		return l.sync()
	}
	// A failure refuses the next call.
	time.AfterFunc(2*time.Millisecond, func() { _ = l.sync() })
	return err
}

func setResult(tx *sql.Tx, result wire.Run) error {
	// A command chooses these, and the journal is bounded only by its count of runs.
	result.Blocked = nil
	data, err := json.Marshal(result)
	if err == nil {
		_, err = tx.Exec(`UPDATE runs SET result = ? WHERE id = ?`, string(data), result.RunID)
	}
	return err
}

// UnknownRun is the result of a run whose daemon was lost.
func UnknownRun(runID string) wire.Run {
	return wire.Run{RunID: runID, Status: wire.Unknown, Hint: wire.LostHint}
}

// Sweep closes the runs that an earlier daemon left without an outcome.
func (l *Log) Sweep() error {
	return l.write(func(tx *sql.Tx) (ends []Row, err error) {
		rows, err := tx.Query(`SELECT id, agent, coalesce(call_id, '') FROM runs WHERE result IS NULL`)
		err = sqlite.Each(rows, err, func() error {
			end := Row{Surface: Daemon, Event: RunEnd, Result: Allowed, Meta: wire.EntryMeta{Status: wire.Unknown}}
			err := rows.Scan(&end.Meta.RunID, &end.Agent, &end.Meta.CallID)
			ends = append(ends, end)
			return err
		})
		for _, end := range ends {
			err = errors.Join(err, setResult(tx, UnknownRun(end.Meta.RunID)))
		}
		return ends, err
	})
}

// ErrNoRun reports that the journal has no such run for that agent.
var ErrNoRun = errors.New("no such run")

// Lookup finds agent's run by want's RunID or else its CallID, and returns the
// digest of its arguments and its result, which is unknown if none was recorded.
func (l *Log) Lookup(want Call) (digest string, result wire.Run, err error) {
	query, key := `SELECT id, digest, result FROM runs WHERE agent = ? AND id = ?`, want.RunID
	if key == "" {
		query, key = `SELECT id, digest, result FROM runs WHERE agent = ? AND call_id = ?`, want.CallID
	}
	var data []byte
	switch err = l.db.QueryRow(query, want.Agent, key).Scan(&result.RunID, &digest, &data); {
	case errors.Is(err, sql.ErrNoRows):
		err = ErrNoRun
	case err == nil && data == nil:
		result = UnknownRun(result.RunID)
	case err == nil:
		err = json.Unmarshal(data, &result)
	}
	return digest, result, err
}

// Uses returns how many runs have been counted against grant.
func (l *Log) Uses(grant string) (count int, err error) {
	err = l.db.QueryRow(`SELECT coalesce((SELECT count FROM uses WHERE grant_name = ?), 0)`, grant).Scan(&count)
	return count, err
}

// Learn adds the calls and the spent uses of the log at path to l's. That is on
// disk with l's next row.
func (l *Log) Learn(path string) error {
	// Opening brings it to this release's format.
	other, err := Open(path, false)
	if err != nil {
		return err
	}
	if err := other.Close(); err != nil {
		return err
	}
	if _, err := l.db.Exec(`ATTACH ? AS other`, path); err != nil {
		return err
	}
	err = sqlite.Write(l.db, func(tx *sql.Tx) error {
		_, err := tx.Exec(`
			INSERT OR IGNORE INTO main.runs SELECT * FROM other.runs;
			INSERT INTO main.uses SELECT * FROM other.uses WHERE true ON CONFLICT DO UPDATE SET count = max(count, excluded.count)`)
		return err
	})
	_, detachErr := l.db.Exec(`DETACH other`)
	return errors.Join(err, detachErr)
}

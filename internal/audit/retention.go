package audit

import (
	"database/sql"
	"errors"
	"time"

	"abadge-sandbox/internal/sqlite"
	"abadge-sandbox/internal/wire"
)

// Retention bounds what is kept. The oldest goes first.
type Retention struct {
	Age   time.Duration // of rows
	Bytes int64         // of all rows' lines
	Calls time.Duration // of journal entries
}

// DefaultRetention is what every log uses.
var DefaultRetention = Retention{Age: 400 * 24 * time.Hour, Bytes: 1 << 30, Calls: 31 * 24 * time.Hour}

// Pruning rides on writes, so an idle daemon does nothing, and goes in batches,
// so no call waits long. A batch outpaces the rows written between two.
const (
	pruneEvery = 1000
	pruneBatch = 4 * pruneEvery
)

var errEnough = errors.New("enough")

// prune deletes what is past retention when that is due. It returns a row that
// names the last row deleted, by which Verify tells pruning from tampering.
func (l *Log) prune(tx *sql.Tx, now time.Time, written int64, adding int) ([]Row, error) {
	if l.since += adding; l.mirror != nil || l.since < pruneEvery && now.Sub(l.pruned) < time.Hour {
		return nil, nil
	}
	l.since, l.pruned = 0, now
	_, err := tx.Exec(`DELETE FROM runs WHERE id IN (SELECT id FROM runs WHERE id < ? AND result IS NOT NULL LIMIT ?)`,
		runIDPrefix(now.Add(-l.retention.Calls)), pruneBatch)
	if err != nil {
		return nil, err
	}
	var last Head
	oldest := wire.Timestamp(now.Add(-l.retention.Age))
	rows, err := tx.Query(`SELECT id, written, line, coalesce(line ->> 'occurredAt', '') FROM log ORDER BY id LIMIT ?`, pruneBatch)
	err = sqlite.Each(rows, err, func() error {
		var id, upTo int64
		var line []byte
		var at string
		if err := rows.Scan(&id, &upTo, &line, &at); err != nil {
			return err
		} else if at >= oldest && written-upTo < l.retention.Bytes {
			return errEnough
		}
		last = headOf(id, line)
		return nil
	})
	if err != nil && !errors.Is(err, errEnough) {
		return nil, err
	} else if last.ID == 0 {
		return nil, nil
	}
	_, err = tx.Exec(`DELETE FROM log WHERE id <= ?`, last.ID)
	return []Row{{Surface: Admin, Event: Pruned, Result: Allowed, Detail: last.String()}}, err
}

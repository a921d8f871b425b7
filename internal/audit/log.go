package audit

import (
	"database/sql"
	"errors"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"abadge-sandbox/internal/sqlite"
	"abadge-sandbox/internal/wire"
)

// DatabaseFile is the log's file in the state directory.
const DatabaseFile = "audit.db"

// The indexes are on the line itself, so that no column outside the hash can
// hide a row from a query.
const version1 = `
CREATE TABLE log (
	id      INTEGER PRIMARY KEY,
	written INTEGER NOT NULL,       -- bytes of all lines up to here, for retention
	line    TEXT NOT NULL
) STRICT;
CREATE INDEX log_by_agent ON log (line ->> 'agentId', id) WHERE line ->> 'hidden' IS NULL;
CREATE INDEX log_by_item ON log (line ->> 'agentId', line ->> 'itemId', id)
	WHERE line ->> 'hidden' IS NULL AND line ->> 'itemId' IS NOT NULL;
CREATE TABLE runs (
	id      TEXT PRIMARY KEY,       -- starts with the time, so old ones sort first
	agent   TEXT NOT NULL,
	call_id TEXT,
	digest  TEXT NOT NULL,          -- of the call's arguments
	result  TEXT                    -- null until the outcome is known
) STRICT, WITHOUT ROWID;
CREATE UNIQUE INDEX runs_by_call ON runs (agent, call_id) WHERE call_id IS NOT NULL;
CREATE INDEX runs_open ON runs (id) WHERE result IS NULL;
CREATE TABLE uses (grant_name TEXT PRIMARY KEY, count INTEGER NOT NULL) STRICT, WITHOUT ROWID;`

// Log is an open log. It is safe for concurrent use, also by several processes.
type Log struct {
	db        *sql.DB
	retention Retention

	mu       sync.Mutex // orders commits
	unsynced []numbered
	mirror   *mirror
	pruned   time.Time
	since    int // rows appended since then

	syncing sync.Mutex // guards the rest
	journal *os.File   // the database's write-ahead log; nil if it is in memory
	syncErr atomic.Pointer[os.SyscallError]
	ship    func(line []byte)
	shipped int64
}

// Open opens the log at path. Only init may create one: a log that started
// again by itself would forget the calls that ran and the uses that were spent.
func Open(path string, create bool) (*Log, error) {
	db, err := sqlite.Open(path, create, version1)
	if err != nil {
		return nil, err
	}
	l := &Log{db: db, retention: DefaultRetention}
	if path == sqlite.Memory {
		return l, nil
	}
	// NORMAL is FULL less the sync of the journal after each commit, which sync does.
	if _, err = db.Exec(`PRAGMA synchronous = NORMAL`); err == nil {
		l.journal, err = os.Open(path + "-wal")
	}
	if err != nil {
		db.Close()
		return nil, err
	}
	return l, nil
}

// OpenPrivate makes a private daemon's log, which lives in memory. If file is
// not nil each row is also appended there, continuing the chain that it holds.
func OpenPrivate(file *os.File) (*Log, error) {
	l, err := Open(sqlite.Memory, true)
	if err != nil || file == nil {
		return l, err
	}
	l.mirror, err = newMirror(file)
	return l, err
}

// Close closes the log.
func (l *Log) Close() error {
	defer l.journal.Close()
	return errors.Join(l.sync(), l.db.Close())
}

// Append adds rows, which are on disk when it returns nil.
func (l *Log) Append(rows ...Row) error {
	return l.write(func(*sql.Tx) ([]Row, error) { return rows, nil })
}

// write is commit, and returns once that is on disk.
func (l *Log) write(change func(*sql.Tx) ([]Row, error)) error {
	// Or a call that is bound to be refused would spend its callId and a use.
	if failed := l.syncErr.Load(); failed != nil {
		return failed
	}
	if err := l.commit(change); err != nil {
		return err
	}
	return l.sync()
}

// commit makes what change does one transaction with the rows that it returns.
// That outlasts the process at once, and a power cut after the next sync.
func (l *Log) commit(change func(*sql.Tx) ([]Row, error)) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	var lines [][]byte
	var before Head
	err := sqlite.Write(l.db, func(tx *sql.Tx) error {
		rows, err := change(tx)
		if err != nil {
			return err
		}
		var written int64
		if before, written, err = l.head(tx); err != nil {
			return err
		}
		now := time.Now()
		note, err := l.prune(tx, now, written, len(rows))
		if err != nil {
			return err
		}
		head := before
		for _, row := range append(note, rows...) {
			row.Time = wire.Timestamp(now)
			line, err := row.seal(head)
			if err != nil {
				return err
			}
			head, written, lines = Head{row.ID, row.Hash}, written+int64(len(line)), append(lines, line)
			if _, err := tx.Exec(`INSERT INTO log VALUES (?, ?, ?)`, row.ID, written, string(line)); err != nil {
				return err
			}
		}
		return l.mirror.append(lines)
	})
	for i := 0; err == nil && i < len(lines); i++ {
		l.unsynced = append(l.unsynced, numbered{before.ID + 1 + int64(i), lines[i]})
	}
	return err
}

func (l *Log) head(tx *sql.Tx) (head Head, written int64, err error) {
	var line []byte
	err = tx.QueryRow(`SELECT id, written, line FROM log ORDER BY id DESC LIMIT 1`).Scan(&head.ID, &written, &line)
	if errors.Is(err, sql.ErrNoRows) {
		return l.mirror.start(), 0, nil
	}
	return headOf(head.ID, line), written, err
}

// Scan calls each for every row after the id after, oldest first, all from one
// moment. each must not use the log.
func (l *Log) Scan(after int64, each func(id int64, line []byte) error) error {
	rows, err := l.db.Query(`SELECT id, line FROM log WHERE id > ? ORDER BY id`, after)
	return scanLines(rows, err, each)
}

// ScanBack is Scan over all rows, newest first.
func (l *Log) ScanBack(each func(id int64, line []byte) error) error {
	rows, err := l.db.Query(`SELECT id, line FROM log ORDER BY id DESC`)
	return scanLines(rows, err, each)
}

func scanLines(rows *sql.Rows, err error, each func(id int64, line []byte) error) error {
	return sqlite.Each(rows, err, func() error {
		var id int64
		var line []byte
		if err := rows.Scan(&id, &line); err != nil {
			return err
		}
		return each(id, line)
	})
}

// Recent returns the newest rows that agent may see, of one item if itemID is set.
func (l *Log) Recent(agent, itemID string, limit int) (found []Row, err error) {
	const visible = `SELECT id, line FROM log WHERE line ->> 'hidden' IS NULL AND line ->> 'agentId' = ? `
	var rows *sql.Rows
	if itemID == "" {
		rows, err = l.db.Query(visible+`ORDER BY id DESC LIMIT ?`, agent, limit)
	} else {
		rows, err = l.db.Query(visible+`AND line ->> 'itemId' = ? ORDER BY id DESC LIMIT ?`, agent, itemID, limit)
	}
	// Parsing comes afterwards, since every call waits for this connection.
	var lines [][]byte
	err = scanLines(rows, err, func(_ int64, line []byte) error {
		lines = append(lines, line)
		return nil
	})
	found = make([]Row, len(lines))
	for i := 0; err == nil && i < len(lines); i++ {
		found[i], err = ParseRow(lines[i])
	}
	return found, err
}

package audit

import (
	"database/sql"
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

type numbered struct {
	id   int64
	line []byte
}

// sync puts every commit so far on disk, and then ships its rows. It runs outside
// the transactions, so calls that arrive together share one wait for the disk.
func (l *Log) sync() error {
	l.syncing.Lock()
	defer l.syncing.Unlock()
	l.mu.Lock()
	rows := l.unsynced
	l.unsynced = nil
	l.mu.Unlock()
	// A failure is final: the kernel drops what it could not write, and a later
	// sync would succeed over the gap.
	if len(rows) > 0 && l.journal != nil {
		if err := unix.Fdatasync(int(l.journal.Fd())); err != nil {
			l.syncErr.Store(&os.SyscallError{Syscall: "fdatasync", Err: err})
		}
	}
	if failed := l.syncErr.Load(); failed != nil {
		return failed
	}
	for _, row := range rows {
		switch {
		case l.ship == nil || row.id <= l.shipped:
		case row.id == l.shipped+1:
			l.ship(row.line)
			l.shipped++
		default:
			l.catchUp()
		}
	}
	return nil
}

// ShipTo has every row passed to ship, in order, starting with those that
// administrative commands wrote since a daemon last did.
func (l *Log) ShipTo(ship func(line []byte)) error {
	l.syncing.Lock()
	defer l.syncing.Unlock()
	err := l.db.QueryRow(`SELECT id FROM log WHERE line ->> 'surface' IS NOT ? ORDER BY id DESC LIMIT 1`, Admin).Scan(&l.shipped)
	if err != nil && !errors.Is(err, sql.ErrNoRows) {
		return err
	}
	l.ship = ship
	return nil
}

// CatchUp ships the rows that other processes wrote.
func (l *Log) CatchUp() {
	l.syncing.Lock()
	defer l.syncing.Unlock()
	if l.ship != nil {
		l.catchUp()
	}
}

func (l *Log) catchUp() {
	// What cannot be read now is shipped with the next row.
	_ = l.Scan(l.shipped, func(id int64, line []byte) error {
		l.ship(line)
		l.shipped = id
		return nil
	})
}

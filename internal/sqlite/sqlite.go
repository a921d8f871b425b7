// Package sqlite opens the state's databases with one set of durability
// settings and a format version.
package sqlite

import (
	"database/sql"
	"errors"
	"fmt"
	"net/url"
	"os"

	"github.com/mattn/go-sqlite3"
)

// Memory is the path of a database that is never written to disk.
const Memory = ":memory:"

// Open opens the database at path, or makes it if create is set. steps[i]
// brings format version i to i+1. A release only ever appends steps.
//
// The database keeps one connection for life, opened here: the process may
// lose the right to reach path afterwards.
func Open(path string, create bool, steps ...string) (*sql.DB, error) {
	if path != Memory {
		flags := os.O_RDWR
		if create {
			flags |= os.O_CREATE
		}
		// SQLite would make the file 0644, and gives its journal the file's mode.
		f, err := os.OpenFile(path, flags, 0o600)
		if err != nil {
			return nil, err
		}
		f.Close()
	}
	db, err := sql.Open("sqlite3", "file:"+(&url.URL{Path: path}).EscapedPath()+
		"?_journal_mode=WAL&_synchronous=FULL&_busy_timeout=30000&_txlock=immediate&_stmt_cache_size=32&_mutex=no")
	if err != nil {
		return nil, err
	}
	db.SetMaxOpenConns(1)
	if err := migrate(db, create, steps); err != nil {
		db.Close()
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return db, nil
}

func migrate(db *sql.DB, create bool, steps []string) error {
	if _, err := db.Exec(`PRAGMA temp_store = MEMORY; PRAGMA trusted_schema = OFF`); err != nil {
		return err
	}
	var version int
	if err := db.QueryRow(`PRAGMA user_version`).Scan(&version); err != nil || version == len(steps) {
		return err
	}
	return Write(db, func(tx *sql.Tx) error {
		// Another process may have migrated since the look above.
		if err := tx.QueryRow(`PRAGMA user_version`).Scan(&version); err != nil {
			return err
		}
		if version > len(steps) {
			return fmt.Errorf("has format version %d and this release reads up to %d; upgrade abadge-sandbox", version, len(steps))
		} else if version < 0 || version == 0 && !create {
			return errors.New("is empty or damaged; restore a backup")
		}
		for _, step := range steps[version:] {
			if _, err := tx.Exec(step); err != nil {
				return err
			}
		}
		_, err := tx.Exec(fmt.Sprintf(`PRAGMA user_version = %d`, len(steps)))
		return err
	})
}

// Write runs change in a transaction, which is on disk when Write returns nil.
func Write(db *sql.DB, change func(*sql.Tx) error) error {
	tx, err := db.Begin()
	if err != nil {
		return err
	}
	if err := change(tx); err != nil {
		// A full disk has rolled it back already.
		_ = tx.Rollback()
		return err
	}
	return tx.Commit()
}

// Each calls scan for every row that a query returned, and closes them. scan
// must not use the database, whose one connection is busy.
func Each(rows *sql.Rows, err error, scan func() error) error {
	if err != nil {
		return err
	}
	defer rows.Close()
	for rows.Next() {
		if err := scan(); err != nil {
			return err
		}
	}
	return rows.Err()
}

// Corrupt reports whether err means that a database file is damaged.
func Corrupt(err error) bool {
	e, ok := errors.AsType[sqlite3.Error](err)
	return ok && (e.Code == sqlite3.ErrCorrupt || e.Code == sqlite3.ErrNotADB)
}

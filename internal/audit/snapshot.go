package audit

import "abadge-sandbox/internal/sqlite"

// Snapshot writes the log as it is at one moment to the new file path.
func (l *Log) Snapshot(path string) error { return sqlite.Snapshot(l.db, path) }

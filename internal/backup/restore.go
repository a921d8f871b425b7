package backup

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"abadge-sandbox/internal/audit"
	"abadge-sandbox/internal/secret"
	"abadge-sandbox/internal/store"
)

// Errors that callers have a cure for.
var (
	ErrNotEmpty = errors.New("the store has items, and a restore replaces them all")
	ErrUnusable = errors.New("the present state cannot be opened")
)

// Restore says how to put a backup in place of the store in Dir, which no daemon
// may be using.
type Restore struct {
	Dir       string
	Overwrite bool
	// Passphrase is called if the backed-up store has one. A store that nobody
	// can open must not replace one that works.
	Passphrase func() (secret.Value, error)
	// Row is appended to the log before the store changes.
	Row audit.Row
}

// Restored is what a restore did.
type Restored struct {
	Items int
	// KeptLog means that Dir had a log. It is never wound back: it knows which
	// calls have run and how much of each grant is used up.
	KeptLog bool
	// OldKey is where a key file that had no store was put, if there was one.
	OldKey string
}

// From restores the decrypted backup r. The store changes in one transaction,
// after all of r has been read and checked.
func (o Restore) From(r io.Reader) (done Restored, err error) {
	present, err := o.present()
	if err != nil {
		return done, err
	}
	scratch, err := os.MkdirTemp(o.Dir, scratchPrefix)
	if err != nil {
		return done, err
	}
	defer os.RemoveAll(scratch)
	key, err := unpack(r, scratch)
	defer key.Wipe()
	if err != nil {
		return done, fmt.Errorf("cannot unpack the backup: %w", err)
	}
	staged, err := openWith(scratch, key, o.Passphrase)
	if err != nil {
		return done, fmt.Errorf("the store in the backup: %w", err)
	}
	defer staged.Close()
	items, err := staged.List("")
	// A restore neither undoes the operator's lock nor brings back an old one.
	if err = errors.Join(err, staged.KeepLocked(present.KeepLocked)); err != nil {
		return done, err
	}
	done.Items = len(items)
	if done.KeptLog, err = o.record(filepath.Join(scratch, audit.DatabaseFile)); err != nil {
		return done, err
	}
	if done.OldKey, err = o.spareKey(key); err != nil {
		return done, err
	}
	return done, staged.CopyTo(o.Dir, key)
}

// spareKey keeps a key file whose store is not in Dir. That store may have been
// moved away to be salvaged, and this is its only key.
func (o Restore) spareKey(restored secret.Value) (string, error) {
	path := filepath.Join(o.Dir, store.KeyFile)
	old, err := os.ReadFile(path)
	defer clear(old)
	if _, hasStore := os.Lstat(filepath.Join(o.Dir, store.DatabaseFile)); errors.Is(err, fs.ErrNotExist) || hasStore == nil || bytes.Equal(old, restored.Reveal()) {
		return "", nil
	}
	spare := fmt.Sprintf("%s.before-restore.%d", path, time.Now().UnixMilli())
	return spare, os.Link(path, spare)
}

// present looks at the store that would be replaced, if there is one.
func (o Restore) present() (store.Status, error) {
	s, err := store.Open(o.Dir)
	if errors.Is(err, store.ErrNoStore) {
		return store.Status{}, nil
	} else if err != nil {
		return store.Status{}, fmt.Errorf("%w: %w", ErrUnusable, err)
	}
	defer s.Close()
	if items, err := s.List(""); !o.Overwrite && (err != nil || len(items) > 0) {
		return store.Status{}, ErrNotEmpty
	}
	return s.Status()
}

// record appends the row to Dir's log, which becomes the one at staged if Dir
// has none.
func (o Restore) record(staged string) (kept bool, err error) {
	path := filepath.Join(o.Dir, audit.DatabaseFile)
	log, err := audit.Open(path, false)
	if kept = !errors.Is(err, fs.ErrNotExist); !kept {
		log, err = audit.Open(staged, false)
	} else if err != nil {
		err = fmt.Errorf("%w: %w", ErrUnusable, err)
	}
	if err != nil {
		return kept, err
	}
	if kept {
		// It may be a new host's, which knows nothing of the calls before the backup.
		if err := log.Learn(staged); err != nil {
			log.Close()
			return kept, err
		}
	}
	// Closing folds the journal into the file and syncs it.
	if err := errors.Join(log.Append(o.Row), log.Close()); err != nil || kept {
		return kept, err
	}
	// SQLite would apply the journal of a log that was moved away to this one.
	if err := os.RemoveAll(path + "-wal"); err != nil {
		return false, err
	}
	return false, os.Rename(staged, path)
}

// unpack writes the databases into dir, and returns the key if there is one.
func unpack(r io.Reader, dir string) (key secret.Value, err error) {
	for archive := tar.NewReader(r); err == nil; {
		var header *tar.Header
		switch header, err = archive.Next(); {
		case errors.Is(err, io.EOF):
			// Only the end of the stream shows that it was not cut short.
			_, err = io.Copy(io.Discard, r)
			return key, err
		case err != nil:
		case header.Name == store.KeyFile:
			key, err = secret.Read(archive)
		case header.Name == store.DatabaseFile || header.Name == audit.DatabaseFile:
			err = writeFile(filepath.Join(dir, header.Name), archive)
		default:
			err = errors.New("it holds a file that this release does not know")
		}
	}
	return key, err
}

func writeFile(path string, r io.Reader) error {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = io.Copy(f, r)
	return errors.Join(err, f.Sync(), f.Close())
}

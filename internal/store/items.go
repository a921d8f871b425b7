package store

import (
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"abadge-sandbox/internal/item"
	"abadge-sandbox/internal/secret"
	"abadge-sandbox/internal/sqlite"
)

// MaxFields is the most fields that one item has.
const MaxFields = 64

// Content is the encrypted part of an item.
type Content struct {
	Kind   string
	Tags   []string
	Fields secret.Fields
}

// payload is what is encrypted. It repeats its row, since grants follow labels:
// a payload moved under another label would be a value under another grant.
type payload struct {
	ID      string            `json:"id"`
	Version int               `json:"version"`
	Profile string            `json:"profile"`
	Label   string            `json:"label"`
	Kind    string            `json:"kind"`
	Tags    []string          `json:"tags,omitempty"`
	Fields  map[string][]byte `json:"fields"`
}

// A querier is the database or a transaction on it.
type querier interface {
	QueryRow(query string, args ...any) *sql.Row
}

const selectInfo = `SELECT id, profile, label, version, created, updated FROM items `

func scanInfo(scan func(...any) error) (info item.Info, err error) {
	var created, updated int64
	if err = scan(&info.ID, &info.Profile, &info.Label, &info.Version, &created, &updated); errors.Is(err, sql.ErrNoRows) {
		return info, ErrNotFound
	}
	info.Created, info.Updated = time.UnixMicro(created), time.UnixMicro(updated)
	return info, err
}

// Find looks an item up by its label if ref has one, and else by its id.
func (s *Store) Find(ref item.Ref) (item.Info, error) { return find(s.db, ref) }

func find(q querier, ref item.Ref) (item.Info, error) {
	if ref.Label == "" {
		return scanInfo(q.QueryRow(selectInfo+`WHERE id = ?`, ref.ID).Scan)
	}
	return scanInfo(q.QueryRow(selectInfo+`WHERE profile = ? AND label = ?`, ref.Profile, ref.Label).Scan)
}

// Removed returns the names that the removed item id had.
func (s *Store) Removed(id string) (item.Ref, error) {
	ref := item.Ref{ID: id}
	err := s.db.QueryRow(`SELECT profile, label FROM removed WHERE id = ?`, id).Scan(&ref.Profile, &ref.Label)
	if errors.Is(err, sql.ErrNoRows) {
		err = ErrNotFound
	}
	return ref, err
}

// List returns the items of profile, or of all if it is empty, in order of name.
func (s *Store) List(profile string) (items []item.Info, err error) {
	var rows *sql.Rows
	if profile == "" {
		rows, err = s.db.Query(selectInfo + `ORDER BY profile, label`)
	} else {
		rows, err = s.db.Query(selectInfo+`WHERE profile = ? ORDER BY label`, profile)
	}
	err = sqlite.Each(rows, err, func() error {
		info, err := scanInfo(rows.Scan)
		items = append(items, info)
		return err
	})
	return items, err
}

// Read decrypts the item id as it is now. The caller wipes its fields.
func (s *Store) Read(id string) (Content, error) { return s.read(s.db, id) }

func (s *Store) read(q querier, id string) (Content, error) {
	var row payload
	var recipient string
	var sealed, sealedKey []byte
	err := q.QueryRow(`
		SELECT version, profile, label, payload, coalesce(recipient, ''), identity
		FROM items LEFT JOIN profiles ON name = profile WHERE id = ?`, id).
		Scan(&row.Version, &row.Profile, &row.Label, &sealed, &recipient, &sealedKey)
	if errors.Is(err, sql.ErrNoRows) {
		return Content{}, ErrNotFound
	} else if err != nil {
		return Content{}, err
	}
	key, err := s.profileKey(recipient, sealedKey)
	if err != nil {
		return Content{}, err
	}
	plain, err := decrypt(key, sealed)
	defer clear(plain)
	var p payload
	if err != nil || json.Unmarshal(plain, &p) != nil {
		return Content{}, ErrIntegrity
	}
	content := Content{p.Kind, p.Tags, secret.Fields{}}
	for name, value := range p.Fields {
		content.Fields[name] = secret.New(value)
	}
	if p.ID != id || p.Version != row.Version || p.Profile != row.Profile || p.Label != row.Label {
		content.Fields.Wipe()
		return Content{}, ErrIntegrity
	}
	return content, nil
}

// Tx is a set of changes that are made together or not at all.
type Tx struct {
	store *Store
	tx    *sql.Tx
}

// Change runs change, which must use the store only through its Tx.
func (s *Store) Change(change func(Tx) error) error {
	err := sqlite.Write(s.db, func(tx *sql.Tx) error { return change(Tx{s, tx}) })
	if err == nil {
		// The journal still holds what was replaced. If a reader is in the way,
		// a later checkpoint does this.
		_, _ = s.db.Exec(`PRAGMA wal_checkpoint(TRUNCATE)`)
	}
	return err
}

// Find is Store.Find.
func (t Tx) Find(ref item.Ref) (item.Info, error) { return find(t.tx, ref) }

// Read is Store.Read.
func (t Tx) Read(id string) (Content, error) { return t.store.read(t.tx, id) }

// Put adds the item with ref's label, or gives it its next version.
func (t Tx) Put(ref item.Ref, content Content) (item.Info, error) {
	if len(content.Fields) == 0 || len(content.Fields) > MaxFields {
		return item.Info{}, fmt.Errorf("an item has 1 to %d fields", MaxFields)
	}
	now := time.Now()
	info, err := t.Find(ref)
	if errors.Is(err, ErrNotFound) && ref.Label != "" {
		info = item.Info{Ref: item.Ref{ID: item.NewID(), Profile: ref.Profile, Label: ref.Label}, Created: now}
	} else if err != nil {
		return info, err
	}
	info.Version, info.Updated = info.Version+1, now
	p := payload{info.ID, info.Version, info.Profile, info.Label, content.Kind, content.Tags, map[string][]byte{}}
	for name, value := range content.Fields {
		p.Fields[name] = value.Reveal()
	}
	plain, err := json.Marshal(p)
	if err != nil {
		return info, err
	}
	defer clear(plain)
	to, err := profileRecipient(t.tx, info.Profile)
	if err != nil {
		return info, err
	}
	sealed, err := encrypt(to, plain)
	if err != nil {
		return info, err
	}
	_, err = t.tx.Exec(`INSERT OR REPLACE INTO items VALUES (?, ?, ?, ?, ?, ?, ?)`,
		info.ID, info.Profile, info.Label, info.Version, info.Created.UnixMicro(), now.UnixMicro(), sealed)
	return info, err
}

// Remove deletes an item, and its profile's key with the profile's last item.
func (t Tx) Remove(info item.Info) error {
	_, err := t.tx.Exec(`
		DELETE FROM items WHERE id = ?;
		INSERT INTO removed VALUES (?, ?, ?);
		DELETE FROM profiles WHERE name = ? AND NOT EXISTS (SELECT 1 FROM items WHERE profile = name)`,
		info.ID, info.ID, info.Profile, info.Label, info.Profile)
	return err
}

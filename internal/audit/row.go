// Package audit keeps the hash-chained log and, in the same transactions, the
// journal that lets a call run at most once.
//
// A row is one line of JSON. Its last member is "hash": the SHA-256 of the line
// without that member, which includes "prev", the hash of the row before.
package audit

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"abadge-sandbox/internal/safetext"
	"abadge-sandbox/internal/wire"
)

// Row is one event. It never holds a value.
type Row struct {
	ID       int64          `json:"id"`
	Time     string         `json:"occurredAt"`
	Agent    string         `json:"agentId,omitempty"`
	Surface  string         `json:"surface"`
	Event    string         `json:"eventType"`
	Result   string         `json:"result"`
	ItemID   string         `json:"itemId,omitempty"`
	Item     string         `json:"item,omitempty"` // its label at the time
	Profile  string         `json:"profileId,omitempty"`
	Delivery string         `json:"deliveryMode,omitempty"`
	Field    string         `json:"field,omitempty"`
	Purpose  string         `json:"purpose,omitempty"`
	Meta     wire.EntryMeta `json:"meta,omitzero"`
	// Detail is for the operator alone.
	Detail string `json:"detail,omitempty"`
	// Hidden keeps the whole row from its agent.
	Hidden bool   `json:"hidden,omitempty"`
	Prev   string `json:"prev"`
	Hash   string `json:"hash,omitempty"`
}

// Results.
const (
	Allowed = "allowed"
	Denied  = "denied"
	Expired = "expired"
	Revoked = "revoked"
)

// Surfaces: where an event came from.
const (
	MCP    = "mcp"
	Shell  = "cli"
	Admin  = "admin"
	Daemon = "daemon"
)

// Events that this package writes or depends on.
const (
	RunEnd = "run.end"
	Pruned = "audit.pruned"
)

// Clip shortens text to at most limit bytes, and says so.
func Clip(text string, limit int) string {
	if len(text) <= limit {
		return text
	}
	return fmt.Sprintf("%s[%d more bytes]", strings.ToValidUTF8(text[:limit], ""), len(text)-limit)
}

// ClipArgv shortens argv to about limit bytes. Each argument gives up its end
// before any is dropped, so that a long one cannot hide those after it.
func ClipArgv(argv []string, limit int) []string {
	count := min(len(argv), limit/32)
	total := func(each int) (n int) {
		for _, arg := range argv[:count] {
			n += min(len(arg), each)
		}
		return n
	}
	each := limit
	for total(each) > limit {
		each /= 2
	}
	clipped := make([]string, count, count+1)
	for i := range clipped {
		clipped[i] = Clip(argv[i], each)
	}
	if count < len(argv) {
		clipped = append(clipped, fmt.Sprintf("[%d more arguments]", len(argv)-count))
	}
	return clipped
}

// Head is a row's place in the chain. The zero Head comes before the first row.
type Head struct {
	ID   int64
	Hash string
}

func (h Head) String() string { return fmt.Sprintf("%d:%s", h.ID, h.Hash) }

// ParseHead reads what Head.String wrote.
func ParseHead(text string) (h Head, err error) {
	if _, err := fmt.Sscanf(text, "%d:%s", &h.ID, &h.Hash); err != nil || h.ID < 1 || len(h.Hash) != 2*sha256.Size {
		return h, errors.New("want a head as ID:HASH")
	}
	return h, nil
}

const hashMember = `,"hash":"`

// seal makes r the row after prev, and returns its line.
func (r *Row) seal(prev Head) ([]byte, error) {
	r.ID, r.Prev, r.Hash = prev.ID+1, prev.Hash, ""
	var b bytes.Buffer
	encoder := json.NewEncoder(&b)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(r); err != nil {
		return nil, err
	}
	open := safetext.JSON(bytes.TrimSuffix(b.Bytes(), []byte("}\n")))
	r.Hash = hash(open)
	return append(open, hashMember+r.Hash+`"}`...), nil
}

// hash covers a line's bytes rather than its fields, so that rows verify
// whatever fields later releases add.
func hash(open []byte) string {
	h := sha256.New()
	h.Write(open)
	h.Write([]byte("}"))
	return hex.EncodeToString(h.Sum(nil))
}

// headOf reads a line's hash without parsing the rest.
func headOf(id int64, line []byte) Head {
	_, tail := cutHash(line)
	return Head{id, tail}
}

func cutHash(line []byte) (open []byte, hash string) {
	i := bytes.LastIndex(line, []byte(hashMember))
	if i < 0 {
		return line, ""
	}
	return line[:i], strings.TrimSuffix(string(line[i+len(hashMember):]), `"}`)
}

// ParseRow reads a line.
func ParseRow(line []byte) (r Row, err error) {
	if json.Unmarshal(line, &r) != nil || r.ID < 1 {
		return r, errors.New("not a row of the audit log")
	}
	return r, nil
}

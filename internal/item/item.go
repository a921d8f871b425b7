// Package item names and describes items. It never holds a value.
package item

import (
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"
)

// DefaultProfile holds the items whose reference names no profile.
const DefaultProfile = "default"

// A Ref names an item either by ID or by Profile and Label.
type Ref struct {
	ID      string
	Profile string
	Label   string
}

// ParseRef reads an id, a label or "profile/label".
func ParseRef(s string) (Ref, error) {
	if IsID(s) {
		return Ref{ID: strings.ToLower(s)}, nil
	}
	profile, label, ok := strings.Cut(s, "/")
	if !ok {
		profile, label = DefaultProfile, s
	}
	if err := CheckName(profile); err != nil {
		return Ref{}, fmt.Errorf("the profile %w", err)
	}
	if err := CheckName(label); err != nil {
		return Ref{}, fmt.Errorf("the label %w", err)
	}
	return Ref{Profile: profile, Label: label}, nil
}

// String returns the shortest text that ParseRef reads as r.
func (r Ref) String() string {
	switch {
	case r.Label == "":
		return r.ID
	case r.Profile == DefaultProfile:
		return r.Label
	}
	return r.Profile + "/" + r.Label
}

// CheckName checks a label, or the name of a profile or field. The error
// completes a sentence whose subject the caller gives.
func CheckName(s string) error {
	switch {
	case s == "":
		return errors.New("is empty")
	case len(s) > 128:
		return errors.New("is longer than 128 bytes")
	case strings.ContainsAny(s, "/{}"):
		return errors.New("may not hold /, { or }")
	case IsID(s):
		return errors.New("may not look like an id")
	case s != strings.TrimSpace(s):
		return errors.New("may not start or end with a space")
	case !utf8.ValidString(s) || strings.ContainsFunc(s, func(r rune) bool { return !unicode.IsPrint(r) }):
		return errors.New("must be printable text")
	}
	return nil
}

// IsID reports whether s has the form of a UUID.
func IsID(s string) bool {
	if len(s) != 36 {
		return false
	}
	for i, r := range s {
		if dash := i == 8 || i == 13 || i == 18 || i == 23; dash != (r == '-') || !dash && !unicode.Is(unicode.ASCII_Hex_Digit, r) {
			return false
		}
	}
	return true
}

// NewID returns a random UUID.
func NewID() string {
	b := make([]byte, 16)
	_, _ = rand.Read(b)
	return uuid(b, 4)
}

// ProfileID derives a profile's id from its name, so that a profile which only
// the policy names has one too, and the same one on every host.
func ProfileID(name string) string { return derive("profile", name) }

// ManagedID derives the id of an item that the policy defines.
func ManagedID(r Ref) string { return derive("item", r.Profile+"/"+r.Label) }

func derive(kind, name string) string {
	sum := sha256.Sum256([]byte(kind + "\x00" + name))
	return uuid(sum[:16], 8)
}

func uuid(b []byte, version byte) string {
	b[6] = b[6]&0x0f | version<<4
	b[8] = b[8]&0x3f | 0x80
	return fmt.Sprintf("%x-%x-%x-%x-%x", b[:4], b[4:6], b[6:8], b[8:10], b[10:])
}

// Info is what is known of an item without its key. All of Ref is set.
type Info struct {
	Ref
	Managed bool // defined by the policy rather than stored
	Version int
	Created time.Time
	Updated time.Time
}

// StorageMode is the public name of where the value lives.
func (i Info) StorageMode() string {
	if i.Managed {
		return "server_managed"
	}
	return "zero_knowledge"
}

// Kinds lists the kinds of item.
var Kinds = []string{"login", "api_key", "token", "opaque", "certificate", "ssh_key", "json"}

// MainField names the field that takes a value given with no field name.
func MainField(kind string) string {
	switch kind {
	case "login":
		return "password"
	case "certificate":
		return "cert"
	case "ssh_key":
		return "private_key"
	}
	return "value"
}

// EnvName is the variable that carries the item labelled label when its whole
// profile is injected. It is empty if the label has no ASCII letter or digit.
func EnvName(label string) string {
	var name []byte
	for _, c := range []byte(label) {
		switch {
		case 'a' <= c && c <= 'z':
			name = append(name, c-'a'+'A')
		case 'A' <= c && c <= 'Z' || '0' <= c && c <= '9' || c == '_':
			name = append(name, c)
		case len(name) == 0 || name[len(name)-1] != '_':
			name = append(name, '_')
		}
	}
	s := strings.TrimRight(string(name), "_")
	if s != "" && s[0] <= '9' {
		return "_" + s
	}
	return s
}

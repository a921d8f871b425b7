// Package secret holds credentials in a type that cannot be printed, logged or
// marshalled by accident. Every use of the bytes goes through Reveal, so a
// search for that name lists the places where a value can leave.
package secret

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"unicode"
	"unicode/utf8"
)

// MaxSize is the largest value, in bytes.
const MaxSize = 1 << 20

// ErrTooLarge reports a value past MaxSize.
var ErrTooLarge = errors.New("the value is larger than the limit of 1 MiB")

// Value is one credential. The zero Value is empty.
type Value struct {
	// A closure, because fmt prints unexported fields of an enclosing struct
	// without calling their methods.
	reveal func() []byte
}

// New takes ownership of b.
func New(b []byte) Value { return Value{func() []byte { return b }} }

// Read takes all of r as one value.
func Read(r io.Reader) (Value, error) {
	b, err := io.ReadAll(io.LimitReader(r, MaxSize+1))
	if err != nil {
		return Value{}, err
	}
	if len(b) > MaxSize {
		return Value{}, ErrTooLarge
	}
	return New(b), nil
}

// Reveal returns the bytes themselves, not a copy.
func (v Value) Reveal() []byte {
	if v.reveal == nil {
		return nil
	}
	return v.reveal()
}

// Wipe zeroes the value and every copy of v. Copies that the runtime or a
// library made of the bytes are beyond its reach.
func (v Value) Wipe() { clear(v.Reveal()) }

// Format prints a fixed text for every verb.
func (Value) Format(f fmt.State, _ rune) { _, _ = io.WriteString(f, "[secret]") }

// MarshalText always fails, so that an encoder cannot silently drop or leak v.
func (Value) MarshalText() ([]byte, error) { return nil, errors.New("a secret cannot be marshalled") }

// TrimLine drops the line end, and a byte order mark, that an editor or echo
// put around one line of text. Any other value is returned whole.
func (v Value) TrimLine() Value {
	line := bytes.TrimPrefix(v.Reveal(), []byte("\ufeff"))
	if cut, ok := bytes.CutSuffix(line, []byte("\n")); ok {
		line = bytes.TrimSuffix(cut, []byte("\r"))
	}
	if !utf8.Valid(line) || bytes.ContainsFunc(line, func(r rune) bool { return r != '\t' && unicode.IsControl(r) }) {
		return v
	}
	return New(line)
}

// Fields are an item's values by field name.
type Fields map[string]Value

// Names returns the field names in order.
func (f Fields) Names() []string { return slices.Sorted(maps.Keys(f)) }

// Wipe zeroes every value.
func (f Fields) Wipe() {
	for _, v := range f {
		v.Wipe()
	}
}

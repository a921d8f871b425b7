// Package mask finds values in data, plain or in a common encoding, and
// overwrites them with as many asterisks, so that lengths and framing hold.
//
// It stops echoes and accidents. It cannot stop a party that holds a value and
// wants to pass it on: any private encoding gets through.
package mask

import (
	"bytes"
	"encoding/binary"
	"iter"
	"math/bits"
	"math/rand/v2"
	"slices"
	"sort"

	"abadge-sandbox/internal/secret"
)

const (
	gramSize   = 16       // bytes hashed at each probe
	maxWindow  = 64       // most bytes of a form that are indexed
	maxIndexed = 16 << 10 // longer forms would make a false hit too dear
	filterBits = 17
)

// A Masker knows the forms of some values. It is safe for concurrent use.
//
// It hashes one gram of the data in every stride bytes and compares only on a
// hit. The hash is keyed, and the grams come from the end of a form, away from
// a token's well-known prefix. So the time of a scan tells nothing to a party
// that chooses the data, unless it guesses a whole gram at once.
type Masker struct {
	forms     []form
	unindexed []form
	grams     map[uint64][]gram
	filter    [1 << filterBits / 64]uint64
	key       [2]uint64
	stride    int

	reach    int  // no match is longer than this
	controls bool // some value holds a control character
}

// A gram is the place in a form where gramSize bytes start.
type gram struct{ form, offset int }

// A span is the half-open range of a match.
type span struct{ from, to int }

// New returns a Masker for values. It ignores empty ones.
func New(values ...secret.Value) *Masker {
	m := &Masker{
		grams:  map[uint64][]gram{},
		key:    [2]uint64{rand.Uint64(), rand.Uint64()},
		stride: maxWindow - gramSize + 1,
		reach:  1 << 10,
	}
	var all []form
	for _, v := range values {
		all = append(all, formsOf(v.Reveal())...)
	}
	for _, f := range all {
		// A power of two, so that what a Writer holds back hides the length.
		for m.reach < len(f.text)+len(f.text)/16+2*wrapWidth {
			m.reach *= 2
		}
		m.controls = m.controls || bytes.ContainsFunc(f.text, isControl)
		if len(f.text) < gramSize || len(f.text) > maxIndexed {
			m.unindexed = append(m.unindexed, f)
			continue
		}
		m.forms = append(m.forms, f)
		m.stride = min(m.stride, max(1, len(f.text)*3/4-gramSize+1))
	}
	for i, f := range m.forms {
		// Wherever the form lies, a probe falls on one of its last stride grams.
		for n := range m.stride {
			offset := len(f.text) - gramSize - n
			h := m.hash(f.text[offset:])
			m.grams[h] = append(m.grams[h], gram{i, offset})
			m.filter[h>>(70-filterBits)] |= 1 << (h % 64)
		}
	}
	return m
}

// Wipe zeroes the Masker's copies of the values. It must not be used again.
func (m *Masker) Wipe() {
	for _, forms := range [][]form{m.forms, m.unindexed} {
		for _, f := range forms {
			clear(f.text)
		}
	}
}

// Contains reports whether data holds a value.
func (m *Masker) Contains(data []byte) bool {
	for range m.matches(data) {
		return true
	}
	return false
}

// Mask returns data with every value overwritten. It never changes data, and
// returns data itself if there is no value in it.
func (m *Masker) Mask(data []byte) []byte {
	masked, _ := m.mask(data)
	return masked
}

func (m *Masker) mask(data []byte) (masked []byte, found bool) {
	masked = data
	for s := range m.matches(data) {
		if !found {
			masked, found = bytes.Clone(data), true
		}
		for i := s.from; i < s.to; i++ {
			masked[i] = '*'
		}
	}
	return masked, found
}

// matches yields the matches in data as it is, and then those that appear once
// the lines of wrapped base64 or hex are joined.
func (m *Masker) matches(data []byte) iter.Seq[span] {
	return func(yield func(span) bool) {
		if !m.scan(data, yield) {
			return
		}
		joined, lines := unwrap(data)
		m.scan(joined, func(s span) bool {
			i := sort.Search(len(lines), func(i int) bool { return lines[i].to > s.from })
			for ; i < len(lines) && lines[i].from < s.to; i++ {
				l := lines[i]
				if !yield(span{max(s.from, l.from) + l.shift, min(s.to, l.to) + l.shift}) {
					return false
				}
			}
			return true
		})
	}
}

// scan yields the matches in data until yield returns false, as scan then does.
func (m *Masker) scan(data []byte, yield func(span) bool) bool {
	for at := m.probe(data, 0); at >= 0; at = m.probe(data, at+m.stride) {
		for _, g := range m.grams[m.hash(data[at:])] {
			f, from := m.forms[g.form], at-g.offset
			if from >= 0 && bytes.HasPrefix(data[from:], f.text) && !yield(f.span(data, from)) {
				return false
			}
		}
	}
	for _, f := range m.unindexed {
		for from := 0; ; {
			i := bytes.Index(data[from:], f.text)
			if i < 0 {
				break
			}
			if !yield(f.span(data, from+i)) {
				return false
			}
			// Matches may overlap. Long ones are followed in long steps, which
			// keeps a repetitive value from taking quadratic time.
			from += i + 1 + len(f.text)/gramSize
		}
	}
	return true
}

// probe returns the first of at, at+stride, … whose gram passes the filter, or -1.
func (m *Masker) probe(data []byte, at int) int {
	// Most of a download's masking is this loop. Written so, it stays in registers
	// and has few bounds checks.
	data = slices.Clip(data)
	k0, k1, stride := m.key[0], m.key[1], uint(m.stride)
	for i := uint(at); i+gramSize <= uint(len(data)); i += stride {
		h := mix(k0, k1, (*[gramSize]byte)(data[i:i+gramSize]))
		if m.filter[h>>(70-filterBits)]&(1<<(h%64)) != 0 {
			return int(i)
		}
	}
	return -1
}

func (m *Masker) hash(b []byte) uint64 { return mix(m.key[0], m.key[1], (*[gramSize]byte)(b)) }

func mix(k0, k1 uint64, b *[gramSize]byte) uint64 {
	hi, lo := bits.Mul64(binary.LittleEndian.Uint64(b[:8])^k0, binary.LittleEndian.Uint64(b[8:])^k1)
	return hi ^ lo
}

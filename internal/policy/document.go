package policy

import (
	"bytes"
	"encoding"
	"errors"
	"reflect"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"
	"github.com/pelletier/go-toml/v2/unstable"

	"abadge-sandbox/internal/egress/rule"
	"abadge-sandbox/internal/policy/upstream"
)

// MaxFileSize is the largest policy file, in bytes.
const MaxFileSize = 16 << 20

// document is a policy file as written. Its tags are the only keys there are.
type document struct {
	Agent  map[string]agentKeys    `toml:"agent"`
	Grant  map[string]grantKeys    `toml:"grant"`
	Item   map[string]itemKeys     `toml:"item"`
	Plugin map[string]pluginKeys   `toml:"plugin"`
	Vault  *upstream.VaultSettings `toml:"vault"`

	Network rule.Network `toml:"network"`
}

type agentKeys struct {
	User      string   `toml:"user"`
	Workspace string   `toml:"workspace"`
	Read      []string `toml:"read"`
	Path      []string `toml:"path"`
}

type itemKeys struct {
	Env   string             `toml:"env"`
	File  string             `toml:"file"`
	Vault *upstream.Location `toml:"vault"`
}

// A key that is tagged json:"-" stays out of the grant's fingerprint.
type grantKeys struct {
	Level       string            `toml:"level"`
	Agent       string            `toml:"agent"`
	Item        string            `toml:"item"`
	Profile     string            `toml:"profile"`
	Description string            `toml:"description" json:"-"`
	Capability  string            `toml:"capability" json:"-"`
	Delivery    []string          `toml:"delivery"`
	Env         string            `toml:"env"`
	Field       string            `toml:"field"`
	Commands    [][]string        `toml:"commands"`
	Params      map[string]string `toml:"params"`
	Stdin       *bool             `toml:"stdin"`
	SetEnv      map[string]string `toml:"set_env"`
	PassEnv     []string          `toml:"pass_env"`
	Files       map[string]string `toml:"files"`
	Workspace   string            `toml:"workspace"`
	Keep        []string          `toml:"keep"`
	Output      bool              `toml:"output"`
	Expires     moment            `toml:"expires" json:"-"`
	MaxUses     *int              `toml:"max_uses" json:"-"`
	Rate        string            `toml:"rate" json:"-"`
	Timeout     string            `toml:"timeout"`
	Memory      string            `toml:"memory"`
	Pids        *int              `toml:"pids"`
	Scratch     string            `toml:"scratch"`
	rule.Keys
	ProtocolKeys
}

// moment is a TOML date, a time, or a string that holds either. The library
// decodes a choice of types only into an empty interface.
type moment any

// decode reads one file and notes where each of its keys is.
func (c *compiler) decode(f File) (doc document) {
	fail := func(line int, message string) document {
		c.errors = append(c.errors, Problem{Place{f.Path, line}, message})
		return document{}
	}
	data := bytes.TrimPrefix(f.Data, []byte("\ufeff"))
	switch {
	case len(f.Data) > MaxFileSize:
		return fail(0, "larger than the limit of 16 MiB")
	case bytes.IndexByte(data, 0) >= 0:
		return fail(0, "holds NUL bytes, as UTF-16 does; save it as UTF-8")
	}
	// Otherwise a multi-line string would keep its carriage returns.
	data = bytes.ReplaceAll(data, []byte("\r\n"), []byte("\n"))
	before := len(c.errors)
	c.indexKeys(f.Path, data)
	err := toml.Unmarshal(data, &doc)
	if bad, ok := errors.AsType[*toml.DecodeError](err); ok && len(c.errors) == before {
		line, _ := bad.Position()
		return fail(line, describe(bad))
	} else if err != nil && len(c.errors) == before {
		return fail(0, "not valid TOML")
	}
	return doc
}

// describe says what is wrong without the piece of the file that some of the
// library's messages quote.
func describe(err *toml.DecodeError) string {
	message := strings.TrimPrefix(err.Error(), "toml: ")
	if key := Key(err.Key()); len(key) > 0 && strings.HasPrefix(message, "cannot ") {
		t := reflect.TypeFor[document]()
		for _, name := range key {
			if inner, _ := child(t, name); inner != nil {
				t = inner
			}
		}
		return key.String() + ": want " + tomlKind(t)
	}
	if key := Key(err.Key()); len(key) > 2 && slices.Contains([]string{"http", "public", "deny", "connect"}, key[2]) {
		return key.String() + ": " + message
	}
	if before, character, ok := strings.Cut(message, "U+"); ok && character >= "0080" {
		message = before + "outside ASCII, such as a no-break space or a curly quote"
	}
	return "not valid TOML: " + message
}

func tomlKind(t reflect.Type) string {
	if reflect.PointerTo(t).Implements(reflect.TypeFor[encoding.TextUnmarshaler]()) {
		t = reflect.TypeFor[string]()
	}
	switch t.Kind() {
	case reflect.Pointer:
		return tomlKind(t.Elem())
	case reflect.String:
		return "a string in quotes"
	case reflect.Bool:
		return "true or false"
	case reflect.Slice:
		return "a list in [ ], each entry " + tomlKind(t.Elem())
	case reflect.Map, reflect.Struct:
		return "a table"
	}
	return "a whole number"
}

// indexKeys records the line of every key, and refuses the unknown ones. The
// library's strict mode gives no lines for later checks and ignores case.
func (c *compiler) indexKeys(path string, data []byte) {
	place, counted := Place{path, 1}, 0
	var visit func(*unstable.Node, Key, reflect.Type) (Key, reflect.Type)
	visit = func(node *unstable.Node, key Key, t reflect.Type) (Key, reflect.Type) {
		for parts := node.Key(); t != nil && parts.Next(); {
			offset := int(parts.Node().Raw.Offset)
			place.Line += bytes.Count(data[counted:offset], []byte("\n"))
			counted = offset
			name, outer := string(parts.Node().Data), t
			var known []string
			if t, known = child(t, name); t == nil && outer.Kind() == reflect.Struct {
				c.errors = append(c.errors, Problem{place, unknownKey(key, name, known)})
			}
			key = key.With(name)
			if first, ok := c.places[key.index()]; !ok {
				c.places[key.index()] = place
			} else if (len(key) == 2 || key.index() == "vault") && first.File != path {
				c.errors = append(c.errors, Problem{place, key.String() + " is already defined in " + first.File})
				t = nil
			}
		}
		if node.Kind == unstable.KeyValue && node.Value().Kind == unstable.InlineTable {
			for pairs := node.Value().Children(); pairs.Next(); {
				visit(pairs.Node(), key, t)
			}
		}
		return key, t
	}
	var parser unstable.Parser
	parser.Reset(data)
	var table Key
	tableType := reflect.TypeFor[document]()
	for parser.NextExpression() && len(c.errors) < maxErrors {
		if node := parser.Expression(); node.Kind == unstable.KeyValue {
			visit(node, table, tableType)
		} else {
			table, tableType = visit(node, nil, reflect.TypeFor[document]())
		}
	}
}

// child returns the type of the key name inside t, or else the keys that t has.
func child(t reflect.Type, name string) (inner reflect.Type, known []string) {
	if t.Kind() == reflect.Map {
		inner = t.Elem()
	} else if t.Kind() == reflect.Struct {
		for _, f := range reflect.VisibleFields(t) {
			if tag, _, _ := strings.Cut(f.Tag.Get("toml"), ","); tag != "" && tag == name {
				inner = f.Type
				break
			} else if tag != "" {
				known = append(known, tag)
			}
		}
	}
	if inner != nil && inner.Kind() == reflect.Pointer {
		inner = inner.Elem()
	}
	return inner, known
}

// unknownKey repeats name only if it could be a misspelt key and no credential.
func unknownKey(table Key, name string, known []string) string {
	message := "unknown key"
	best := Closest(name, known)
	if best != "" || len(name) <= 16 && strings.Trim(name, "abcdefghijklmnopqrstuvwxyz_") == "" {
		message += ` "` + name + `"`
	}
	if len(table) > 0 {
		message = table.String() + ": " + message
	}
	if best != "" {
		return message + `; did you mean "` + best + `"?`
	}
	return message
}

// Closest returns the one of known that word is a likely misspelling of, if any.
func Closest(word string, known []string) (best string) {
	limit := min(2, len(word)/2)
	for _, k := range known {
		if len(word) > len(k)+limit {
			continue
		}
		if d := editDistance(strings.ToLower(word), k); d <= limit {
			best, limit = k, d-1
		}
	}
	return best
}

func editDistance(a, b string) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0]++
		for j := range len(b) {
			if a[i] != b[j] {
				diagonal++
			}
			diagonal, row[j+1] = row[j+1], min(diagonal, row[j]+1, row[j+1]+1)
		}
	}
	return row[len(b)]
}

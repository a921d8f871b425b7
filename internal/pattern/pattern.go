// Package pattern matches whole argument lists against patterns with typed
// parameters, such as ["vacuumdb", "-d", "{db}"] with db = "[a-z_]+".
//
// A parameter matches its regular expression in full, within one argument, and
// the same text each time that it appears. It never holds "..", or starts with
// "-", "/" or "@", unless the expression has that as literal text.
package pattern

import (
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"sync"
)

// maxTries bounds the ways of splitting arguments among parameters that one
// match explores, since the arguments are hostile. Past it nothing matches.
const maxTries = 1000

// Params are the compiled parameters that patterns may use.
type Params map[string]param

// Add compiles the parameter name.
func (ps Params) Add(name, expr string) error {
	if placeholder().FindString("{"+name+"}") != "{"+name+"}" {
		return errors.New("want a name of letters, digits and _")
	}
	p, err := compileParam(expr)
	if err != nil {
		return fmt.Errorf("bad regular expression: %w", err)
	}
	ps[name] = p
	return nil
}

// A Pattern matches one whole argument list.
type Pattern struct {
	words  [][]piece
	params Params
}

// A piece is literal text, or the name of a parameter.
type piece struct {
	text    string
	isParam bool
}

var placeholder = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`\{[A-Za-z_][A-Za-z0-9_]*\}`) })

// Compile makes a pattern with one word for each argument.
func Compile(words []string, params Params) (*Pattern, error) {
	p := &Pattern{params: params}
	for _, word := range words {
		pieces, err := split(word, params)
		if err != nil {
			return nil, err
		}
		p.words = append(p.words, pieces)
	}
	return p, nil
}

func split(word string, params Params) ([]piece, error) {
	var pieces []piece
	done := 0
	for _, at := range placeholder().FindAllStringIndex(word, -1) {
		name := word[at[0]+1 : at[1]-1]
		if _, ok := params[name]; !ok {
			// ${HOME}, %{http_code} and {{end}} belong to the program.
			if at[0] > 0 && strings.IndexByte("$%{", word[at[0]-1]) >= 0 {
				continue
			}
			return nil, fmt.Errorf("{%s} is not in params", name)
		}
		if at[0] > done {
			pieces = append(pieces, piece{text: word[done:at[0]]})
		} else if done > 0 {
			return nil, errors.New("two parameters need literal text between them")
		}
		pieces = append(pieces, piece{text: name, isParam: true})
		done = at[1]
	}
	if done < len(word) {
		pieces = append(pieces, piece{text: word[done:]})
	}
	return pieces, nil
}

// Uses reports whether the parameter name appears in p.
func (p *Pattern) Uses(name string) bool {
	return slices.ContainsFunc(p.words, func(w []piece) bool { return slices.Contains(w, piece{name, true}) })
}

// Match reports whether args, all of them, fit p.
func (p *Pattern) Match(args []string) bool {
	if len(args) != len(p.words) {
		return false
	}
	// Neither one parameter nor several between them may spell a mount.
	for i, word := range p.words {
		mounts := 0
		for _, piece := range word {
			mounts += strings.Count(piece.text, mountPrefix)
		}
		if strings.Count(args[i], mountPrefix) != mounts {
			return false
		}
	}
	m := matcher{Pattern: p, args: args}
	return m.from(0, 0, 0, map[string]string{})
}

type matcher struct {
	*Pattern
	args  []string
	tries int
}

// from matches what remains, starting at piece i of word w and byte at of its argument.
func (m *matcher) from(w, i, at int, bound map[string]string) bool {
	if w == len(m.words) {
		return true
	}
	word, arg := m.words[w], m.args[w]
	if i == len(word) {
		return at == len(arg) && m.from(w+1, 0, 0, bound)
	}
	if !word[i].isParam {
		return strings.HasPrefix(arg[at:], word[i].text) && m.from(w, i+1, at+len(word[i].text), bound)
	}
	name := word[i].text
	if value, ok := bound[name]; ok {
		end := at + len(value)
		return strings.HasPrefix(arg[at:], value) && !joinsRisky(arg, at, end) && m.from(w, i+1, end, bound)
	}
	for end := len(arg); end >= at; end-- {
		if last := i+1 == len(word); last && end < len(arg) {
			break
		} else if !last && !strings.HasPrefix(arg[end:], word[i+1].text) {
			continue
		}
		if m.tries++; m.tries > maxTries {
			return false
		}
		if joinsRisky(arg, at, end) || !m.params[name].match(arg[at:end]) {
			continue
		}
		next := maps.Clone(bound)
		next[name] = arg[at:end]
		if m.from(w, i+1, end, next) {
			return true
		}
	}
	return false
}

// joinsRisky reports whether the value arg[at:end] makes, together with the
// text beside it, what it may not hold alone: "{dir}/x" with an empty dir, or
// ".{name}" with a name that starts with a dot.
func joinsRisky(arg string, at, end int) bool {
	dotsAcross := func(i int) bool { return i > 0 && i < len(arg) && arg[i-1] == '.' && arg[i] == '.' }
	return dotsAcross(at) || dotsAcross(end) || (end == 0 && startsRisky(arg))
}

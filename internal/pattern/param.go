package pattern

import (
	"errors"
	"regexp"
	"regexp/syntax"
	"strings"
)

// A param is a regular expression that admits the risky parts of a value (a
// leading "-", "/" or "@", and "..") only where it has them as literal text.
//
// No argument can hold a NUL, so NUL serves as a mark: each risky part of a
// value gets one in front, and the expression is rewritten so that only a
// literal can consume it. Thus `[a-z-]+` refuses "-rf" and `-[a-z]+` admits it.
type param struct{ re *regexp.Regexp }

const (
	mark       = "\x00"
	riskyFirst = "-/@"
)

func compileParam(expr string) (param, error) {
	tree, err := syntax.Parse(expr, syntax.Perl)
	if syntaxErr, ok := errors.AsType[*syntax.Error](err); ok {
		// Its own text would repeat the expression.
		return param{}, errors.New(syntaxErr.Code.String())
	} else if err != nil {
		return param{}, err
	}
	admitMarksInLiterals(tree)
	re, err := regexp.Compile(`\A(?:` + tree.String() + `)\z`)
	if err != nil {
		return param{}, errors.New("expression too large")
	}
	return param{re}, nil
}

func (p param) match(value string) bool {
	if strings.Contains(value, mark) {
		return false
	}
	marked := strings.ReplaceAll(value, "..", mark+"..")
	if startsRisky(value) {
		marked = mark + marked
	}
	return p.re.MatchString(marked)
}

func startsRisky(s string) bool { return s != "" && strings.IndexByte(riskyFirst, s[0]) >= 0 }

func admitMarksInLiterals(re *syntax.Regexp) {
	switch re.Op {
	case syntax.OpAnyChar:
		*re = syntax.Regexp{Op: syntax.OpCharClass, Rune: []rune{1, 0x10ffff}}
	case syntax.OpAnyCharNotNL:
		*re = syntax.Regexp{Op: syntax.OpCharClass, Rune: []rune{1, '\n' - 1, '\n' + 1, 0x10ffff}}
	case syntax.OpCharClass:
		// Ranges are sorted, so only the first can hold NUL.
		switch {
		case len(re.Rune) == 0 || re.Rune[0] != 0:
		case re.Rune[1] == 0:
			re.Rune = re.Rune[2:]
		default:
			re.Rune[0] = 1
		}
	case syntax.OpLiteral:
		text := string(re.Rune)
		if strings.Contains(text, mark) {
			*re = syntax.Regexp{Op: syntax.OpNoMatch}
			return
		}
		literal := &syntax.Regexp{Op: syntax.OpLiteral, Flags: re.Flags, Rune: []rune(strings.ReplaceAll(text, "..", mark+".."))}
		parts := []*syntax.Regexp{literal}
		if startsRisky(text) {
			optional := &syntax.Regexp{Op: syntax.OpQuest, Sub: []*syntax.Regexp{{Op: syntax.OpLiteral, Rune: []rune(mark)}}}
			parts = []*syntax.Regexp{optional, literal}
		}
		*re = syntax.Regexp{Op: syntax.OpConcat, Sub: parts}
	default:
		for _, sub := range re.Sub {
			admitMarksInLiterals(sub)
		}
	}
}

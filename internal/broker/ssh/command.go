package ssh

import (
	"errors"
	"strings"
	"unicode"

	"abadge-sandbox/internal/policy/protocol"
)

// A word is one argument of a remote command line.
type word struct {
	text   string
	quoted bool
}

// command returns the line to send for the one that the client asked for.
func command(r *protocol.SSH, line string) (string, error) {
	if !r.Restricted() {
		return line, nil
	}
	words, err := split(line)
	if err != nil {
		return "", err
	}
	args := make([]string, len(words))
	for i, w := range words {
		args[i] = w.text
	}
	if !r.Lists(args) {
		return "", errors.New("the command is not among the grant's ssh commands")
	}
	return join(words), nil
}

// split reads blanks, quotes and backslashes as a POSIX shell does. Every other
// character is plain text.
func split(line string) ([]word, error) {
	// In csh no quoting holds a line end.
	if strings.ContainsFunc(line, func(r rune) bool { return unicode.IsControl(r) && r != '\t' }) {
		return nil, errors.New("the command holds a control character")
	}
	var (
		words  []word
		text   []byte
		quoted bool
		open   byte // the quote that has yet to be closed
	)
	end := func() {
		if len(text) > 0 || quoted {
			words = append(words, word{string(text), quoted})
		}
		text, quoted = text[:0], false
	}
	for i := 0; i < len(line); i++ {
		switch c := line[i]; {
		case c == open:
			open = 0
		case c == '\\' && i+1 < len(line) && (open == 0 || open == '"' && strings.IndexByte("$`\"\\", line[i+1]) >= 0):
			i++
			text = append(text, line[i])
		case open == 0 && (c == '\'' || c == '"'):
			open, quoted = c, true
		case open == 0 && (c == ' ' || c == '\t'):
			end()
		default:
			text = append(text, c)
		}
	}
	if open != 0 {
		return nil, errors.New("the command has an unclosed quote")
	}
	end()
	return words, nil
}

// join writes words so that a shell reads exactly them. A harmless word keeps
// the form it came in, because not every server runs a shell: git's needs the
// quotes around a path, and a router's accepts none.
func join(words []word) string {
	// Inside single quotes fish still reads a backslash, and csh a "!".
	escape := strings.NewReplacer(`'`, `'\''`, `\`, `'\\'`, `!`, `'\!'`)
	texts := make([]string, len(words))
	for i, w := range words {
		// zsh expands a leading "=". The program has none, so nothing is an assignment.
		if !w.quoted && protocol.Only(w.text, protocol.Bare+"=") && w.text[0] != '=' {
			texts[i] = w.text
		} else {
			texts[i] = "'" + escape.Replace(w.text) + "'"
		}
	}
	return strings.Join(texts, " ")
}

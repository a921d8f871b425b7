// Package safetext keeps text that a model chose from acting on a terminal.
package safetext

import (
	"fmt"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf16"
)

// Line escapes whatever in s is not printable, line ends included.
func Line(s string) string {
	var b strings.Builder
	for _, r := range s {
		if unicode.IsPrint(r) {
			b.WriteRune(r)
		} else {
			b.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return b.String()
}

// Words joins words so that each can be told from the next.
func Words(words []string) string {
	shown := make([]string, len(words))
	for i, word := range words {
		if shown[i] = strconv.Quote(word); word != "" && !strings.ContainsAny(shown[i], ` \'`) {
			shown[i] = word
		}
	}
	return strings.Join(shown, " ")
}

// JSON escapes the characters that encoding/json lets through, such as C1
// controls and bidirectional overrides. The document's meaning stays the same.
func JSON(data []byte) []byte {
	safe := make([]byte, 0, len(data)+128)
	for _, r := range string(data) {
		if r < 0x7f {
			safe = append(safe, byte(r))
		} else if unicode.IsPrint(r) {
			safe = append(safe, string(r)...)
		} else {
			for _, unit := range utf16.AppendRune(nil, r) {
				safe = fmt.Appendf(safe, `\u%04x`, unit)
			}
		}
	}
	return safe
}

package dotenv

import (
	"maps"
	"strings"
	"testing"
)

const sample = `# a comment
BARE=x$7K#z
SINGLE='x$7K#z\n'
DOUBLE="x$7K#z ${HOME}"

export SPACED = padded  # a note
ESCAPED="a\nb\t\"c\" \\ \d"
EMPTY=
NOTE= # only a note
URL=postgres://u:p=w@h/db?a=b
PEM="-----BEGIN KEY-----
line #1

-----END KEY-----
" # ends in a line end
last.name-1=no line end`

var want = map[string]string{
	"BARE": "x$7K#z", "SINGLE": `x$7K#z\n`, "DOUBLE": "x$7K#z ${HOME}", "SPACED": "padded",
	"ESCAPED": "a\nb\t\"c\" \\ \\d", "EMPTY": "", "NOTE": "", "URL": "postgres://u:p=w@h/db?a=b",
	"PEM": "-----BEGIN KEY-----\nline #1\n\n-----END KEY-----\n", "last.name-1": "no line end",
}

func TestParse(t *testing.T) {
	for name, text := range map[string]string{
		"clean":   sample,
		"windows": "\ufeff" + strings.ReplaceAll(sample, "\n", "\r\n") + "\r\n",
		"padded":  "\n \n\t" + sample + " \n\n",
	} {
		entries, err := Parse(".env", []byte(text))
		got := map[string]string{}
		for _, e := range entries {
			got[e.Name] = string(e.Value.Reveal())
		}
		if err != nil || !maps.Equal(got, want) {
			t.Errorf("%s: %v, %q", name, err, got)
		}
	}
}

func TestErrorsGiveTheLineAndNotTheText(t *testing.T) {
	for text, message := range map[string]string{
		"A=1\nhunter2":                          ".env:2: want NAME=value",
		"A='1\n2'\nhunter2 x=1":                 ".env:3: want NAME=value",
		"=hunter2":                              ".env:1: want NAME=value",
		"\nA=\"hunter2\nB=2":                    ".env:2: has a quote that is never closed",
		"A='x'hunter2":                          ".env:1: has text after",
		"hunter2=1\nhunter2=2":                  ".env:2: repeats the name on line 1",
		"A=1\rB=hunter2\r":                      ".env:1: has a bare carriage return",
		"\xff\xfeA\x00=\x00":                    "UTF-16",
		"A=" + strings.Repeat("hunter2", 1<<18): ".env:1: the value is larger than the limit of 1 MiB",
		"#" + strings.Repeat("hunter2 ", 1<<21): "16 MiB",
	} {
		if _, err := Parse(".env", []byte(text)); err == nil || !strings.Contains(err.Error(), message) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%.30q: %v", text, err)
		}
	}
}

// Whatever parses must come back the same after being written out again.
func FuzzParse(f *testing.F) {
	f.Add(sample)
	quote := strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`, "\r", `\r`)
	f.Fuzz(func(t *testing.T, text string) {
		entries, _ := Parse("f", []byte(text))
		for _, e := range entries {
			value := string(e.Value.Reveal())
			again, err := Parse("f", []byte(e.Name+`="`+quote.Replace(value)+`"`))
			if err != nil || len(again) != 1 || string(again[0].Value.Reveal()) != value {
				t.Errorf("line %d does not survive: %v", e.Line, err)
			}
		}
	})
}

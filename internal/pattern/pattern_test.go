package pattern

import (
	"flag"
	"os"
	"regexp"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

func TestMain(m *testing.M) {
	_ = flag.Set("rapid.seed", "1")
	os.Exit(m.Run())
}

func build(expr string, words ...string) (*Pattern, error) {
	params := Params{}
	for _, name := range []string{"a", "b"} {
		if err := params.Add(name, expr); err != nil {
			return nil, err
		}
	}
	return Compile(words, params)
}

func TestMatch(t *testing.T) {
	for _, c := range []struct {
		expr, pattern, args string
		want                bool
	}{
		{`[a-z_]+`, "-d {a}", "-d shop", true},
		{`[a-z_]+`, "-d {a}", "-d shop;id", false},
		{`[a-z_]+`, "-d {a}", "-d shop\n", false},
		{`[a-z_]+`, "-d {a}", "-d shop more", false},
		{`[a-z_]+`, "-d {a}", "-d", false},
		{`^[a-z]+$`, "{a}", "shop", true},
		{`x|y`, "{a}", "xy", false},
		{`[a-z]+`, "{a} {a}.sql", "x x.sql", true},
		{`[a-z]+`, "{a} {a}.sql", "x y.sql", false},
		{`[a-z-]+`, "{a}-{b} {b}", "x-y-z y-z", true},
		{`[a-z-]+`, "{a}", "-rf", false},
		{`[a-z-]+`, "{a}", "r-f", true},
		{`-[a-z]+`, "{a}", "-rf", true},
		{`--fast|--slow`, "{a}", "--slow", true},
		{`-?[0-9]+`, "{a}", "-3", true},
		{`.*`, "{a}", "/etc/passwd", false},
		{`[^ ]+`, "--data={a}", "--data=@file", false},
		{`(?s).*`, "{a}", "x/../y", false},
		{`/srv/.+`, "{a}", "/srv/x", true},
		{`/srv/.+`, "{a}", "/srv/../etc", false},
		{`\x00?.+`, "{a}", "-x", false},
		{`[a-z]+\.\.[a-z]+`, "{a}", "main..next", true},
		{`[a-z]*(\.[a-z]*)*`, "{a}", "..", false},
		{`.*`, "d/.{a}", "d/../x", false},
		{`.*`, "{a}/x", "/x", false},
		{`.*`, "{a}", "{{mount:key}}", false},
		{`[^:]+`, "{a}:{b}", "{{mount:key}}", false},
		{`.*`, "{{mount:key}}", "{{mount:key}}", true},
		{`.*`, "${HOME} %{http_code} {}", "${HOME} %{http_code} {}", true},
	} {
		p, err := build(c.expr, strings.Split(c.pattern, " ")...)
		if err != nil {
			t.Fatalf("%s: %v", c.pattern, err)
		}
		if got := p.Match(strings.Split(c.args, " ")); got != c.want {
			t.Errorf("%s with %s on %q = %v", c.pattern, c.expr, c.args, got)
		}
	}
}

func TestCompileErrors(t *testing.T) {
	for _, c := range []struct{ expr, word, want string }{
		{`.*`, "{typo}", "not in params"},
		{`.*`, "{a}{b}", "literal text between"},
		{`(hunter2`, "{a}", "missing closing )"},
	} {
		_, err := build(c.expr, c.word)
		if err == nil || !strings.Contains(err.Error(), c.want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s: %v", c.word, err)
		}
	}
}

// With no literal in the expression, the matcher must agree with the rule as
// the manual states it, in both directions.
func TestMatchIsTheStatedRule(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		expr := rapid.SampledFrom([]string{`.*`, `.+`, `[a-c./@-]+`, `[^b]{1,4}`, `\S+`, `[a-c]*`}).Draw(t, "expr")
		values := rapid.SliceOfN(rapid.StringOfN(rapid.RuneFrom([]rune("abc./@- ")), 0, 5, -1), 30, 30).Draw(t, "values")
		p, err := build(expr, "run", "{a}", "--copy={a}")
		if err != nil {
			t.Fatal(err)
		}
		plain := regexp.MustCompile(`\A(?:` + expr + `)\z`)
		for _, v := range values {
			want := plain.MatchString(v) && !strings.Contains(v, "..") && strings.IndexAny(v, "-/@") != 0
			if got := p.Match([]string{"run", v, "--copy=" + v}); got != want {
				t.Fatalf("%q: got %v", v, got)
			}
			if p.Match([]string{"run", v, "--copy=" + v + "a"}) || p.Match([]string{"run", v, "--copy=" + v, ""}) {
				t.Fatalf("%q: matched a different or longer list", v)
			}
		}
	})
}

// Rewriting an expression may narrow it, and must never widen it.
func FuzzParam(f *testing.F) {
	f.Add(`-[a-z]+|\.\./x`, "../x")
	f.Add(`(?i)[^a]{2}`, "-b")
	f.Fuzz(func(t *testing.T, expr, value string) {
		p, err := build(expr, "{a}")
		if err != nil || !p.Match([]string{value}) {
			return
		}
		plain := regexp.MustCompile(expr)
		plain.Longest()
		if at := plain.FindStringIndex(value); at == nil || at[0] != 0 || at[1] != len(value) {
			t.Errorf("%q admitted %q", expr, value)
		}
	})
}

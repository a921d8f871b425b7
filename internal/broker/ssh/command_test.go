package ssh

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"abadge-sandbox/internal/broker"
	"abadge-sandbox/internal/broker/brokertest"
	"abadge-sandbox/internal/policy/protocol"
)

func TestSplitAndJoin(t *testing.T) {
	for line, want := range map[string]string{
		"  show \t version ":              "show version",
		"git-upload-pack '/a/b.git'":      "git-upload-pack '/a/b.git'",
		`x "a b" a\ b '' --n=1 =ls`:       `x 'a b' 'a b' '' --n=1 '=ls'`,
		`x "\$a\n" '\' a'b'"c" \`:         `x '$a'\\'n' ''\\'' 'abc' ''\\''`,
		"x a;b `c` ~ * #d {e,f} it\\'s !": "x 'a;b' '`c`' '~' '*' '#d' '{e,f}' 'it'\\''s' ''\\!''",
	} {
		if words, err := split(line); err != nil || join(words) != want {
			t.Errorf("%s: got %s, %v; want %s", line, join(words), err, want)
		}
	}
	for _, line := range []string{"x 'a", `x "a\"`, "x\ny", "x\x00"} {
		if _, err := split(line); err == nil {
			t.Errorf("%q was accepted", line)
		}
	}
}

func TestShellsReadWhatWasMatched(t *testing.T) {
	alphabet := []rune("ab =-'\"\\$`;&|<>(){}[]*?~#!%^,\té")
	random := rand.New(rand.NewPCG(1, 2))
	words, want := []word{{text: "printf"}, {text: "%s\\n"}}, ""
	for range 2000 {
		text := make([]rune, random.IntN(6))
		for i := range text {
			text[i] = alphabet[random.IntN(len(alphabet))]
		}
		words = append(words, word{text: string(text)})
		want += string(text) + "\n"
	}
	line := join(words)
	for _, shell := range []string{"sh", "bash"} {
		if got := brokertest.Shell(t.TempDir(), map[string]string{"LINE": line}, shell+` -c "$LINE"`); got.Output != want {
			t.Errorf("%s read other words", shell)
		}
	}
	again, err := split(line)
	if err != nil || !slices.EqualFunc(words, again, func(a, b word) bool { return a.text == b.text }) {
		t.Errorf("split read other words: %v", err)
	}
}

func TestCompile(t *testing.T) {
	rules, err := protocol.SSHConfig{Hosts: []string{"a@Web.Example.", "b@web.example:22", "ops@corp@127.0.0.1:2222"}, KnownHosts: "/k"}.Compile(nil)
	if err != nil || !slices.Equal(rules.Destinations(), []string{"127.0.0.1:2222", "web.example:22"}) {
		t.Fatalf("got %v, %v", rules, err)
	}
	if _, err := New(rules, nil, broker.Host{}); err == nil {
		t.Error("an item with no credential was accepted")
	}
	hosts := []string{"a@h"}
	for _, c := range []struct {
		config protocol.SSHConfig
		want   string
	}{
		{protocol.SSHConfig{}, "hosts: want at least one"},
		{protocol.SSHConfig{Hosts: []string{"h:22"}}, "hosts: entry 1"},
		{protocol.SSHConfig{Hosts: []string{"a@h", "a@*.example"}}, "hosts: entry 2"},
		{protocol.SSHConfig{Hosts: []string{"a\nProxyCommand x@h"}}, "hosts: entry 1"},
		{protocol.SSHConfig{Hosts: []string{"a@h:0"}}, "want a port"},
		{protocol.SSHConfig{Hosts: []string{"a@"}}, "want a host name"},
		{protocol.SSHConfig{Hosts: hosts}, "known_hosts: want the path"},
		{protocol.SSHConfig{Hosts: hosts, KnownHosts: "/k", Commands: [][]string{}}, "commands: want at least one"},
		{protocol.SSHConfig{Hosts: hosts, KnownHosts: "/k", Commands: [][]string{{}}}, "fixed program"},
		{protocol.SSHConfig{Hosts: hosts, KnownHosts: "/k", Commands: [][]string{{"df -h"}}}, "fixed program"},
		{protocol.SSHConfig{Hosts: hosts, KnownHosts: "/k", Commands: [][]string{{"{any}"}}}, "fixed program"},
		{protocol.SSHConfig{Hosts: hosts, KnownHosts: "/k", Commands: [][]string{{"df", "{dir}"}}}, "not in params"},
	} {
		if _, err := c.config.Compile(nil); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%v: got %v, want %s", c.config, err, c.want)
		}
	}
}

func BenchmarkNew(b *testing.B) {
	rules, err := protocol.SSHConfig{Hosts: []string{"a@h"}, KnownHosts: "/k"}.Compile(nil)
	brokertest.Check(b, err)
	host := brokertest.NewKeeper(b, "", nil, map[string]string{"password": "x"}).Host
	for b.Loop() {
		made, err := New(rules, nil, host)
		brokertest.Check(b, err)
		made.Setup()
	}
}

func FuzzCommand(f *testing.F) {
	f.Add(`x "a\"b" 'c' d\ e`)
	f.Fuzz(func(t *testing.T, line string) {
		words, err := split(line)
		if err != nil {
			return
		}
		again, err := split(join(words))
		if err != nil || !slices.EqualFunc(words, again, func(a, b word) bool { return a.text == b.text }) {
			t.Errorf("%q became %q: %v", line, join(words), err)
		}
	})
}

package policy

import (
	"errors"
	"flag"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"abadge-sandbox/internal/item"
	"abadge-sandbox/internal/wire"
)

func useOf(label string) Use { return Use{Item: item.Ref{Profile: item.DefaultProfile, Label: label}} }

// spentOnce has every grant used once already.
var spentOnce = Usage{Now: time.Now(), Uses: func(*Grant) int { return 1 }}

func TestChoiceAmongGrants(t *testing.T) {
	const listed, expired, usedUp = "commands = [['/bin/a']]\n", "expires = 2020-01-01\n", "max_uses = 1\n"
	for _, c := range []struct {
		name   string
		grants [][3]string
		named  string
		want   string
	}{
		{"least exposing", [][3]string{{"a", "open"}, {"b", "pinned", listed}, {"c", "brokered"}}, "", "c"},
		{"then by name", [][3]string{{"b", "open"}, {"a", "open"}}, "", "a"},
		{"among those that admit it", [][3]string{{"a", "pinned", "commands = [['/bin/b']]"}, {"b", "open"}}, "", "b"},
		{"as named", [][3]string{{"a", "brokered"}, {"b", "open"}}, "b", "b"},
		{"named and lapsed", [][3]string{{"a", "open", expired}, {"b", "open"}}, "a", "PERMISSION_EXPIRED"},
		{"named wrongly", [][3]string{{"a", "open"}}, "b", "PERMISSION_DENIED"},
		{"expired, with a peer", [][3]string{{"a", "pinned", listed + expired}, {"b", "pinned", listed}}, "", "b"},
		{"expired, with a wider one", [][3]string{{"a", "pinned", listed + expired}, {"b", "open"}}, "", "PERMISSION_EXPIRED"},
		{"used up, with a wider one", [][3]string{{"a", "brokered", usedUp}, {"b", "pinned", listed}}, "", "PERMISSION_EXPIRED"},
		{"expired, with a narrower one", [][3]string{{"a", "open", expired}, {"b", "brokered"}}, "", "b"},
	} {
		text := agentA
		for _, g := range c.grants {
			text += grantText(g[0], g[1], "x", g[2])
		}
		p, err := parseText(text)
		if err != nil {
			t.Fatal(err)
		}
		use := useOf("x")
		use.Grant = c.named
		plan, err := p.Agents["a"].Decide(Call{Argv: []string{"a"}, Uses: []Use{use}}, spentOnce)
		got := ""
		if refusal, ok := errors.AsType[*wire.Error](err); ok {
			got = string(refusal.Code)
		} else {
			got = plan.Uses[0].Grant
		}
		if got != c.want {
			t.Errorf("%s: got %s, want %s", c.name, got, c.want)
		}
	}
}

func drawGrant(t *rapid.T, name, label string) string {
	pick := func(options ...string) string { return rapid.SampledFrom(options).Draw(t, "key") + "\n" }
	const listed = "commands = [['/bin/a', '{p}']]\nparams = { p = '[a-z]+' }"
	level := rapid.SampledFrom(levelNames).Draw(t, "level")
	keys := pick("env = '"+strings.ToUpper(label)+"'", "") + pick("", "stdin = true", "stdin = false") + pick("", "timeout = '1m'", "pids = 9", "memory = '1GiB'") +
		pick("", "", "set_env = { S = '1' }", "set_env = { S = '2' }") + pick("", "", "", "expires = 2020-01-01")
	switch level {
	case "open":
		keys += pick("", "workspace = 'none'") + pick("", "pass_env = ['P']")
	case "pinned":
		keys += listed + "\n" + pick("", "workspace = 'scratch'", "workspace = 'scratch'\nkeep = ['"+name+"']") + pick("", "output = true")
	default:
		keys += pick("", listed) + pick("", "workspace = 'none'", "workspace = 'write'") + pick("", "output = true") + pick("", "pass_env = ['P', 'Q']")
	}
	return grantText(name, level, label, keys)
}

// Each secret of a run that is admitted would have been admitted alone, under the
// same grant, and with at least as much. So adding a secret never widens anything.
func TestAddingASecretNeverWidens(t *testing.T) {
	_ = flag.Set("rapid.seed", "1")
	together := 0
	rapid.Check(t, func(t *rapid.T) {
		labels, text := []string{"x", "y", "z"}, agentA
		for i := range 6 {
			text += drawGrant(t, fmt.Sprint("g", i), labels[i%3])
		}
		p, err := parseText(text)
		if err != nil {
			t.Fatal(err)
		}
		for range 40 {
			call := Call{Argv: rapid.SampledFrom([][]string{{"a", "ok"}, {"/bin/a", "ok"}, {"a", "-no"}, {"b"}}).Draw(t, "argv"), Stdin: rapid.Bool().Draw(t, "stdin")}
			for _, label := range rapid.Permutation(labels).Draw(t, "order")[:rapid.IntRange(2, 3).Draw(t, "count")] {
				use := useOf(label)
				use.Env = rapid.SampledFrom([]string{"", "", "MINE", strings.ToUpper(label)}).Draw(t, "env")
				call.Uses = append(call.Uses, use)
			}
			if all, err := p.Agents["a"].Decide(call, spentOnce); err == nil {
				together++
				checkNoWider(t, p.Agents["a"], call, all)
			}
		}
	})
	if together < 200 {
		t.Errorf("only %d calls with several secrets were admitted", together)
	}
}

func checkNoWider(t *rapid.T, a *Agent, call Call, all *Plan) {
	for i, use := range call.Uses {
		alone, err := a.Decide(Call{call.Argv, []Use{use}, call.Stdin}, spentOnce)
		if err != nil {
			t.Fatalf("%s is refused alone: %v", use.Item, err)
		}
		g := alone.Grants[0]
		for what, widened := range map[string]bool{
			"grant or variable": all.Uses[i] != alone.Uses[0],
			"program":           len(g.Commands) > 0 && all.Argv[0] != alone.Argv[0],
			"output":            all.Output && !alone.Output,
			"workspace":         all.Workspace > alone.Workspace,
			"kept files":        all.Keeps && !slices.ContainsFunc(all.Keep, func(globs []string) bool { return slices.Equal(globs, g.Keep) }),
			"limits":            all.Timeout > alone.Timeout || all.Pids > alone.Pids || all.Memory > alone.Memory,
			"passed variables":  slices.ContainsFunc(all.PassEnv, func(name string) bool { return !slices.Contains(alone.PassEnv, name) }),
			"fixed variables":   g.SetEnv["S"] != "" && all.Env["S"] != g.SetEnv["S"],
			"pinning":           alone.Pinned && !all.Pinned || all.Pinned && (len(g.Commands) == 0 || g.Env == ""),
			"level":             all.Level < alone.Level,
		} {
			if widened {
				t.Fatalf("%s: the other secrets widened its %s", use.Item, what)
			}
		}
	}
}

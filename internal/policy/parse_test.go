package policy

import (
	"errors"
	"strings"
	"testing"
	"time"
)

const agentA = "[agent.a]\nuser = '1000'\nworkspace = '/srv/work'\n"

func parseText(text string) (*Policy, error) {
	p, err := Parse([]File{{"p.toml", []byte(text)}}, nil)
	if err == nil {
		p.Bind(Host{Links: map[string]string{"/bin": "/usr/bin"}})
	}
	return p, err
}

// grantText is a grant whose own keys start on line 8 after agentA.
func grantText(name, level, item, keys string) string {
	return "[grant." + name + "]\nlevel = '" + level + "'\nagent = 'a'\nitem = '" + item + "'\n" + keys + "\n"
}

func TestErrorsNameTheLineAndNotTheText(t *testing.T) {
	const listed = "\ncommands = [['/bin/true']]"
	for _, c := range []struct{ level, keys, want string }{
		{"hunter2", "", `p.toml:5: grant.g.level: want "brokered"`},
		{"open", "ouptut = true", `p.toml:8: grant.g: unknown key "ouptut"; did you mean "output"?`},
		{"open", "Env = 'A'", `:8: grant.g: unknown key "Env"; did you mean "env"?`},
		{"open", "ghp_hunter2Secret = 1", ":8: grant.g: unknown key"},
		{"open", "[grants.x]", `:8: unknown key "grants"; did you mean "grant"?`},
		{"open", "env = hunter2", ":8: not valid TOML"},
		{"open", "env =\u00a0'A'", ":8: not valid TOML: unexpected character outside ASCII, such as a no-break space"},
		{"open", "pids = 0x99999999999999999999", ":8: not valid TOML"},
		{"open", "env = 'hunter2", ":8: not valid TOML"},
		{"open", "env = 'hunter2'", ":8: grant.g.env: want a name"},
		{"open", "env = ['hunter2']", ":8: grant.g.env: want a string"},
		{"open", "pids = 'hunter2'", ":8: grant.g.pids: want a whole number"},
		{"open", "level = 'open'", ":8: not valid TOML"},
		{"open", "output = true", ":8: grant.g.output: not allowed at the level open"},
		{"open", "workspace = 'write'", ":8: grant.g.workspace"},
		{"open", listed, ":9: grant.g.commands: not allowed at the level open"},
		{"open", "keep = ['*']", ":8: grant.g.keep: not allowed"},
		{"open", "profile = 'ci'", ":4: grant.g: want one of item and profile"},
		{"open", "capability = 'read'", ":8: grant.g.capability"},
		{"open", "delivery = []", ":8: grant.g.delivery"},
		{"open", "expires = 2031-01-01T10:00:00", ":8: grant.g.expires: want a date"},
		{"open", "max_uses = 0", ":8: grant.g.max_uses"},
		{"open", "rate = 'hunter2/m'", ":8: grant.g.rate"},
		{"open", "timeout = '10'", ":8: grant.g.timeout"},
		{"open", "memory = '2G'", ":8: grant.g.memory"},
		{"open", "files = { '~/../../usr/x' = '' }", ":8: grant.g.files"},
		{"open", "files = { '~/x' = '{standin}' }", "only a brokered grant"},
		{"open", "pass_env = ['T']\n[item.t]\nenv = 'T'", ":8: grant.g.pass_env: T holds the value"},
		{"open", "[item.t]\nenv = 'T'\nfile = 'x'", ":8: item.t: want one of"},
		{"open", "[agent.b]\nuser = 'b'\nread = ['/']", ":10: agent.b.read"},
		{"open", "[agent.b]\nuser = 'b'\nworkspace = 'work'", ":10: agent.b.workspace: want an absolute path"},
		{"pinned", "", ":4: grant.g.commands: want at least one command"},
		{"pinned", "commands = ['/bin/true']", ":8: grant.g.commands: want a list"},
		{"pinned", "commands = [['true', 'hunter2']]", ":8: grant.g.commands: command 1 must start with a program's absolute path"},
		{"pinned", "commands = [['/bin/{x}']]\nparams = { x = '.*' }", "with no parameter in it"},
		{"pinned", "commands = [['/bin/true', '{db}']]", "{db} is not in params"},
		{"pinned", "params = { a = '(hunter2' }" + listed, ":8: grant.g.params.a: bad regular expression"},
		{"pinned", "pass_env = ['A']" + listed, ":8: grant.g.pass_env: not allowed at the level pinned"},
		{"pinned", "workspace = 'write'" + listed, ":8: grant.g.workspace"},
		{"pinned", "keep = ['*']" + listed, `needs workspace = "scratch"`},
		{"pinned", "keep = ['../x']\nworkspace = 'scratch'" + listed, ":8: grant.g.keep: want globs"},
	} {
		_, err := parseText(agentA + grantText("g", c.level, "x", c.keys))
		if err == nil || !strings.Contains(err.Error(), c.want) || strings.Contains(err.Error(), "hunter2") || strings.Contains(err.Error(), "9999") {
			t.Errorf("%s: got %v, want %s", c.keys, err, c.want)
		}
	}
}

func TestDefaults(t *testing.T) {
	p, err := parseText(agentA + grantText("open", "open", "x", "") + grantText("pinned", "pinned", "x", "commands = [['/bin/true']]"))
	if err != nil {
		t.Fatal(err)
	}
	open, pinned := p.Grants["open"], p.Grants["pinned"]
	if open.Confinement != (Confinement{Workspace: Scratch, Memory: 2 << 30, Pids: 512, Scratch: 1 << 30}) ||
		!open.Stdin || open.Output || open.Rate.Text != "30/m" || open.Timeout != 10*time.Minute {
		t.Errorf("open: %+v", open)
	}
	if pinned.Workspace != NoWorkspace || pinned.Stdin || pinned.Rate.Text != "600/m" {
		t.Errorf("pinned: %+v", pinned)
	}
}

func TestExpires(t *testing.T) {
	for _, text := range []string{"2031-01-31", "'2031-01-31'", "2031-01-31T02:00:00+02:00", "'2031-01-31T00:00:00Z'"} {
		p, err := parseText(agentA + grantText("g", "open", "x", "expires = "+text))
		if err != nil || !p.Grants["g"].Expires.Equal(time.Date(2031, 1, 31, 0, 0, 0, 0, time.UTC)) {
			t.Errorf("%s: %v", text, err)
		}
	}
}

func TestAFileSavedOnWindowsMeansTheSame(t *testing.T) {
	text := agentA + grantText("g", "open", "x", "files = { '~/.rc' = '''\none\ntwo''' }")
	clean, cleanErr := parseText(text)
	windows, windowsErr := parseText("\ufeff" + strings.ReplaceAll(text, "\n", "\r\n"))
	if err := errors.Join(cleanErr, windowsErr); err != nil {
		t.Fatal(err)
	} else if clean.Grants["g"].Fingerprint != windows.Grants["g"].Fingerprint {
		t.Errorf("files: %q", windows.Grants["g"].Files)
	}
	for bad, cause := range map[string]string{"\xff\xfe[\x00": "UTF-16", strings.Repeat("#", MaxFileSize+1): "16 MiB"} {
		if _, err := parseText(bad); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("want %s, got %v", cause, err)
		}
	}
}

// Whatever parses must keep the promises of its levels.
func FuzzParse(f *testing.F) {
	f.Add(agentA + grantText("g", "pinned", "x", "commands = [['/bin/a', '{b}']]\nparams = { b = '.+' }\nworkspace = 'scratch'\nkeep = ['*']"))
	f.Add(agentA + grantText("g", "brokered", "p/x", "output = true\nexpires = 2031-01-01\nhttp = ['GET https://a.example/**']\n[item.y]\nfile = 'y'"))
	f.Add("agent = { a = { user = 'u' } }\ngrant.g = { level = 'open', agent = 'a', profile = 'p', set_env.A = 'b' }")
	f.Fuzz(func(t *testing.T, text string) {
		p, err := parseText(text)
		if problems, ok := errors.AsType[Problems](err); err != nil {
			if !ok || len(problems) == 0 || problems[0].File != "p.toml" {
				t.Errorf("an error with no place: %v", err)
			}
			return
		}
		for _, g := range p.Grants {
			if g.Level == Open && (g.Output || g.Keeps) || g.Level != Brokered && g.Workspace == Write ||
				g.Level == Pinned && (len(g.Commands) == 0 || len(g.PassEnv) > 0) {
				t.Errorf("the grant breaks its level: %+v", g)
			}
		}
	})
}

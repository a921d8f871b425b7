package policy

import (
	"cmp"
	"maps"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"abadge-sandbox/internal/item"
	"abadge-sandbox/internal/pattern"
)

// StandIn is the placeholder for a run's stand-in in a grant's files.
const StandIn = "{standin}"

// onlyAt lists the keys that contradict some level, with the levels they suit.
var onlyAt = []struct {
	key    string
	levels []Level
}{
	{"commands", []Level{Brokered, Pinned}},
	{"params", []Level{Brokered, Pinned}},
	{"pass_env", []Level{Brokered, Open}},
	{"keep", []Level{Pinned}},
}

func (c *compiler) grant(name string, keys grantKeys) {
	key := Key{"grant", name}
	c.name(key)
	level := Level(slices.Index(levelNames, keys.Level))
	if level < 0 {
		c.fail(key.With("level"), `want "brokered", "pinned" or "open"`)
		return
	}
	agent := c.Agents[keys.Agent]
	if agent == nil {
		c.fail(key.With("agent"), "want the name of an [agent.NAME] table")
		return
	}
	for _, only := range onlyAt {
		if c.has(key.With(only.key)) && !slices.Contains(only.levels, level) {
			c.fail(key.With(only.key), "not allowed at the level %s", level)
		}
	}
	if keys.Output && level == Open {
		c.fail(key.With("output"), "not allowed at the level open: the model could print the value")
	}
	if keys.Capability != "" && keys.Capability != "use" {
		c.fail(key.With("capability"), `the only capability is "use"`)
	}
	g := &Grant{
		Name: name, Level: level, Agent: agent, Description: keys.Description, Output: keys.Output,
		Stdin: *cmp.Or(keys.Stdin, new(level != Pinned)),
	}
	c.target(key, g, keys)
	c.delivery(key, g, keys)
	params := c.commands(key, g, keys)
	c.environment(key, g, keys)
	c.workspace(key, g, keys)
	c.limits(key, g, keys)
	c.reach(key, g, keys)
	c.protocol(key, g, keys, params)
	c.adviseReach(key, g)
	c.adviseParams(key, g, params)
	g.Fingerprint = fingerprint([]string{fingerprint(keys), fingerprint(c.doc.Agent[agent.Name]), c.networkOf(g)})
	c.advise(key, g)

	c.Grants[name] = g
	agent.Grants = append(agent.Grants, g)
	agent.byTarget[g.Target] = append(agent.byTarget[g.Target], g)
}

func (c *compiler) target(key Key, g *Grant, keys grantKeys) {
	var err error
	switch {
	case (keys.Item == "") == (keys.Profile == ""):
		c.fail(key, "want one of item and profile")
	case keys.Item != "":
		if g.Target, err = item.ParseRef(keys.Item); err != nil {
			c.fail(key.With("item"), "%v", err)
		}
	default:
		if err = item.CheckName(keys.Profile); err != nil {
			c.fail(key.With("profile"), "the name %v", err)
		}
		g.Target.Profile = keys.Profile
	}
}

func (c *compiler) delivery(key Key, g *Grant, keys grantKeys) {
	g.Env, g.Field, g.Delivery = keys.Env, keys.Field, []string{ByEnv, ByFile}
	if c.has(key.With("delivery")) {
		if len(keys.Delivery) == 0 || slices.ContainsFunc(keys.Delivery, func(d string) bool { return d != ByEnv && d != ByFile }) {
			c.fail(key.With("delivery"), `want a list of "env", "file" or both`)
		}
		g.Delivery = slices.Compact(slices.Sorted(slices.Values(keys.Delivery)))
	}
	if c.has(key.With("env")) && !isEnvName(g.Env) {
		c.fail(key.With("env"), "want a name of capitals, digits and _")
	}
	if err := item.CheckName(g.Field); err != nil && c.has(key.With("field")) {
		c.fail(key.With("field"), "the name %v", err)
	}
}

func (c *compiler) commands(key Key, g *Grant, keys grantKeys) pattern.Params {
	if len(keys.Commands) == 0 && (g.Level == Pinned || c.has(key.With("commands"))) {
		c.fail(key.With("commands"), "want at least one command")
	}
	g.Params = keys.Params
	params := pattern.Params{}
	for name, expr := range keys.Params {
		if err := params.Add(name, expr); err != nil {
			c.fail(key.With("params", name), "%v", err)
			return nil
		}
	}
	for i, words := range keys.Commands {
		if len(words) == 0 || !filepath.IsAbs(words[0]) || filepath.Clean(words[0]) != words[0] || strings.ContainsAny(words[0], "{\x00") {
			c.fail(key.With("commands"), "command %d must start with a program's absolute path, with no parameter in it", i+1)
			return nil
		}
		args, err := pattern.Compile(words[1:], params)
		if err != nil {
			c.fail(key.With("commands"), "command %d: %v", i+1, err)
			return nil
		}
		g.Commands = append(g.Commands, Command{words, args})
	}
	return params
}

func (c *compiler) adviseParams(key Key, g *Grant, params pattern.Params) {
	for name := range params {
		if !slices.ContainsFunc(g.Commands, func(command Command) bool { return command.args.Uses(name) }) && (g.SSH == nil || !g.SSH.Uses(name)) {
			c.warn(key.With("params", name), "none of commands uses it")
		}
	}
}

func (c *compiler) environment(key Key, g *Grant, keys grantKeys) {
	g.SetEnv, g.PassEnv, g.Files = keys.SetEnv, keys.PassEnv, map[string]string{}
	for name, value := range g.SetEnv {
		if name == "" || strings.ContainsAny(name, "=\x00") || strings.Contains(value, "\x00") {
			c.fail(key.With("set_env"), "a name is empty or holds =, or there is a NUL")
		} else if name == g.Env {
			c.fail(key.With("set_env", name), "env names the same variable")
		}
	}
	for _, name := range g.PassEnv {
		if !isIdentifier(name) {
			c.fail(key.With("pass_env"), "want names of variables")
		}
		for _, it := range c.Items {
			if it.Env == name {
				c.fail(key.With("pass_env"), "%s holds the value of the item %s", name, it.Ref)
			}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(keys.Files)) {
		text, file := keys.Files[name], filepath.Clean(name)
		if rest, ok := strings.CutPrefix(name, "~/"); ok {
			file = filepath.Join(Home, rest)
		}
		if dir := filepath.Dir(file); !Within(dir, Home) && !Within(dir, "/etc") && !Within(dir, "/tmp") {
			c.fail(key.With("files", name), "want a path under ~/, /etc or /tmp")
		}
		if g.Level != Brokered && strings.Contains(text, StandIn) {
			c.fail(key.With("files", name), "only a brokered grant has a %s", StandIn)
		}
		g.Files[file] = text
	}
}

func (c *compiler) workspace(key Key, g *Grant, keys grantKeys) {
	at := key.With("workspace")
	if c.has(at) {
		if g.Workspace = Workspace(slices.Index(workspaceNames, keys.Workspace)); g.Workspace < 0 {
			c.fail(at, `want "none", "scratch" or "write"`)
			return
		}
	} else if g.Level != Pinned && g.Agent.Workspace != "" {
		g.Workspace = Scratch
	}
	switch {
	case g.Workspace == NoWorkspace:
	case g.Workspace == Write && g.Level != Brokered:
		c.fail(at, `"write" is not allowed at the level %s: the value could be written there`, g.Level)
	case g.Agent.Workspace == "":
		c.fail(at, "the agent %s has no workspace", g.Agent.Name)
	case !mountable(g.Agent.Workspace):
		c.fail(at, `the agent's workspace would cover a directory that every sandbox needs; use another, or set workspace = "none"`)
	}
	for _, glob := range keys.Keep {
		if _, err := path.Match(glob, ""); err != nil || !filepath.IsLocal(glob) || strings.Count(glob, "**") > 1 {
			c.fail(key.With("keep"), "want globs relative to the workspace, with at most one ** each")
		}
		g.Keep = append(g.Keep, path.Clean(glob))
	}
	if g.Keeps = len(g.Keep) > 0; g.Keeps && g.Level == Pinned && g.Workspace != Scratch {
		c.fail(key.With("keep"), `needs workspace = "scratch"`)
	}
}

// interpreters run whatever their arguments or input say.
var interpreters = []string{
	"sh", "bash", "dash", "ash", "zsh", "ksh", "csh", "tcsh", "fish", "busybox", "env", "xargs", "find", "make",
	"python", "perl", "ruby", "node", "nodejs", "deno", "bun", "npx", "php", "lua", "tclsh", "java", "pwsh",
	"awk", "gawk", "mawk", "sed",
}

// interpreter returns the name of the program at path if it is one, or "".
func interpreter(path string) string {
	if program := filepath.Base(path); slices.Contains(interpreters, strings.TrimRight(program, "0123456789.")) {
		return program
	}
	return ""
}

// advise warns of what is allowed but easy to overrate.
func (c *compiler) advise(key Key, g *Grant) {
	if g.Level == Open {
		c.warn(key.With("level"), "an open grant stops accidents, not a model that sets out to read the value; prefer brokered or pinned")
	}
	if g.Level != Pinned {
		return
	}
	for _, command := range g.Commands {
		if program := interpreter(command.Words[0]); program != "" {
			c.warn(key.With("commands"), "%s is a shell or interpreter: the grant is as good as open if a parameter, stdin or a file can become code", program)
			break
		}
	}
	if g.Workspace != NoWorkspace {
		c.warn(key.With("workspace"), "the program sees files that the agent writes, so it is safe only if it runs and obeys none of them")
	}
}

package policy

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"abadge-sandbox/internal/item"
	"abadge-sandbox/internal/wire"
)

// Call is a request to run a command with secrets.
type Call struct {
	Argv  []string // a secret file's path is still written {{mount:LABEL}}
	Uses  []Use
	Stdin bool
}

// Plan is an admitted call: only what every one of its grants allows.
type Plan struct {
	Argv   []string
	Uses   []Use    // as in the call, with the defaults and the grant filled in
	Grants []*Grant // each once
	Level  Level    // the most exposing among them
	Pinned bool     // some grant is, so the caller picks no cwd or file name
	Output bool
	// Env is every variable that is no secret's and not passed on.
	Env     map[string]string
	PassEnv []string
	// Keep has each grant's globs. A kept file matches one of each.
	Keep    [][]string
	Timeout time.Duration
	Confinement
}

// Grant returns the grant of one of p's uses.
func (p *Plan) Grant(use Use) *Grant {
	return p.Grants[slices.IndexFunc(p.Grants, func(g *Grant) bool { return g.Name == use.Grant })]
}

// Decide admits call or says why not. An error is a *wire.Error.
func (a *Agent) Decide(call Call, usage Usage) (*Plan, error) {
	if len(call.Argv) == 0 || len(call.Uses) == 0 {
		return nil, wire.Invalid("want a command, and one of itemId, profileId and mountIds")
	}
	p := &Plan{Argv: slices.Clone(call.Argv)}
	for _, use := range call.Uses {
		g, err := a.Choose(use, &call, usage)
		if err != nil {
			return nil, err
		}
		if use, err = g.complete(use); err != nil {
			return nil, err
		}
		p.Uses = append(p.Uses, use)
		if !slices.Contains(p.Grants, g) {
			p.Grants = append(p.Grants, g)
		}
	}
	p.narrow()
	for _, step := range []func() error{p.fixProgram, p.checkPinned, p.setEnvironment, p.checkFiles} {
		if err := step(); err != nil {
			return nil, err
		}
	}
	return p, nil
}

// complete fills in what the caller left to g.
func (g *Grant) complete(use Use) (Use, error) {
	use.Grant, use.Field, use.Delivery = g.Name, cmp.Or(use.Field, g.Field), cmp.Or(use.Delivery, g.Delivery[0])
	switch {
	case g.Env != "":
		use.Env = g.Env
	case use.AsMount, g.WholeItem && use.Env == "":
	case use.ByLabel:
		if use.Env = item.EnvName(use.Item.Label); use.Env == "" || steers(use.Env) {
			return use, wire.Invalid("the label of %s gives no variable, or one that controls how programs run", use.Item).
				WithHint("name the items that you need with itemId and also")
		}
	case use.Env == "":
		use.Env = DefaultEnv
	case !isEnvName(use.Env):
		return use, wire.Invalid("envVarName must match ^[A-Z_][A-Z0-9_]*$")
	case steers(use.Env):
		return use, wire.Invalid("the variable %s controls how programs run, and cannot carry a secret", use.Env)
	}
	return use, nil
}

// narrow sets everything that has a strictest choice to that choice.
func (p *Plan) narrow() {
	first := p.Grants[0]
	p.Confinement, p.Output, p.Timeout, p.PassEnv = Confine(p.Grants), true, first.Timeout, slices.Clone(first.PassEnv)
	for _, g := range p.Grants {
		p.Level = max(p.Level, g.Level)
		p.Pinned = p.Pinned || g.Level == Pinned
		p.Output = p.Output && g.Output
		p.Timeout = min(p.Timeout, g.Timeout)
		p.PassEnv = slices.DeleteFunc(p.PassEnv, func(name string) bool { return !slices.Contains(g.PassEnv, name) })
		if p.Keeps {
			p.Keep = append(p.Keep, g.Keep)
		}
	}
}

func notTogether(format string, args ...any) error {
	return wire.Refuse(wire.PermissionDenied, format, args...).WithHint("use these secrets in separate calls")
}

func (p *Plan) fixProgram() error {
	fixed := ""
	for _, g := range p.Grants {
		program := g.program(p.Argv)
		switch {
		case program == "" && p.Pinned:
			return wire.Refuse(wire.CommandDenied, "beside a pinned grant, the grant %q must list the command too", g.Name).
				WithGrant(g.Name).WithHint("use these secrets in separate calls")
		case program != "" && fixed != "" && program != fixed:
			return notTogether("the grants list different programs of that name")
		}
		fixed = cmp.Or(fixed, program)
	}
	p.Argv[0] = cmp.Or(fixed, p.Argv[0])
	return nil
}

// checkPinned keeps the caller from choosing which secret a pinned program
// finds in which variable.
func (p *Plan) checkPinned() error {
	for _, use := range p.Uses {
		if p.Pinned && len(p.Uses) > 1 && p.Grant(use).Env == "" && !use.AsMount && !use.ByLabel && use.Env != "" {
			return notTogether("in a pinned run with several secrets every grant must set env, and %q does not", use.Grant)
		}
	}
	return nil
}

func (p *Plan) setEnvironment() error {
	p.Env = map[string]string{}
	for _, g := range p.Grants {
		for name, value := range g.SetEnv {
			if other, ok := p.Env[name]; ok && other != value {
				return notTogether("the grants set %s differently", name)
			}
			p.Env[name] = value
		}
	}
	taken := map[string]bool{}
	for _, use := range p.Uses {
		if _, fixed := p.Env[use.Env]; fixed || taken[use.Env] {
			return wire.Invalid("two things would go into the variable %s", use.Env).
				WithHint("give each item its own envVarName")
		}
		taken[use.Env] = use.Env != ""
	}
	p.PassEnv = slices.DeleteFunc(p.PassEnv, func(name string) bool {
		_, fixed := p.Env[name]
		return fixed || taken[name]
	})
	agent := p.Grants[0].Agent
	path := slices.DeleteFunc(slices.Clone(agent.Path), func(dir string) bool {
		return p.Pinned && (Within(dir, agent.Workspace) || Within(dir, agent.RealWorkspace))
	})
	for name, value := range map[string]string{
		"PATH": strings.Join(append(path, DefaultPath), ":"),
		"HOME": Home,
		"USER": "sandbox",
		"LANG": "C.UTF-8",
		// The command is uid 0 with no capabilities, so tar would try to restore owners, and fail.
		"TAR_OPTIONS": "--no-same-owner",
	} {
		if _, fixed := p.Env[name]; !fixed && !taken[name] {
			p.Env[name] = value
		}
	}
	return nil
}

// checkFiles lets several grants add to one file, as with ~/.netrc, unless that
// would let the caller change a pinned program's configuration.
func (p *Plan) checkFiles() error {
	texts := map[string]string{}
	for _, g := range p.Grants {
		for file, text := range g.Files {
			if other, ok := texts[file]; ok && p.Pinned && other != text {
				return notTogether("the grants write %s differently", file)
			}
			texts[file] = text
		}
	}
	return nil
}

package policyfs

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"abadge-sandbox/internal/account"
	"abadge-sandbox/internal/policy"
)

// An inspection checks one policy against the host.
//
// Nothing that an agent can bring about may make it fail, or one agent could
// stop them all. So a workspace that is missing or swapped is not looked at
// here, but when a sandbox is built.
type inspection struct {
	Setup
	p          *policy.Policy
	guarded    []guarded
	public     []policy.Source
	writers    []Writer // every agent
	workspaces []string
	problems   policy.Problems
}

// guarded is a path that no agent may write and no sandbox may show.
type guarded struct {
	what  string
	real  string
	trail []node
}

func inspect(setup Setup, p *policy.Policy, files []policy.File) (policy.Host, policy.Problems) {
	in := &inspection{Setup: setup, p: p}
	guard := func(what, path string, place policy.Place) {
		g := guarded{what, resolved(path), trail(path)}
		in.guarded = append(in.guarded, g)
		if i := slices.IndexFunc(policy.SystemDirs, func(dir string) bool { return policy.Within(g.real, dir) }); i >= 0 {
			in.problems = append(in.problems, policy.Problem{Place: place, Message: fmt.Sprintf("%s lies under %s, which every sandbox shows", what, policy.SystemDirs[i])})
		}
	}
	if setup.Fixed == nil {
		main := policy.Place{File: files[0].Path}
		guard("the state directory", setup.State, main)
		if dropIns := filepath.Join(setup.Dir, DropIns); exists(dropIns) {
			guard("the policy", dropIns, main)
		} else {
			guard("the policy", setup.Dir, main)
		}
		for _, f := range files {
			guard("the policy", f.Path, policy.Place{File: f.Path})
			if nodes := in.guarded[len(in.guarded)-1].trail; setup.Only == nil {
				in.requireRoot(f.Path, nodes)
			}
		}
	}
	for _, key := range slices.Sorted(maps.Keys(p.Sources)) {
		if source := p.Sources[key]; source.Public {
			in.public = append(in.public, source)
		} else {
			guard("the file of "+key, source.Path, source.Place)
		}
	}

	host := policy.Host{Agents: map[string]policy.Facts{}, Links: map[string]string{}}
	for _, dir := range policy.SystemDirs {
		if real := resolved(dir); real != dir {
			host.Links[dir] = real
		}
	}
	names := map[int]string{}
	for _, name := range slices.Sorted(maps.Keys(p.Agents)) {
		facts, ok := in.account(p.Agents[name])
		if other := names[facts.UID]; ok && other != "" {
			in.fail(policy.Key{"agent", name, "user"}, "the agent %s has the same account", other)
		} else if ok {
			host.Agents[name], names[facts.UID] = facts, name
		}
	}
	for _, name := range slices.Sorted(maps.Keys(host.Agents)) {
		in.agent(p.Agents[name], host.Agents[name])
	}
	for _, source := range in.public {
		in.publicFile(source)
	}
	return host, in.problems
}

// publicFile checks a file that holds no secret, and says whom to trust.
func (in *inspection) publicFile(source policy.Source) {
	warning := ""
	switch at := in.reach(source.Path); {
	case at != "" && in.Caller == nil:
		in.problems = append(in.problems, policy.Problem{Place: source.Place, Message: "an agent can change this file, at " + at})
	case at != "":
		// A private daemon's policy may lie in the workspace, and its CAs with it.
		warning = "whoever can write the workspace can change whom this file trusts"
	case !exists(source.Path):
		warning = "there is no such file on this host"
	}
	if warning != "" {
		in.p.Warnings = append(in.p.Warnings, policy.Problem{Place: source.Place, Message: warning})
	}
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func (in *inspection) fail(key policy.Key, format string, args ...any) {
	in.problems = append(in.problems, in.p.Problem(key, format, args...))
}

// requireRoot holds the policy of a root daemon to the standard of sudoers,
// since it tells the launcher which files to open.
func (in *inspection) requireRoot(path string, nodes []node) {
	message := ""
	if last := nodes[len(nodes)-1]; last.UID != 0 {
		message = "must belong to root when the daemon runs as root"
	} else if at := (Writer{in.Keeper.UID, []int{in.Keeper.GID}}).first(nodes); at != "" {
		message = "can be changed by accounts other than root, at " + at
	}
	if message != "" {
		in.problems = append(in.problems, policy.Problem{Place: policy.Place{File: path}, Message: message})
	}
}

func (in *inspection) account(a *policy.Agent) (facts policy.Facts, ok bool) {
	key := policy.Key{"agent", a.Name}
	id, err := account.Lookup(a.User)
	switch {
	case err != nil:
		in.fail(key.With("user"), "%v", err)
	case in.Only != nil && id.UID != in.Only.UID:
		in.fail(key.With("user"), "in single-user mode the only agent is the caller's own account; for others, start the daemon as root")
	case in.Only == nil && (id.UID == 0 || id.UID == in.Keeper.UID):
		in.fail(key.With("user"), "an agent needs an account of its own, not root's or the keeper's")
	default:
		ok = true
	}
	if !ok {
		return facts, false
	}
	facts = policy.Facts{ID: id, RealWorkspace: a.Workspace}
	writer := Writer{id.UID, id.Groups()}
	if a.Workspace != "" && (in.Only != nil || !writer.Redirects(a.Workspace)) {
		facts.RealWorkspace = resolved(a.Workspace)
	}
	in.writers, in.workspaces = append(in.writers, writer), append(in.workspaces, a.Workspace, facts.RealWorkspace)
	for _, g := range in.guarded {
		if at := writer.first(g.trail); at != "" && in.Only == nil {
			in.fail(key.With("user"), "this account can change %s, at %s", g.what, at)
			break
		}
	}
	return facts, true
}

// reach says where an agent could change path. With one account, modes tell
// nothing; there the agent is taken to have its workspace and no shell.
func (in *inspection) reach(path string) string {
	real := resolved(path)
	if i := slices.IndexFunc(in.workspaces, func(dir string) bool { return policy.Within(real, dir) || policy.Within(path, dir) }); i >= 0 {
		return in.workspaces[i]
	} else if in.Only != nil {
		return ""
	}
	return in.anyAgent(trail(path))
}

// anyAgent returns the first of nodes that some agent can change, or "". One agent
// must not be able to change what another runs or trusts, either.
func (in *inspection) anyAgent(nodes []node) string {
	for _, writer := range in.writers {
		if at := writer.first(nodes); at != "" {
			return at
		}
	}
	return ""
}

func (in *inspection) agent(a *policy.Agent, facts policy.Facts) {
	key := policy.Key{"agent", a.Name}
	shown := slices.ContainsFunc(a.Grants, func(g *policy.Grant) bool { return g.Workspace != policy.NoWorkspace })
	if shown {
		in.hide(key.With("workspace"), facts.RealWorkspace)
	}

	for name, dirs := range map[string][]string{"read": a.Read, "path": a.Path} {
		for _, dir := range dirs {
			in.shownDir(key.With(name), dir)
		}
	}
	for _, g := range a.Grants {
		for _, command := range g.Commands {
			in.program(policy.Key{"grant", g.Name, "commands"}, a, command.Words[0])
		}
	}
}

// hide refuses a directory that would show a guarded path to sandboxes.
func (in *inspection) hide(key policy.Key, dir string) {
	if i := slices.IndexFunc(in.guarded, func(g guarded) bool { return policy.Within(g.real, dir) }); i >= 0 {
		in.fail(key, "%s lies under %s, where sandboxes would see it; move one of them", in.guarded[i].what, dir)
	}
}

// walked remembers the trees that the agents were found unable to write, because
// a walk takes too long to repeat at every change of the policy.
var walked sync.Map

func (in *inspection) shownDir(key policy.Key, dir string) {
	if in.Caller != nil && slices.Contains(in.Caller.Path, dir) {
		// A caller's PATH may well lead into its workspace. Pinned runs go without those parts.
		in.hide(key, resolved(dir))
		return
	}
	if info, err := os.Stat(dir); err != nil || !info.IsDir() {
		in.fail(key, "an entry is not a directory on this host")
		return
	}
	in.hide(key, resolved(dir))
	at, memo := in.reach(dir), fmt.Sprint(in.writers, resolved(dir))
	if _, done := walked.Load(memo); at == "" && in.Only == nil && !done {
		at = in.anyAgent(looseEnds(resolved(dir)))
	}
	if at != "" {
		in.fail(key, "an agent can write %s, and so could plant a program or a socket there", at)
		return
	}
	walked.Store(memo, true)
}

func (in *inspection) program(key policy.Key, a *policy.Agent, path string) {
	shows := func(dir string) bool { return policy.Within(path, dir) }
	warning := ""
	if at := in.reach(path); at != "" {
		in.fail(key, "an agent can change the program %s, at %s", path, at)
	} else if !exists(path) {
		warning = "there is no %s on this host"
	} else if !slices.ContainsFunc(slices.Concat(policy.SystemDirs, a.Read, a.Path), shows) {
		warning = "sandboxes do not show %s; add its directory to the agent's read"
	}
	if warning != "" {
		in.p.Warnings = append(in.p.Warnings, in.p.Problem(key, warning, path))
	}
}

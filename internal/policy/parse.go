package policy

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"maps"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"abadge-sandbox/internal/account"
	"abadge-sandbox/internal/item"
)

// Caller is who a private daemon serves. It supplies what the policy leaves out
// of its one agent.
type Caller struct {
	account.ID
	Dir  string
	Path []string
}

// maxErrors keeps the report on a file that is no policy at all short.
const maxErrors = 20

type compiler struct {
	*Policy
	doc    document // all files together
	caller *Caller
	errors Problems
}

func (c *compiler) fail(key Key, format string, args ...any) {
	c.errors = append(c.errors, c.Problem(key, format, args...))
}

func (c *compiler) warn(key Key, format string, args ...any) {
	c.Warnings = append(c.Warnings, c.Problem(key, format, args...))
}

// has reports whether key is written in the policy.
func (c *compiler) has(key Key) bool { return c.places[key.index()].File != "" }

// Parse checks files as one policy. caller is nil except for a private daemon.
// An error is a Problems.
func Parse(files []File, caller *Caller) (*Policy, error) {
	c := &compiler{
		Policy: &Policy{
			Agents: map[string]*Agent{}, Grants: map[string]*Grant{}, Items: map[string]*Item{},
			Plugins: map[string]*Plugin{}, Sources: map[string]Source{}, places: map[string]Place{},
		},
		doc:    document{Agent: map[string]agentKeys{}, Grant: map[string]grantKeys{}, Item: map[string]itemKeys{}, Plugin: map[string]pluginKeys{}},
		caller: caller,
	}
	for _, f := range files {
		c.merge(c.decode(f))
		c.places[""] = Place{File: files[0].Path}
	}
	if len(c.errors) == 0 {
		c.compile()
	}
	if len(c.errors) > 0 {
		return nil, c.errors.sorted()[:min(len(c.errors), maxErrors)]
	}
	c.Warnings = c.Warnings.sorted()
	return c.Policy, nil
}

func (ps Problems) sorted() Problems {
	slices.SortStableFunc(ps, func(a, b Problem) int { return cmp.Or(cmp.Compare(a.File, b.File), a.Line-b.Line) })
	return ps
}

// merge adds one file. decode has refused what two files both define.
func (c *compiler) merge(doc document) {
	maps.Copy(c.doc.Agent, doc.Agent)
	maps.Copy(c.doc.Grant, doc.Grant)
	maps.Copy(c.doc.Item, doc.Item)
	maps.Copy(c.doc.Plugin, doc.Plugin)
	c.doc.Vault = cmp.Or(c.doc.Vault, doc.Vault)
	c.mergeNetwork(doc.Network)
}

func (c *compiler) compile() {
	if c.caller != nil {
		c.defaultToCaller()
	}
	for name, keys := range c.doc.Agent {
		c.agent(name, keys)
	}
	c.network()
	c.vault()
	for _, name := range slices.Sorted(maps.Keys(c.doc.Item)) {
		c.item(name, c.doc.Item[name])
	}
	for name, keys := range c.doc.Grant {
		c.grant(name, keys)
	}
	for name, keys := range c.doc.Plugin {
		c.plugin(name, keys)
	}
	for _, a := range c.Agents {
		slices.SortFunc(a.Grants, leastExposing)
	}
}

func leastExposing(a, b *Grant) int {
	return cmp.Or(cmp.Compare(a.Level, b.Level), cmp.Compare(a.Name, b.Name))
}

// defaultToCaller fills in a private daemon's agent, which needs no table.
func (c *compiler) defaultToCaller() {
	name := "caller"
	for _, g := range slices.Sorted(maps.Keys(c.doc.Grant)) {
		name = cmp.Or(c.doc.Grant[g].Agent, name)
	}
	for _, p := range slices.Sorted(maps.Keys(c.doc.Plugin)) {
		name = cmp.Or(c.doc.Plugin[p].Agent, name)
	}
	if len(c.doc.Agent) == 0 {
		c.doc.Agent[name] = agentKeys{}
	}
	for name, keys := range c.doc.Agent {
		if len(c.doc.Agent) > 1 {
			c.fail(Key{"agent", name}, "a policy for --policy has one agent, the caller")
		}
		keys.User = cmp.Or(keys.User, strconv.Itoa(c.caller.UID))
		keys.Workspace = cmp.Or(keys.Workspace, c.caller.Dir)
		for _, dir := range c.caller.Path {
			if mountable(dir) || slices.Contains(SystemDirs, dir) {
				keys.Path = append(keys.Path, dir)
			}
		}
		c.doc.Agent[name] = keys
		for g, keys := range c.doc.Grant {
			keys.Agent = cmp.Or(keys.Agent, name)
			c.doc.Grant[g] = keys
		}
		for p, keys := range c.doc.Plugin {
			keys.Agent = cmp.Or(keys.Agent, name)
			c.doc.Plugin[p] = keys
		}
	}
}

// name checks the name of a table, which also goes into file names and tools.
func (c *compiler) name(key Key) {
	name := key[len(key)-1]
	if name == "" || len(name) > 64 || name[0] == '-' || name[0] == '.' || strings.Trim(name, identifierChars+"-.") != "" {
		c.fail(key, "want a name of at most 64 letters, digits, _, - and .")
	}
}

func (c *compiler) agent(name string, keys agentKeys) {
	key := Key{"agent", name}
	c.name(key)
	a := &Agent{Name: name, User: keys.User, byTarget: map[item.Ref][]*Grant{}}
	if a.User == "" {
		c.fail(key, "user is required")
	}
	if keys.Workspace != "" {
		a.Workspace = c.absolute(key.With("workspace"), keys.Workspace)
	}
	dirs := func(key Key, dirs []string) (clean []string) {
		for _, dir := range dirs {
			dir = c.absolute(key, dir)
			if !mountable(dir) && !slices.Contains(SystemDirs, dir) {
				c.fail(key, "a directory would cover one that every sandbox needs")
			}
			clean = append(clean, dir)
		}
		return clean
	}
	a.Read, a.Path = dirs(key.With("read"), keys.Read), dirs(key.With("path"), keys.Path)
	if slices.ContainsFunc(a.Path, func(dir string) bool { return strings.Contains(dir, ":") }) {
		c.fail(key.With("path"), "want one directory in each string, with no colon")
	}
	c.Agents[name] = a
}

func (c *compiler) absolute(key Key, path string) string {
	if !filepath.IsAbs(path) || strings.Contains(path, "\x00") {
		c.fail(key, "want an absolute path")
	}
	return filepath.Clean(path)
}

// mountable reports whether a host directory can appear at its own path.
func mountable(dir string) bool {
	for _, own := range slices.Concat(SystemDirs, []string{"/etc", Home, SecretsDir}) {
		if Within(own, dir) {
			return false
		}
	}
	for _, own := range []string{"/proc", "/sys", "/dev", SecretsDir} {
		if Within(dir, own) && !Within(filepath.Dir(dir), "/dev/shm") {
			return false
		}
	}
	return true
}

// source registers the host file that key names, and returns its name in
// Sources. A relative path starts at the policy file that holds it.
func (c *compiler) source(key Key, path string) string {
	place := c.Place(key)
	if !filepath.IsAbs(path) {
		path = filepath.Join(filepath.Dir(place.File), path)
	}
	c.Sources[key.String()] = Source{Path: filepath.Clean(path), Place: place}
	return key.String()
}

func (c *compiler) item(name string, keys itemKeys) {
	key := Key{"item", name}
	ref, err := item.ParseRef(name)
	if err != nil || ref.ID != "" {
		c.fail(key, "want a label or \"profile/label\" as the name")
		return
	}
	ref.ID = item.ManagedID(ref)
	if c.Items[ref.ID] != nil {
		c.fail(key, "names the same item as another table")
	}
	it := &Item{Ref: ref, Env: keys.Env, Fingerprint: fingerprint(keys)}
	switch {
	case keys.Vault != nil && keys.Env+keys.File == "":
		c.vaultItem(key.With("vault"), it, *keys.Vault)
	case keys.Vault != nil || (keys.Env == "") == (keys.File == ""):
		c.fail(key, "want one of env, file and vault")
	case keys.File != "":
		it.File = c.source(key.With("file"), keys.File)
	case !isIdentifier(keys.Env):
		c.fail(key.With("env"), "want the name of a variable")
	}
	c.Items[ref.ID] = it
}

func fingerprint[T any](keys T) string {
	// The keys are strings, numbers and collections of them, which always encode.
	data, _ := json.Marshal(keys)
	sum := sha256.Sum256(data)
	return hex.EncodeToString(sum[:16])
}

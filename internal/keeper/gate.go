package keeper

import (
	"cmp"
	"math"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"abadge-sandbox/internal/item"
	"abadge-sandbox/internal/ns"
	"abadge-sandbox/internal/pattern"
	"abadge-sandbox/internal/policy"
	"abadge-sandbox/internal/secret"
	"abadge-sandbox/internal/wire"
)

// An admission is a call on its way through the gate, and then what a run is
// made from.
type admission struct {
	*policy.Plan
	secrets []*wanted // in the order of Plan.Uses
	args    []string  // with the paths of secret files filled in
	dir     string
	named   map[string]*wanted // what each {{mount:…}} was matched as
	network *network
	sandbox func() (*ns.Sandbox, error) // waits for the claim; nil if none was made
}

// wanted is one secret of a call.
type wanted struct {
	policy.Use
	item    found
	mount   *mount // if it comes from one
	path    string // where its file would be
	fields  secret.Fields
	standIn string // if it is brokered
}

func (a *admission) wipe() {
	for _, s := range a.secrets {
		s.fields.Wipe()
	}
}

// admit is the gate. Every run passes it, under the policy of that moment, and
// no value is delivered that it did not return. The caller wipes the admission
// and closes its sandbox, also after an error.
func (k *Keeper) admit(c *call, args wire.UseSecret, a *admission) error {
	if err := k.decide(c, args, a); err != nil {
		return err
	}
	if c.server != nil {
		a.Timeout = forever
	} else if err := k.spendRate(a.Grants); err != nil {
		return err
	}
	// The launcher works on this while the values are read.
	a.sandbox = sync.OnceValues(func() (*ns.Sandbox, error) { return k.claim(a.Grants) })
	go func() { _, _ = a.sandbox() }()
	// An item is read once, so that its fields in one run are of one version.
	read := map[string]secret.Fields{}
	for _, s := range a.secrets {
		c.row = about(c.row, s.Use)
		var err error
		if s.fields == nil && s.item.exists {
			s.fields = read[s.item.ID]
		}
		if s.fields == nil {
			if s.fields, err = k.fetch(c, s.item); err != nil {
				return err
			}
		}
		read[s.item.ID] = s.fields
		if s.Field, err = pickField(s.Use, a.Grant(s.Use), s.fields); err != nil {
			return err
		}
	}
	return k.connect(c, a)
}

// decide is the part of the gate that spends nothing.
func (k *Keeper) decide(c *call, args wire.UseSecret, a *admission) error {
	if err := k.identify(c); err != nil {
		return err
	} else if c.agent == nil {
		return c.unauthorized()
	}
	if err := k.gather(c, args, a); err != nil {
		return err
	}
	request := policy.Call{Argv: []string{args.Command}, Stdin: len(c.stdin(args)) > 0}
	named, err := a.nameFiles(args.Args)
	if err != nil {
		return err
	}
	request.Argv = append(request.Argv, named...)
	for _, s := range a.secrets {
		request.Uses = append(request.Uses, s.Use)
	}
	if a.Plan, err = c.agent.Decide(request, k.usage()); err != nil {
		return err
	}
	if k.locked.Load() {
		return errLocked()
	}
	for i, s := range a.secrets {
		s.Use, s.path = a.Uses[i], a.filePath(i)
	}
	for _, arg := range args.Args {
		a.args = append(a.args, pattern.ReplaceMounts(arg, func(name string) string { return a.named[name].path }))
	}
	if args.TimeoutSeconds != nil && *args.TimeoutSeconds < a.Timeout.Seconds() {
		a.Timeout = time.Duration(*args.TimeoutSeconds * float64(time.Second))
	}
	a.dir, err = c.workingDir(args.Cwd, a.Plan)
	return err
}

func (c *call) stdin(args wire.UseSecret) []byte {
	if c.shell != nil && args.Stdin == "" {
		return c.shell.Stdin
	}
	return []byte(args.Stdin)
}

// gather resolves every secret that a call names.
func (k *Keeper) gather(c *call, args wire.UseSecret, a *admission) error {
	if args.ProfileID != "" {
		if err := k.gatherProfile(c, args, a); err != nil {
			return err
		}
	}
	for _, s := range append([]wire.Secret{args.Secret}, args.Also...) {
		if s.ItemID == "" {
			continue
		}
		f, err := k.find(c, s.ItemID)
		if err != nil {
			return err
		}
		use := policy.Use{Item: f.Ref, Field: s.Field, Env: s.EnvVarName, Delivery: s.Delivery, Grant: s.Grant}
		a.secrets = append(a.secrets, &wanted{Use: use, item: f})
	}
	for _, id := range slices.Compact(slices.Sorted(slices.Values(args.MountIDs))) {
		m, err := k.findMount(c, id)
		if err != nil {
			return err
		}
		a.secrets = append(a.secrets, &wanted{Use: m.use, item: m.hold.item, mount: m})
	}
	if len(a.secrets) > maxSecrets {
		return tooManySecrets()
	}
	// A refusal is recorded against the first item that has no grant, if any.
	blamed := max(0, slices.IndexFunc(a.secrets, func(s *wanted) bool { return !s.item.exists }))
	c.row = about(c.row, a.secrets[blamed].Use)
	return nil
}

func (k *Keeper) gatherProfile(c *call, args wire.UseSecret, a *admission) error {
	inProfile := func(name string) bool { return name == args.ProfileID || item.ProfileID(name) == args.ProfileID }
	grants := slices.DeleteFunc(slices.Clone(c.agent.Grants), func(g *policy.Grant) bool {
		return g.Target.ID == "" && !inProfile(g.Target.Profile) || args.Grant != "" && g.Name != args.Grant
	})
	items, err := k.covered(c.policy, grants)
	if err != nil {
		return err
	}
	items = slices.DeleteFunc(items, func(f found) bool { return !inProfile(f.Profile) })
	if len(items) == 0 && !slices.ContainsFunc(grants, func(g *policy.Grant) bool { return g.Target.ID == "" }) {
		return c.agent.NotGranted("profile")
	} else if k.locked.Load() {
		return errLocked()
	}
	// Field names are encrypted, so only reading an item tells how many it has.
	for _, f := range items {
		fields, err := k.fetch(c, f)
		if err != nil {
			return err
		}
		if len(fields) != 1 && !slices.ContainsFunc(c.agent.GrantsFor(f.Ref), func(g *policy.Grant) bool { return g.Field != "" }) {
			fields.Wipe()
			continue
		}
		use := policy.Use{Item: f.Ref, Delivery: args.Delivery, Grant: args.Grant, ByLabel: true}
		if a.secrets = append(a.secrets, &wanted{Use: use, item: f, fields: fields}); len(a.secrets) > maxSecrets {
			return tooManySecrets()
		}
	}
	if len(a.secrets) == 0 {
		return wire.Refuse(wire.ItemNotFound, "that profile has no granted item with one field").WithHint("name an item and its field instead")
	}
	return nil
}

// files returns the secrets that {{mount:name}} could mean.
func (a *admission) files(name string) []*wanted {
	return slices.DeleteFunc(slices.Clone(a.secrets), func(s *wanted) bool {
		named := s.mount != nil && s.mount.id == name || s.Item.String() == name || s.Item.Label == name
		return !named || s.Delivery != policy.ByFile
	})
}

// nameFiles rewrites each {{mount:…}} to name its item, as patterns do.
func (a *admission) nameFiles(args []string) (named []string, err error) {
	a.named = map[string]*wanted{}
	for _, arg := range args {
		named = append(named, pattern.ReplaceMounts(arg, func(name string) string {
			files := a.files(name)
			if len(files) != 1 {
				err = wire.Refuse(wire.MountNotFound, "a {{mount:…}} in args does not name one mount of this call").
					WithHint("write the mountId that mount_secret returned, and list it in mountIds too")
				return ""
			}
			a.named[name] = files[0]
			files[0].AsMount = files[0].AsMount || files[0].Env == "" && !files[0].ByLabel
			return pattern.Mount(files[0].Item.String())
		}))
	}
	return named, err
}

func (a *admission) filePath(i int) string {
	s := a.secrets[i]
	dir, name := strconv.Itoa(i), "secret"
	if checkFilename(s.Item.Label) == nil {
		name = s.Item.Label
	}
	if s.mount != nil {
		if dir = s.mount.id; !a.Pinned {
			name = cmp.Or(s.mount.filename, name)
		}
	}
	return filepath.Join(policy.SecretsDir, dir, name)
}

// workingDir returns where the command starts. Links in it are resolved inside
// the sandbox, where they lead nowhere that the command could not go itself.
func (c *call) workingDir(cwd string, plan *policy.Plan) (string, error) {
	workspace := c.agent.Workspace
	inside := func(dir string) string {
		if !filepath.IsAbs(dir) {
			dir = filepath.Join(workspace, dir)
		}
		for _, base := range []string{workspace, c.agent.RealWorkspace} {
			if rel, err := filepath.Rel(base, dir); err == nil && filepath.IsLocal(rel) {
				return filepath.Join(workspace, rel)
			}
		}
		return ""
	}
	switch {
	case plan.Workspace == policy.NoWorkspace && (cwd == "" || plan.Pinned):
		return policy.Home, nil
	case plan.Workspace == policy.NoWorkspace:
		return "", wire.Invalid("cwd: this run has no workspace").WithHint("leave cwd out")
	case plan.Pinned:
		return workspace, nil
	case cwd == "" && c.shell != nil:
		return cmp.Or(inside(c.shell.Dir), workspace), nil
	case inside(cwd) == "":
		return "", wire.Invalid("cwd must lie in the workspace, %s", workspace)
	}
	return inside(cwd), nil
}

type rateKey struct {
	kind, name string
	rate       policy.Rate
}

func (k *Keeper) spendRate(grants []*policy.Grant) error {
	var keys []rateKey
	for _, g := range grants {
		keys = append(keys, rateKey{"grant", g.Name, g.Rate})
	}
	return k.spend(keys)
}

// spend takes one call from each rate, or from none.
func (k *Keeper) spend(keys []rateKey) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	now := time.Now()
	var limiters []*rate.Limiter
	for _, key := range keys {
		if k.rates[key] == nil {
			k.rates[key] = rate.NewLimiter(rate.Limit(float64(key.rate.Count)/key.rate.Per.Seconds()), key.rate.Count)
		}
		limiter := k.rates[key]
		if missing := 1 - limiter.TokensAt(now); missing > 0 {
			wait := int(math.Ceil(missing / float64(limiter.Limit())))
			refusal := wire.Refuse(wire.RateLimited, "past the rate of %s that the %s %q allows", key.rate.Text, key.kind, key.name)
			if refusal.Meta.RetryAfterSeconds = wait; key.kind == "grant" {
				refusal.Meta.Grant = key.name
			}
			return refusal.WithHint("call again in %d seconds", wait)
		}
		limiters = append(limiters, limiter)
	}
	for _, limiter := range limiters {
		limiter.AllowN(now, 1)
	}
	return nil
}
